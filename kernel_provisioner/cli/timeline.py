"""Audit records for people: as a timeline, and as the rows of a spreadsheet. No I/O.

Any field may hold what a guest chose, and a log under inspection may hold anything, so each value passes
through ``text`` whatever its name.
"""

import json
import re
import shlex
from collections.abc import Iterable, Iterator

import click

from ..audit import Record
from ..audit.record import COMMON_KEYS
from .text import inert, spreadsheet_cell

#: type -> the fields that read well without their names. The others follow as name=value.
_LEADING = {
    "sandbox": ("event", "isolation", "reason"),
    "cell": ("event", "kind", "outcome"),
    "file": ("op", "path"),
    "net": ("op", "method", "host", "path"),
    "limit": ("limit", "value", "action"),
    "output": ("withheld",),
    "policy": ("action", "host"),
}
#: What most records say. Shown only in full.
_USUAL = {"verdict": "allowed", "area": "project", "channel": "shell"}
_ONLY_IN_FULL = {"sandbox": ("policy",), "exec": ("path", "cwd")}
_CODE_LINES = 12
_TEXT_LENGTH = 300
_BARE = re.compile(r"[^\s\"'=\\]+")
_INDENT = " " * 31

CSV_COLUMNS = (
    *("seq", "time", "type", "cell", "source", "event", "op", "verdict", "rule", "area", "path", "to"),
    *("host", "port", "argv", "code", "outcome", "duration", "reason", "detail", "other", "hash"),
)


def timeline(records: Iterable[Record], full: bool = False) -> Iterator[str]:
    """One piece of text for each record, under a heading for each cell."""
    section = None
    for record in records:
        day, cell = record["time"][:10], record["cell"]
        lines: list[str] = []
        if (day, cell) != section:
            title = "Outside any cell" if cell is None else f"Cell {cell}"
            lines += [""] if section else []
            lines.append(click.style(f"{title}  ({inert(day)}, UTC)", bold=True))
            section = day, cell
        yield "\n".join([*lines, *_entry(record, full)])


def _entry(record: Record, full: bool) -> Iterator[str]:
    kind = record["type"]
    fields = {key: value for key, value in record.items() if key not in COMMON_KEYS}
    if not full:
        hidden = _ONLY_IN_FULL.get(kind, ())
        fields = {
            key: value
            for key, value in fields.items()
            if value not in (None, "", [], _USUAL.get(key)) and key not in hidden
        }
    below = []
    if isinstance(fields.get("code"), str):
        below += _code(fields.pop("code"), full)
    if isinstance(fields.get("weaker"), list):
        below += [f"weaker: {_shortened(str(text), full)}" for text in fields.pop("weaker")]

    words = []
    if fields.get("verdict") == "denied":
        words.append(click.style(fields.pop("verdict").upper(), fg="red", bold=True))
    if record["source"] != "host":
        words.append(f"[{inert(record['source'])}]")
    if isinstance(fields.get("argv"), list):
        words.append(_shortened(shlex.join(map(str, fields.pop("argv"))), full))
    if "host" in fields and "port" in fields:
        fields["host"] = f"{fields['host']}:{fields.pop('port')}"
    if isinstance(fields.get("duration"), float):
        fields["duration"] = f"{fields['duration']:.3f}s"
    words += [_value(fields.pop(key), full) for key in _LEADING.get(kind, ()) if key in fields]
    words += [f"{_value(key, full)}={_value(value, full)}" for key, value in fields.items()]

    stamp = click.style(f"{inert(record['time'][11:23]):12} {record['seq']:>7}", dim=True)
    yield f"{stamp}  {inert(kind):8} {' '.join(words)}"
    yield from (_INDENT + line for line in below)


def _code(code: str, full: bool) -> list[str]:
    """Each line stands behind a bar, so that code cannot pass for records."""
    lines = code.rstrip("\n").split("\n")
    shown = lines if full or len(lines) <= _CODE_LINES + 1 else lines[:_CODE_LINES]
    left_out = [f"... {len(lines) - len(shown)} more lines (--full)"] if len(shown) < len(lines) else []
    return [f"| {_shortened(line.expandtabs(4), full)}" for line in shown] + left_out


def _value(value: object, full: bool) -> str:
    """Quoted unless it is one plain word, so that a file's name cannot pass for further fields."""
    if isinstance(value, str) and _BARE.fullmatch(value):
        return _shortened(value, full)
    return _shortened(json.dumps(value, ensure_ascii=False), full)


def _shortened(text: str, full: bool) -> str:
    if full or len(text) <= _TEXT_LENGTH:
        return inert(text)
    return f"{inert(text[:_TEXT_LENGTH])}... {len(text) - _TEXT_LENGTH:,} more characters (--full)"


def csv_row(record: Record) -> list[str]:
    """The values of CSV_COLUMNS. ``other`` holds, as JSON, the fields that have no column."""
    named = {*CSV_COLUMNS, *COMMON_KEYS} - {"other"}
    values = {**record, "other": {key: value for key, value in record.items() if key not in named} or None}
    if isinstance(values.get("argv"), list):
        values["argv"] = shlex.join(map(str, values["argv"]))
    return [_cell(values.get(column)) for column in CSV_COLUMNS]


def _cell(value: object) -> str:
    if value is None:
        return ""
    return spreadsheet_cell(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
