"""The files gate's interface to undo. One thread calls it just before each operation, which may fail."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from ..errors import SandboxError
from ..system.paths import private_directory
from .failures import CannotKeep, OriginalLost, reason_of
from .journal import Journal, exists
from .originals import Originals
from .step import Step
from .streak import Streak
from .tree import Tree, checked_path
from .writers import OtherWriters

# While an undo runs, each of the guest's changes waits this long. A stuck undo must not hang the gate.
UNDO_WAIT = 60.0
# A busy guest's changes are settled this often, which limits how many a crash of the gate leaves unsettled.
SETTLE_EVERY = 1.0

_Name = str | os.PathLike[str]


class Recorder:
    """Keeps what the guest's changes would destroy. Nothing is opened or made before the first change.

    Paths are relative to ``project``. Each ``before_`` method raises ``CannotKeep`` when the change could
    not be undone. ``refusing`` says that the caller then refuses the change; otherwise the journal notes
    what went ahead unkept, for diff and undo to report. ``root`` is a descriptor of the project's
    folder, which stays right if the folder is renamed.
    """

    def __init__(
        self, store: Path, project: Path, limit: int | None, refusing: bool = False, root: int | None = None
    ) -> None:
        self._store, self._project, self._limit, self._refusing = store, project, limit, refusing
        self._root = root
        self._writers = OtherWriters()
        self._resources = ExitStack()
        self._parts: tuple[Tree, Journal, Originals] | None = None
        self._cell: int | None = None
        self._step: Step | None = None
        self._streak: Streak | None = None
        self._others: list[Recorder] = []
        self._may_exist = True
        self._due = 0.0
        self._missed: str | None = None  # why a change went ahead while the journal was out of reach

    def share_limit(self, other: "Recorder") -> None:
        """Count both stores together against the limit."""
        self._others.append(other)
        other._others.append(self)

    def _used(self) -> int:
        if not self._parts and self._may_exist:  # An earlier sandbox of this kernel may have filled it.
            self._may_exist = False
            with suppress(OSError, SandboxError):
                if exists(self._store):
                    (journal := self._open()[1]).lock(wait=0)
                    journal.unlock()
        return self._parts[1].size + self._parts[1].kept if self._parts else 0

    def begin(self, cell: int | None) -> None:
        """A cell is about to start, or (None) has ended. Changes between cells belong with the last one."""
        self.settle()
        if cell is not None and cell != self._cell:
            self._cell, self._step = cell, None

    @property
    def unsettled(self) -> bool:
        """Whether ``settle`` has anything to do."""
        return bool(self._step and self._step.unsettled)

    def settle_if_due(self) -> None:
        """Call this between requests, because a guest that keeps reading never becomes idle."""
        if self.unsettled and time.monotonic() >= self._due:
            self._due = time.monotonic() + SETTLE_EVERY
            self.settle()

    def settle(self) -> None:
        """Call this when the guest is idle. Later changes to its files then count as made from outside."""
        self._end_streak()
        if self._missed:
            with suppress(CannotKeep):
                self._record("the journal", lambda _: None, wait=0)
        if not self._parts or not self._step or not self._step.unsettled:
            return
        journal = self._parts[1]
        try:
            others_wrote = journal.lock(wait=0)
        except (OSError, SandboxError):
            return  # An undo is running. It takes the unsettled names as it finds them.
        try:
            if others_wrote:
                self._step = None
            else:
                with suppress(OSError):  # On failure the names stay unsettled, as after a crash.
                    self._step.settle()
        finally:
            journal.unlock()

    def end_step(self) -> None:
        """Have the next change begin a new step, of the same cell."""
        self.settle()
        self._step = None

    def note_gap(self, reason: str) -> None:
        """A change is about to go ahead that the journal will not show."""
        with suppress(CannotKeep):
            self._record("the journal", lambda step: step.note_gap(reason))

    def close(self) -> None:
        self.settle()
        self._parts = self._step = None
        self._resources.close()

    def before_change(self, path: _Name, contents: bool = True) -> None:
        """Before making ``path`` or writing to it; with ``contents=False``, before setting mode or times."""
        name = checked_path(path)
        self._record(name, lambda step: step.change(name, contents))

    def before_write(self, path: str, status: os.stat_result, start: int, end: int | None) -> None:
        """Before writing to a range of the file with that status; with no ``end``, before resizing it."""
        streak = self._streak
        if (
            streak
            and streak.path == path
            and end is not None
            and self._is_alone()
            and streak.admits(status, end)
        ):
            return
        name = checked_path(path)
        self._record(name, lambda step: step.write(name, step.tree.state_from(status), start, end))

    def after_change(self, path: str, fd: int) -> None:
        """After writing to the file open as ``fd``, or resizing it, or setting its mode or times."""
        status = os.fstat(fd)
        if self._streak:
            if self._streak.path == path and not self._streak.wrote(status):
                self._end_streak()
        elif self._step and self._step.changed(path, self._step.tree.state_from(status)):
            self._streak = Streak(self._step, path, status)

    def before_link(self, old: _Name, new: _Name) -> None:
        """Before making ``new`` a hard link to ``old``."""
        names = checked_path(old), checked_path(new)
        self._record(names[1], lambda step: step.link(*names))

    def before_remove(self, path: _Name) -> None:
        name = checked_path(path)
        self._record(name, lambda step: step.remove(name))

    def before_rename(self, old: _Name, new: _Name) -> None:
        """Before renaming a file or folder, over another or not. For an exchange, call it both ways."""
        names = checked_path(old), checked_path(new)
        self._record(names[0], lambda step: step.rename(*names))

    def after_vacating(self, path: _Name) -> None:
        """After removing ``path``, or renaming it to another name."""
        if self._step:
            self._step.vacated(checked_path(path))

    def _is_alone(self) -> bool:
        return self._parts is not None and self._parts[1].is_unchanged()

    def _end_streak(self) -> None:
        if streak := self._streak:
            self._streak = None
            streak.end()

    def _record(self, what: str, action: Callable[[Step], None], wait: float | None = None) -> None:
        self._end_streak()
        reached = False
        try:
            tree, journal, originals = self._parts or self._open()
            journal.elsewhere = sum(other._used() for other in self._others)
            others_wrote = journal.lock(UNDO_WAIT if wait is None else wait)
            try:
                if others_wrote or not self._step:
                    opening = "step", "cell", self._cell or journal.cell, self._real_project
                    journal.upgrade()
                    self._step = Step(
                        tree, journal, originals, self._writers, opening, self._limit, self._refusing
                    )
                reached = True
                self._run(self._step, action)
            finally:
                journal.unlock()
        except (OSError, SandboxError) as error:
            if not reached and self._step:
                self._step.forget_announcement()
            if not reached and not self._refusing:
                self._missed = reason_of(error)
            raise CannotKeep(f"Undo cannot keep {what}: {reason_of(error)}.") from error

    def _run(self, step: Step, action: Callable[[Step], None]) -> None:
        if self._missed:
            step.note_gap(self._missed)
            self._missed = None
        try:
            if step.unsettled and time.monotonic() >= self._due:
                step.settle()
            if not step.unsettled:
                self._due = time.monotonic() + SETTLE_EVERY
            action(step)
        except OriginalLost:
            raise
        except (OSError, CannotKeep) as error:
            if not self._refusing:
                step.note_gap(reason_of(error))
            raise

    def _open(self) -> tuple[Tree, Journal, Originals]:
        self._real_project = os.path.realpath(self._project) if self._root is None else str(self._project)
        with ExitStack() as stack:
            stack.callback((tree := Tree(self._real_project, self._root)).close)
            stack.callback(self._writers.close)
            stack.callback((journal := Journal(private_directory(self._store))).close)
            stack.callback((originals := Originals(self._store)).close)
            self._parts, self._resources = (tree, journal, originals), stack.pop_all()
        return self._parts
