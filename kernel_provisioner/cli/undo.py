"""``jupyter sandbox diff`` and ``undo``: what a kernel changed in the project, and taking it back."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from .. import undo
from ..audit import resolve_id
from ..client.state import state_home
from ..control.changes import changes_at, diff_text, patch_of, take_back
from ..errors import SandboxError
from ..staged import layers
from ..undo import Change, Entry
from .text import inert

_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

id_argument = click.argument("kernel", metavar="ID")
json_option = click.option("--json", "as_json", is_flag=True, help="One JSON object for each change.")


def kernel_id(wanted: str) -> str:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may not be able to show a name.
    state = state_home()
    if any(layer.id == wanted for layer in layers(state)):  # Its log may have been deleted.
        return wanted
    with inert_errors():
        return resolve_id(state, wanted)


@contextmanager
def inert_errors() -> Iterator[None]:
    """An error's text may hold a name that the guest chose."""
    try:
        yield
    except undo.Conflict as conflict:
        advice = "Add --force to go ahead. What it overwrites is kept in the undo store."
        raise click.ClickException(inert(f"{conflict}\n{advice}", keep="\n")) from None
    except (SandboxError, OSError) as error:
        raise click.ClickException(inert(str(error))) from None


def warn(text: str) -> None:
    click.echo(inert(f"Warning: {text}"), err=True)


def _side(entry: Entry) -> str:
    return f"link to {entry.target}" if entry.kind == "link" else entry.kind


def change_line(change: Change) -> str:
    before, after = change.before, change.after
    notes = []
    if before and after and _side(before) != _side(after):
        notes.append(f"{_side(before)} -> {_side(after)}")
    elif before and after and before.mode != after.mode:
        notes.append(f"{before.mode:03o} -> {after.mode:03o}")
    elif (entry := after or before) and entry.kind == "link":
        notes.append(_side(entry))
    if change.moved_to:
        notes.append(f"moved to {change.moved_to}")
    if change.moved_from:
        notes.append(f"moved from {change.moved_from}")
    if change.outside:
        notes.append("also changed from outside")
    if change.unrestorable:
        notes.append(f"cannot be restored: {change.unrestorable}")
    slash = "/" if (entry := after or before) and entry.kind == "folder" else ""
    return inert(f"{change.kind:<9}{change.path}{slash}" + (f"  ({'; '.join(notes)})" if notes else ""))


def counted(changes: list[Change]) -> str:
    return f"{len(changes):,} change{'s' * (len(changes) != 1)}"


@click.command("diff")
@id_argument
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--cell", type=click.IntRange(min=1), default=1, metavar="N", help="From this cell on.")
@click.option("--only", is_flag=True, help="Only what cell N itself did, at the time.")
@click.option("--stat", "names_only", is_flag=True, help="List the changes without their text.")
@click.option("--patch", "as_patch", is_flag=True, help="Print a patch for `git apply`.")
@json_option
def diff_command(
    kernel: str,
    paths: tuple[str, ...],
    cell: int,
    only: bool,
    names_only: bool,
    as_patch: bool,
    as_json: bool,
) -> None:
    """Show what a kernel changed in the project, or has staged: all of it, or at and beneath each PATH.

    ID is a kernel's id, a unique prefix of it, or `last`. Cells are numbered as in `audit show`.
    """
    if as_patch and (names_only or as_json):
        raise click.UsageError("--patch prints only the patch, so it takes neither --stat nor --json.")
    asked = state_home(), kernel_id(kernel), cell, only, paths or None
    with inert_errors():
        if as_patch:
            return _print_patch(patch_of(*asked, warn=warn))
        changes, gaps = changes_at(*asked)
    for change in changes:
        text = "" if names_only else diff_text(change)
        if as_json:
            click.echo(json.dumps(change.to_json() | ({} if names_only else {"diff": text})))
            continue
        click.secho(change_line(change), bold=not names_only)
        for line in text.split("\n")[:-1]:
            click.secho("    " + inert(line, keep="\t"), fg=_COLOURS.get(line[:1]))
    for gap in gaps:
        click.echo(inert(gap), err=True)
    if not changes and not gaps and not as_json:
        click.echo("No changes.", err=True)


def _print_patch(patch: str) -> None:
    """A terminal must not obey the guest's text. Anything else gets the exact bytes."""
    click.echo(inert(patch, keep="\n\t") if sys.stdout.isatty() else patch.encode(), nl=False)
    if not patch:
        click.echo("No changes that a patch can hold.", err=True)


@click.command("undo")
@id_argument
@click.option(
    "--cell", type=click.IntRange(min=1), metavar="N", help="Go back to before this cell. Default: 1."
)
@click.option("--redo", is_flag=True, help="Take back the last undo instead.")
@click.option("--force", is_flag=True, help="Also overwrite changes from outside. --redo brings them back.")
@json_option
def undo_command(kernel: str, cell: int | None, redo: bool, force: bool, as_json: bool) -> None:
    """Put the project's files back as they were before a cell.

    ID is a kernel's id, a unique prefix of it, or `last`. Cells are numbered as in `audit show`. The
    kernel may be running or ended; its variables stay as they are.
    """
    if redo and cell is not None:
        raise click.UsageError("--redo takes back the whole of the last undo, so it takes no --cell.")
    found = kernel_id(kernel)
    with inert_errors():
        result = take_back(state_home(), found, cell or 1, redo=redo, force=force, warn=warn)
    for change in result.restored + result.left:
        if as_json:
            click.echo(json.dumps(change.to_json() | {"restored": not change.unrestorable}))
        elif change.unrestorable:
            click.echo(inert(f"{'left':<9}{change.path}  ({change.unrestorable})"))
        else:
            click.echo(inert(f"{'restored' if change.before else 'removed':<9}{change.path}"))
    if result.restored and not as_json:
        hint = "" if redo else f" To bring them back: jupyter sandbox undo {found} --redo"
        click.echo(f"Took back {counted(result.restored)}.{hint}")
    if not result.complete:
        left = [f"Could not take back {counted(result.left)}."] if result.left else []
        raise click.ClickException(inert(" ".join(left + result.gaps)))
    if not result.restored and not as_json:
        click.echo("There was nothing to take back.")
