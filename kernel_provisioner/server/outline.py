"""A log summed up by group, so that a browser can show any part of it without holding it all. No I/O."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from ..audit import Filter, Record
from ..control.changes import logged_undo
from .rewinds import Rewinds, is_automatic_checkpoint

#: Rows in a page. A group notes where each of its pages starts.
PAGE = 100
_TITLE = 200  # Characters of a cell's code.
_MAX_NAMES = 200_000  # Files told apart in one group. Past that, a file may count more than once.
_EVENTS = ("start", "end", "checkpoint", "rewind", "pause", "resume", "fork")  # Those that head a group.
_OPEN_GROUPS = 16  # Groups that remember their files. Only cells that run at once can still gain any.


def is_row(record: Record) -> bool:
    """False for the records of a cell's own start and end, which its group stands for."""
    if record["type"] != "cell" or record["cell"] is None:
        return True
    return record.get("event") == "start" and record.get("kind") != "execute"


def is_hidden(record: Record, where: Filter) -> bool:
    """An automatic checkpoint follows nearly every cell, so it is listed only for someone who searches."""
    return is_automatic_checkpoint(record) and not (where.types or where.text.strip())


@dataclass
class Group:
    """``counts`` covers all of its records. ``rows`` and ``pages`` cover those that pass the filter."""

    first: int
    cell: int | None
    time: str
    last: int = 0
    start: int | None = None  # The record that has the cell's code.
    title: str = ""
    cell_id: str | None = None
    checksum: int | None = None  # Of its code, by which a cell that has no lasting id is found.
    undone: bool = False
    taken_back: bool = False  # By a rewind, which takes its variables too.
    after_cell: int | None = None  # The last cell before the checkpoint that its event is about.
    outcome: str | None = None
    duration: float | None = None
    counts: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    pages: list[int] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"counts": dict(self.counts), "pages": list(self.pages)}


class Outline:
    """Takes a log's records in order."""

    def __init__(self, where: Filter) -> None:
        self.seq = 0
        self.head: object = None
        self.rewinds = Rewinds()
        self._where = where
        self._cells: dict[int, Group] = {}
        self._between: Group | None = None
        self._matched: dict[int, Group] = {}  # By first record. The one that changed last comes last.
        self._changed: dict[int, int] = {}  # By first record: the record at which it last changed.
        self._files: dict[int, set[int]] = {}
        self._undone: frozenset[int] = frozenset()  # The cells whose changes are taken back.
        self._undone_before: dict[int, frozenset[int]] = {}  # Those that were, as each cell began.
        # For each undo: those that were, the next cell, and whether it was a part of a rewind.
        self._undos: list[tuple[frozenset[int], int, bool]] = []
        self._taken_back: frozenset[int] = frozenset()
        self._saved: dict[str, tuple[frozenset[int], frozenset[int]]] = {}  # Both sets, by checkpoint.

    @property
    def can_redo(self) -> bool:
        """To redo only the files of a rewind would put them out of step with the variables."""
        return bool(self._undos) and not self._undos[-1][2]

    def add(self, record: Record) -> None:
        self.seq, self.head = record["seq"], record.get("hash")
        if record["type"] == "sandbox":
            self._follow_sandbox(record)
        if is_hidden(record, self._where):
            return
        group = self._group_of(record)
        group.last = record["seq"]
        row, matches = is_row(record), self._where.matches(record)
        if row:
            self._count(group, record)
        elif record.get("event") == "start":
            group.start, group.title = record["seq"], str(record.get("code", "")).strip()[:_TITLE]
            group.checksum = zlib.adler32(str(record.get("code", "")).encode(errors="replace"))
            group.cell_id = _typed(record.get("cell_id"), str)
        elif record.get("event") == "end":
            group.outcome = _typed(record.get("outcome"), str)
            group.duration = _typed(record.get("duration"), int | float)
        if row and matches:
            if group.rows % PAGE == 0:
                group.pages.append(record["seq"])
            group.rows += 1
        self._touch(group, matches)
        if record["type"] == "policy" and record.get("action") == "undo":
            self._take_back(logged_undo(str(record.get("detail"))))

    def since(self, seq: int) -> list[dict[str, Any]]:
        """Each matching group that has changed after record ``seq``. Whole, so a repeat is harmless."""
        changed = []
        for group in reversed(self._matched.values()):
            if self._changed[group.first] <= seq:
                break
            changed.append(group.to_json())
        return changed[::-1]

    def _touch(self, group: Group, matches: bool = False) -> None:
        if self._matched.pop(group.first, None) or matches:
            self._matched[group.first], self._changed[group.first] = group, self.seq

    def _follow_sandbox(self, record: Record) -> None:
        self.rewinds.add(record)
        event, checkpoint = record.get("event"), str(record.get("checkpoint"))
        if event == "checkpoint":
            self._saved[checkpoint] = self._undone, self._taken_back
        elif event == "rewind" and record.get("outcome") == "ok":
            if record.get("files"):
                self._undos.append((self._undone, max(self._cells, default=0) + 1, True))
            after = _typed(record.get("after_cell"), int) or 0
            later = {cell for cell in self._cells if cell > after}
            undone, taken_back = self._saved.get(checkpoint, (self._undone, self._taken_back))
            self._mark(undone | later, taken_back | later)

    def _take_back(self, target: int | Literal["redo"] | None) -> None:
        """The project is again as it was at some moment, so the cells since then count as undone too."""
        if target is None or (target == "redo" and not self._undos):
            return
        if target == "redo":
            then, since, _ = self._undos.pop()
        else:
            self._undos.append((self._undone, max(self._cells, default=0) + 1, False))
            then, since = self._undone_before.get(target, self._undone), target
        self._mark(then | {cell for cell in self._cells if cell >= since}, self._taken_back)

    def _mark(self, undone: frozenset[int], taken_back: frozenset[int]) -> None:
        for cell in sorted((undone ^ self._undone) | (taken_back ^ self._taken_back)):
            group = self._cells[cell]
            group.undone, group.taken_back = cell in undone, cell in taken_back
            self._touch(group)
        self._undone, self._taken_back = undone, taken_back

    def _group_of(self, record: Record) -> Group:
        cell = record["cell"]
        group = self._between if cell is None else self._cells.get(cell)
        # Such an event opens a group, so that its heading has the time of that event.
        if group is None or ((title := _title(record)) and not _continues(group, record, title)):
            group = Group(record["seq"], cell, record["time"][:40])
            self._files[group.first] = set()
            if len(self._files) > _OPEN_GROUPS:
                del self._files[next(iter(self._files))]
        if cell is not None:
            self._cells[cell] = group
            self._undone_before.setdefault(cell, self._undone)
        self._between = group if cell is None else None
        return group

    def _count(self, group: Group, record: Record) -> None:
        kind = record["type"]
        if record.get("verdict") == "denied":
            group.counts["blocked"] += 1
        elif kind == "file" and record.get("area") in ("project", "mount"):
            seen, name = self._files.get(group.first, set()), hash(str(record.get("path")))
            if name not in seen:
                group.counts["files"] += 1
            if len(seen) < _MAX_NAMES:
                seen.add(name)
                if record.get("op") == "rename":  # Still the same file.
                    seen.add(hash(str(record.get("to"))))
        elif kind == "net" and record.get("op") == "connect" and record.get("state") == "open":
            group.counts["connections"] += 1
        elif kind in _COUNTED:
            group.counts[_COUNTED[kind]] += 1
        elif title := _title(record):
            group.title, group.outcome = title, _typed(record.get("outcome"), str)
            group.after_cell = _typed(record.get("after_cell"), int)


def _title(record: Record) -> str | None:
    """The event that a record is, if it is one that heads a group."""
    if record["type"] != "sandbox" or record["cell"] is not None or record.get("event") not in _EVENTS:
        return None
    return "pause" if record["event"] == "end" and record.get("reason") == "paused" else str(record["event"])


def _continues(group: Group, record: Record, title: str) -> bool:
    """A new warden logs its start and then what it restored. One that leaves a paused kernel logs its end."""
    is_leaving = record["event"] == "end" and group.title == title == "pause"
    return is_leaving or (group.title == "start" and title in ("resume", "fork"))


_COUNTED = {"exec": "commands", "limit": "limits", "output": "withheld"}


def _typed(value: object, kind: Any) -> Any:
    """A log that was tampered with may hold anything."""
    return value if isinstance(value, kind) else None
