"""``jupyter sandbox audit``: list, show, verify and export audit logs."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain, islice, takewhile
from pathlib import Path

import click

from .. import audit
from ..audit import AuditError, Filter, LogReader, Record
from ..audit.notebook import verify_notebook
from ..audit.store import last_written
from ..errors import require_linux
from .text import inert
from .timeline import CSV_COLUMNS, csv_row, timeline

if sys.platform == "linux":
    from ..client import service
    from ..client.state import state_home
    from ..policy import show_isolation
else:  # `show` and `verify` work on files. The state directory can hold only a public key.
    from .elsewhere import state_home

#: How much of a long log the timeline shows unless asked for more.
_LAST_PAGE = 1000
_KEY = re.compile(r"[0-9a-fA-F]{64}")
_SEQ = click.IntRange(min=0)

_json_option = click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")


@click.group("audit")
def audit_command() -> None:
    """See what code in a sandbox did, and prove that the record is unchanged.

    ID is a kernel's id, a unique prefix of it, or `last`. The administrator of the machine's service sees
    every user's logs, and can write USER:ID.
    """
    if click.get_current_context().invoked_subcommand not in ("show", "verify"):
        require_linux()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may not be able to show a name.


@audit_command.command("list")
@_json_option
def list_logs(as_json: bool) -> None:
    """List the logs, with the last written last."""
    states = service.visible_states(state_home()).items()
    logs = [
        log | ({"user": user} if user else {}) for state, user in states for log in audit.summaries(state)
    ]
    if service.is_administrator():
        logs.sort(key=lambda log: log["updated"] or "")
    if as_json:
        for log in logs:
            click.echo(json.dumps(log))
        return
    if not logs:
        click.echo("There are no audit logs yet. Each sandboxed kernel writes one.", err=True)
        return
    rows: list[tuple[str, ...]] = [
        ("ID", "STARTED (UTC)", "STATE", "CELLS", "RECORDS", "ISOLATION", "NOTEBOOK OR PROJECT")
    ]
    for log in logs:
        started = (log["started"] or "-")[:19].replace("T", " ")
        place = log["notebook"] or log["project"] or "-"
        isolation = show_isolation(log["isolation"] or "-")
        row = log["id"], started, log["state"], log["cells"], log["records"], isolation, place
        rows.append(tuple(inert(str(value)) for value in row))
    if service.is_administrator():
        rows = [
            (user, *row) for user, row in zip(["USER", *(log["user"] for log in logs)], rows, strict=True)
        ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for texts in rows:
        click.echo("  ".join(map(str.ljust, texts, widths)).rstrip())


@audit_command.command()
@click.argument("source", metavar="ID|FILE")
@click.option("--cell", type=click.IntRange(min=1), metavar="N", help="Only this cell's records.")
@click.option("--type", "types", type=click.Choice(audit.TYPES), multiple=True, help="Only these types.")
@click.option("--denied", is_flag=True, help="Only what was refused.")
@click.option("--grep", "text", default="", help="Only records with this text in a field, in any case.")
@click.option("--after", type=_SEQ, metavar="SEQ", help="Start after this record.")
@click.option("--before", type=_SEQ, metavar="SEQ", help="Stop before this record.")
@click.option("-n", "--tail", type=_SEQ, metavar="N", help=f"Only the last N. A timeline has {_LAST_PAGE}.")
@click.option("--all", "everything", is_flag=True, help="The whole timeline, however long.")
@click.option("-f", "--follow", is_flag=True, help="Keep showing records until the kernel ends.")
@click.option("--full", is_flag=True, help="Every field, with no text shortened.")
@_json_option
@click.option("--csv", "as_csv", is_flag=True, help="Rows for a spreadsheet.")
def show(
    source: str,
    cell: int | None,
    types: tuple[str, ...],
    denied: bool,
    text: str,
    after: int | None,
    before: int | None,
    tail: int | None,
    everything: bool,
    follow: bool,
    full: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show a log, or an export, as a timeline by cell. This does not verify it."""
    for clash, names in (
        (as_json and as_csv, "--json and --csv"),
        (follow and before is not None, "--follow and --before"),
        (everything and tail is not None, "--all and --tail"),
    ):
        if clash:
            raise click.UsageError(f"{names} do not go together.")
    found = _find(source)
    reader = LogReader(found if isinstance(found, Path) else audit.log_path(*found))
    where = Filter(types, cell, "denied" if denied else None, text)

    paged = tail is None and after is None and not (everything or as_json or as_csv)
    start = after or 0
    if paged or tail is not None:
        # The newest record that is too old for the page. Only its number is kept.
        older = next(islice(reader.backwards(before, where), _LAST_PAGE if paged else tail, None), None)
        start = max(start, older["seq"] if older else 0)
        if older and paged:
            click.echo(f"Earlier records are left out: see them with --before {start + 1}, or --all.\n")
    records = reader.records(start, where, follow)
    if before is not None:
        records = takewhile(lambda record: record["seq"] < before, records)

    lines = map(_json, records) if as_json else _csv(records) if as_csv else timeline(records, full)
    shown = False
    try:
        for line in lines:
            click.echo(line)
            shown = True
    except KeyboardInterrupt:
        if not follow:
            raise
    if reader.damaged:
        raise AuditError("Some lines are not records, and were left out. `audit verify` says where.")
    if not shown and not as_json:
        click.echo("No records match.", err=True)


@audit_command.command()
@click.argument("source", metavar="ID|FILE|NOTEBOOK")
@click.option("--log", type=click.Path(path_type=Path), help="For a notebook: an export of its log.")
@click.option("--key", metavar="KEY|FILE", help="The public key to trust, as `audit key` prints it.")
@_json_option
def verify(source: str, log: Path | None, key: str | None, as_json: bool) -> None:
    """Check that a log, or an export, is as it was written. Exits 1 if that is not proved.

    Given a notebook that papermill ran, also check that the log is the one of that run and that code.
    """
    public = None if key is None else _public_key(key)
    if log or source.endswith(".ipynb"):
        verdict = verify_notebook(state_home(), Path(source), log, public)
    elif isinstance(found := _find(source), Path):
        verdict = audit.verify(state_home(), found, public)
    else:
        verdict = audit.verify(*found, public)
    if as_json:
        click.echo(json.dumps({"ok": verdict.ok, **asdict(verdict)}))
    else:
        colour = {"intact": "green", "crashed": "yellow"}.get(verdict.status, "red")
        click.echo(f"{click.style(verdict.status.capitalize(), fg=colour, bold=True)}: {inert(verdict.text)}")
        for note in verdict.notes:
            click.echo(inert(note))
        if verdict.head:
            click.echo(inert(f"Kernel {verdict.id}, head {verdict.head}"))
    if not verdict.ok:
        raise click.exceptions.Exit(1)


@audit_command.command()
@click.argument("wanted", metavar="ID")
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="A file, instead of standard output.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["jsonl", "csv"]),
    help="jsonl, which can be verified; or csv. The default goes by the output's name.",
)
def export(wanted: str, output: str | None, form: str | None) -> None:
    """Verify a log and write it out whole, for another machine or for a spreadsheet."""
    state, kernel_id = _locate(wanted)
    to_file = output not in (None, "-")
    if (
        output
        and to_file
        and Path(output).resolve().parent in ((state / "logs").resolve(), (state / "keys").resolve())
    ):
        raise click.BadParameter("an export must not go among the logs or keys.", param_hint="--output")
    verdict, blocks = audit.export(state, kernel_id)
    as_csv = form == "csv" if form else (output or "").lower().endswith(".csv")
    if as_csv:
        records = islice(LogReader(audit.log_path(state, kernel_id)).records(), verdict.records)
        blocks = (f"{line}\r\n".encode() for line in _csv(records))
    if output and to_file:
        with open(output, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines(blocks)
    else:
        sys.stdout.buffer.writelines(blocks)
        sys.stdout.buffer.flush()
    if to_file or verdict.status != "intact" or verdict.notes:
        click.echo("\n".join([verdict.text, *verdict.notes]), err=True)
    if to_file and not as_csv:
        check = f"jupyter sandbox audit verify {output} --key {audit.public_key(state)}"
        click.echo(f"To check it on any machine: {check}", err=True)


@audit_command.command("key")
def print_key() -> None:
    """Print the public key that this machine's logs and exports verify with."""
    click.echo(inert(audit.public_key(state_home())))


def _locate(wanted: str) -> tuple[Path, str]:
    """Users choose their kernels' ids, so one user's log must never be taken for another's."""
    if not service.is_administrator():
        return state_home(), audit.resolve_id(state_home(), wanted)
    user, _, wanted = wanted.rpartition(":")
    logs = sorted(
        (written, f"{owner}:{kernel_id}", state, kernel_id)
        for state, owner in service.visible_states(state_home()).items()
        if user in ("", owner, state.name)
        for kernel_id, written in last_written(state).items()
        if wanted == "last" or (wanted and kernel_id.startswith(wanted))
    )
    if wanted == "last":
        logs = logs[-1:]
    elif len({state for _, _, state, _ in logs}) == 1:
        return logs[0][2], audit.resolve_id(logs[0][2], wanted)
    if not logs:
        raise AuditError(f"No kernel's id starts with {wanted!r}. `jupyter sandbox audit list` shows them.")
    if len(logs) > 1:
        raise AuditError(f"{wanted!r} matches several users' kernels. Write {logs[-1][1]}, for one of them.")
    return logs[0][2:]


def _find(source: str) -> tuple[Path, str] | Path:
    """A kernel's id, or else a file. Ids come first: a guest can choose the names in a project."""
    if "/" in source or (sys.platform != "linux" and os.path.isfile(source)):
        return Path(source)
    require_linux()
    try:
        return _locate(source)
    except AuditError:
        if source != "last" and os.path.isfile(source):
            return Path(source)
        raise


def _public_key(given: str) -> str:
    if not _KEY.fullmatch(given) and os.path.isfile(given):
        with open(given, encoding="utf-8-sig", errors="replace") as file:
            given = file.read(256).strip()
    if not _KEY.fullmatch(given):
        raise click.BadParameter("give 64 hexadecimal digits, or a file that holds them.", param_hint="--key")
    return given


def _json(record: Record) -> str:
    return json.dumps(record, separators=(",", ":"))


def _csv(records: Iterable[Record]) -> Iterator[str]:
    row = io.StringIO()
    writer = csv.writer(row, lineterminator="")
    for values in chain([list(CSV_COLUMNS)], map(csv_row, records)):
        row.seek(0)
        row.truncate()
        writer.writerow(values)
        yield row.getvalue()
