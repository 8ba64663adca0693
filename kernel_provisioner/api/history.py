"""What a sandbox leaves on the host: its audit records and its changes. Each function here blocks."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .. import undo
from ..audit import Filter, LogReader, Record, log_path
from ..control import staging
from ..control.changes import changes_of, diff_text, patch_of, take_back
from ..errors import SandboxError
from . import arguments
from .results import CellError, Change, UndoResult

MAX_EVENTS = 10_000  # Records in one result,
MAX_EVENT_TEXT = 16 << 20  # or fewer, once they have this many characters.
MAX_DIFF_TEXT = 8 << 20  # Characters in all the diffs of one answer.

Paths = arguments.PathName | Iterable[arguments.PathName] | None

_ENDINGS = {"lifetime": "SandboxExpired", "memory": "SandboxOutOfMemory"}


@dataclass
class Events:
    cell: int | None = None
    records: list[Record] = field(default_factory=list)
    cut: bool = False


class History:
    def __init__(self, state: Path, kernel_id: str) -> None:
        self._state = state
        self._id = kernel_id
        self._seen = 0

    def _log(self) -> LogReader:
        return LogReader(log_path(self._state, self._id))

    def _is_deleted(self) -> bool:
        return not log_path(self._state, self._id).exists()

    def restarting(self) -> None:
        if self._is_deleted():  # The next sandbox begins a new log.
            self._seen = 0

    def last_cell(self) -> int:
        """The number of the latest cell, or 0."""
        records = () if self._is_deleted() else self._log().backwards(where=Filter(("cell",)))
        return next((each["cell"] for each in records if each["cell"]), 0)

    def events(self, cell_id: str) -> Events:
        """The records of the latest cell. For one that was refused, the record that says so."""
        found, room = Events(), MAX_EVENT_TEXT
        for record in () if self._is_deleted() else self._log().records(self._seen):
            self._seen, is_cell = record["seq"], record["type"] == "cell"
            if found.cell is None and is_cell and record.get("cell_id") == cell_id:
                found = Events(record["cell"])
            if found.cell is None:
                if record["type"] == "limit" and record["cell"] is None and record.get("action") == "refused":
                    found.records = [record]
            elif record["cell"] == found.cell:
                found.cut = found.cut or len(found.records) == MAX_EVENTS or room < 0
                if not found.cut:
                    found.records.append(record)
                    room -= len(repr(record))
                if is_cell and record.get("event") == "end":
                    break
        return found

    def skip_to_end(self) -> None:
        self._seen = 0 if self._is_deleted() else next(self._log().backwards(), {}).get("seq", 0)

    def start_of(self, cell: int | None = None, cell_id: str | None = None) -> Record | None:
        """The first record of a cell, by its number or its id, or else of the latest."""
        for record in () if self._is_deleted() else self._log().backwards(where=Filter(("cell",), cell)):
            if record.get("cell_id") and cell_id in (None, record["cell_id"]):
                return record
        return None

    def earlier_events(self, cell_id: str) -> Events:
        """As ``events``, for a cell that another caller may have sent."""
        if not (start := self.start_of(cell_id=cell_id)):
            return Events()
        reader = History(self._state, self._id)
        reader._seen = start["seq"] - 1
        return reader.events(cell_id)

    def last_words(self) -> str | None:
        """Why the last sandbox ended, or None if the kernel has no log."""
        if self._is_deleted():
            return None
        return str(next(self._log().backwards(where=Filter(("sandbox",))), {}).get("detail", "It was lost."))

    def ending(self) -> CellError:
        """Why a sandbox that no longer answers has ended."""
        last: Record = {"detail": f"Another program deleted its audit log in {self._state}."}
        if not self._is_deleted():
            last = next(self._log().backwards(where=Filter(("sandbox",))), {})
        name = _ENDINGS.get(str(last.get("reason")), "SandboxLost")
        text = (
            f"The sandbox has ended, and runs nothing until it is restarted. {last.get('detail', '')}".strip()
        )
        return CellError(name, text, f"{name}: {text}")

    def diff(self, cell: int, only: bool) -> list[Change]:
        _check(cell)
        (found, gaps), room, changes = changes_of(self._state, self._id, cell, only), MAX_DIFF_TEXT, []
        for each in found:
            text = diff_text(each) if room > 0 else "(too many changes to show)\n"
            room -= len(text)
            changes.append(_change(each, text))
        for gap in gaps:
            warnings.warn(gap, RuntimeWarning, stacklevel=3)
        return changes

    def undo(self, cell: int, redo: bool, force: bool) -> UndoResult:
        _check(cell)
        unlogged: list[str] = []
        done = take_back(self._state, self._id, cell, redo=redo, force=force, warn=unlogged.append)
        return _result(done, unlogged)

    def patch(self, paths: Paths) -> str:
        lacking: list[str] = []
        patch = patch_of(self._state, self._id, paths=_paths(paths), warn=lacking.append)
        for text in lacking:
            warnings.warn(text, RuntimeWarning, stacklevel=3)
        return patch

    def apply(self, paths: Paths, force: bool) -> UndoResult:
        unlogged: list[str] = []
        done = staging.apply(self._state, self._id, _paths(paths), force=force, warn=unlogged.append)
        return _result(done, unlogged)

    def discard(self) -> UndoResult:
        unlogged: list[str] = []
        return _result(staging.discard(self._state, self._id, warn=unlogged.append), unlogged)


def _paths(paths: Paths) -> list[str] | None:
    if paths is None:
        return None
    if isinstance(paths, str | bytes) or not isinstance(paths, Iterable):
        return [arguments.path(paths, "paths")]
    return [arguments.path(each, "Each of paths") for each in paths]


def _result(done: undo.Result, unlogged: list[str]) -> UndoResult:
    return UndoResult([*map(_change, done.restored)], [*map(_change, done.left)], done.gaps + unlogged)


def _check(cell: object) -> None:
    if cell is None:
        raise SandboxError("`cell` is None, as it is for a call that did not run. That one changed nothing.")


def _change(change: undo.Change, text: str = "") -> Change:
    return Change(
        change.path, change.kind, change.cells, change.moved_from, change.moved_to, change.unrestorable, text
    )
