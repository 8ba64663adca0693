"""Reading a journal: what each step did to each name, and where a file's earlier contents are now."""

from bisect import bisect_left
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import SandboxError
from . import journal
from .contents import Piece
from .recorder import SETTLE_EVERY
from .tree import TEMPORARY, Inode, Stamp, State, checked_path, untouched

# A crash leaves some names unsettled. A change within this many nanoseconds of the step's last record is
# attributed to the step, and a later one to someone outside the sandbox.
_CRASH_SLACK = int((SETTLE_EVERY + 2) * 1e9)


@dataclass(eq=False)
class Project:
    """A folder that steps worked in. Another folder at the same path is another project."""

    path: str
    number: int | None = None  # of its inode; version 1 of the journal does not have it
    whereabouts: str | None = None  # its path when a step last began


@dataclass
class PastStep:
    kind: str  # cell, undo or redo
    cell: int | None
    project: Project
    position: int  # of its first record; a position is an offset in the journal
    last_time: int = 0
    done: bool = False
    gap: str | None = None


@dataclass(slots=True)
class Span:
    """One step's work on one name, up to the next change from outside that found it settled."""

    step: PastStep
    start: int
    before: State | None
    end: int
    carried: bool  # it only moved with a folder
    written: bool
    after: State | None = None
    settled: bool = False
    disturbed: bool = False  # the recorder saw a change from outside before it was settled

    def left(self, path: str, found: State | None) -> bool:
        """Whether ``found``, the next thing seen at this name, is how the span left it."""
        if self.disturbed:
            return False
        if self.settled:
            return untouched(self.after, found)
        if found is None or found.is_folder or (self.step.kind != "cell" and TEMPORARY in path):
            return True
        return found.ctime <= self.step.last_time + _CRASH_SLACK


@dataclass(slots=True)
class Patch:
    """The ranges that one step overwrote or cut off in one file."""

    pieces: list[Piece] = field(default_factory=list)
    length: int = 0  # that its original must have
    stamp: Stamp | None = None  # as it left the file; None after a crash
    spoilt: bool = False

    def left(self, found: State, step: PastStep) -> bool:
        """Whether ``found``, the next thing seen of this file, is how the patch left it."""
        if self.stamp:
            return found.stamp == self.stamp
        return min(found.mtime, found.ctime) <= step.last_time + _CRASH_SLACK


class KeepRecord(NamedTuple):
    """A `kept`, `patch` or `lost` record, written just before an inode's contents were destroyed.

    ``name`` is the original's name if they were kept, and ``reason`` says why if they were not. A patch with
    no name destroyed nothing.
    """

    position: int
    state: State
    name: str | None
    reason: str | None
    step: PastStep
    patch: Patch | None = None


def _state(fields: list[Any] | None) -> State | None:
    return None if fields is None else State(*fields)


class History:
    def __init__(self, store: Path) -> None:
        self.store = store
        self.steps: list[PastStep] = []
        self.spans: dict[str, list[Span]] = {}
        self.keep_records: dict[Inode, list[KeepRecord]] = {}
        self.indexes: dict[State, str] = {}
        self._projects: dict[tuple[str, int | None], Project] = {}
        if not journal.exists(store):
            return
        for record, position in journal.read(store):
            try:
                self._add(position, *record)
            except (TypeError, ValueError, LookupError) as error:
                raise SandboxError(
                    f"{store / 'journal'} is damaged at byte {position}, so nothing can be undone from it."
                ) from error

    def _add(self, position: int, kind: str, *fields: Any) -> None:
        if kind == "step":
            step_kind, cell, path = fields
            project = self._projects.setdefault((path, None), Project(path))
            self.steps.append(
                PastStep(step_kind, int(cell) if step_kind == "cell" else None, project, position)
            )
            return
        step = self.steps[-1]
        if kind == "before":
            path, state, step.last_time, how = fields
            span = Span(step, position, _state(state), position, how == "carried", how == "write")
            self.spans.setdefault(checked_path(path), []).append(span)
        elif kind == "again":
            path, step.last_time, how = fields
            span = self.spans[path][-1]
            span.settled = False
            span.carried &= how == "carried"
            span.written |= how == "write"
        elif kind == "after":
            path, state = fields
            span = self.spans[path][-1]
            span.after, span.end, span.settled = _state(state), position, True
        elif kind == "kept":
            state, name, _, step.last_time = fields
            self._add_keep_record(KeepRecord(position, State(*state), name, None, step))
        elif kind == "lost":
            state, reason = fields
            self._add_keep_record(KeepRecord(position, State(*state), None, reason, step))
        elif kind == "gap":
            (step.gap,) = fields
        elif kind == "done":
            step.done = True
        elif kind == "folder":
            self._place(step, *fields)
        elif kind == "outside":
            (path,) = fields
            self.spans[path][-1].disturbed = True
        elif kind == "index":
            state, digest = fields
            self.indexes[State(*state)] = digest
        elif kind == "patch":
            state, name, step.last_time = fields
            self._add_keep_record(KeepRecord(position, State(*state), name, None, step, Patch()))
        else:
            device, number, *rest = fields
            self._add_to_patch(self.keep_records[device, number][-1], kind, *rest)

    def _place(self, step: PastStep, number: int, whereabouts: str) -> None:
        """Tell apart the folders that have been at one path. An undo stays with the project it undoes."""
        path = step.project.path
        if step.kind == "cell" and step.project.number not in (None, number):
            step.project = self._projects.get((path, number)) or Project(path)
        step.project.number, step.project.whereabouts = number, whereabouts
        self._projects[path, number] = self._projects[path, None] = step.project

    def _add_to_patch(self, record: KeepRecord, kind: str, *fields: Any) -> None:
        if (patch := record.patch) is None:
            raise ValueError(kind)
        if kind == "range" and record.name:
            start, end, offset, record.step.last_time = fields
            patch.pieces.append(Piece(start, end, record.name, offset))
            if offset is not None:
                patch.length = offset + end - start
        elif kind == "left":
            (stamp,) = fields
            patch.stamp, patch.spoilt = stamp and (stamp[0], stamp[1]), not stamp
        elif kind == "resume":
            (record.step.last_time,) = fields
            patch.stamp = None
        else:
            raise ValueError(kind)

    def _add_keep_record(self, record: KeepRecord) -> None:
        self.keep_records.setdefault(record.state.inode, []).append(record)

    def keep_records_since(self, state: State, position: int) -> list[KeepRecord]:
        """The records of a file from the first one that destroyed what it held at ``position``."""
        records = self.keep_records.get(state.inode, [])
        index = bisect_left(records, position, key=lambda record: record.position)
        while index < len(records) and not (records[index].name or records[index].reason):
            index += 1
        return records[index:]

    def since_cell(self, cell: int) -> list[PastStep]:
        """The first step of that cell or a later one, and all that follow it."""
        for index, step in enumerate(self.steps):
            if step.cell is not None and step.cell >= cell:
                return self.steps[index:]
        return []

    def since_last_undo(self) -> list[PastStep]:
        """The last undo that has not been redone, and all that follows it."""
        undos: list[int] = []
        for index, step in enumerate(self.steps):
            earlier = self.steps[index - 1]
            resumes = index > 0 and earlier.kind == "undo" and not earlier.done
            if step.kind == "undo" and not resumes:
                undos.append(index)
            elif step.kind == "redo" and step.done and undos:
                undos.pop()
        return self.steps[undos[-1] :] if undos else []

    def never_opened(self) -> set[Inode]:
        """Files that only ever moved with a folder. They may be hidden ones, so no diff shows their text."""
        carried: set[Inode] = set()
        named = {inode for inode, all_ in self.keep_records.items() if any(one.step.cell for one in all_)}
        for spans in self.spans.values():
            for span in spans:
                if span.step.kind == "cell":
                    inodes = {state.inode for state in (span.before, span.after) if state}
                    (carried if span.carried else named).update(inodes)
        return carried - named
