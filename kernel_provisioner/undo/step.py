"""Writing one step: which names to record, and when a file's contents must be kept.

A `before` record holds no contents. It only marks the inode: its contents are kept later, just before they
would be lost, under whatever name it has by then. So renaming a large file or folder copies nothing.
"""

import errno
import time
from contextlib import suppress

from . import originals, staging
from .failures import CannotKeep, OriginalLost, StoreFull, reason_of
from .journal import MAX_JOURNAL, Journal, Record, encoded
from .originals import Originals
from .outside import Expectations
from .patches import Patches
from .tree import ROOT, Identity, Inode, State, Tree, child, untouched
from .writers import OtherWriters

# A file up to this size is copied even when it is only renamed or has its mode changed, while the store is
# under half full. It can then be restored whatever happens to it later outside the sandbox.
SPARE_SIZE = 1024 * 1024
# A file up to this size is always kept whole, as its ranges would cost about as much.
WHOLE_SIZE = 64 * 1024
# Journal bytes reserved for each unsettled name's `after` and `kept` or `lost` records, besides its path.
_RESERVE = 640

_States = dict[str, State | None]


class Step:
    """One cell's changes, or one undo's. Each method needs the journal's lock."""

    def __init__(
        self,
        tree: Tree,
        journal: Journal,
        kept: Originals,
        writers: OtherWriters,
        opening: Record,
        limit: int | None = None,
        refusing: bool = True,
    ) -> None:
        self.tree, self._journal, self._originals = tree, journal, kept
        self._guest = opening[1] == "cell"
        self._limit, self._refusing = limit, refusing
        self._unwritten = [opening]  # These records are written ahead of the next one.
        # An undo in a journal of version 1 writes only the records of that version.
        self._is_current = journal.is_current
        if self._is_current:
            self._unwritten.append(("folder", tree.number, tree.whereabouts()))
        self._patches = Patches(tree, journal, kept, writers, self._need, self._write)
        self._expected = Expectations()
        self._disturbed: set[str] = set()  # names whose last `before` has an `outside` record
        # The change that is under way: its path, the file's state before it, and the sizes that it can leave.
        self._announced: tuple[str, State, range] | None = None
        self.unsettled: set[str] = set()
        self._reserved = 0
        self._settled: dict[str, State | None] = {}
        self._to_keep: dict[Inode, State] = {}
        self._lost: set[Inode] = set()
        # The copy made when one of a file's hard links was removed. It is reused until the file changes.
        self._shared: dict[Inode, tuple[Identity, str]] = {}
        self._gap = False
        self._names: dict[Inode, set[str]] | None = None
        self._linked: tuple[str, State] | None = None
        # The path and state that the last write left. Another write to it has no names to record.
        self._written: tuple[str, State | None] | None = None
        self._marked_to_write: str | None = None

    def change(self, path: str, contents: bool = True) -> None:
        """Before making a name or replacing all its contents; else before setting its mode or times."""
        state = self._prepare(path, contents)
        if state is None and contents:
            self._written, self._marked_to_write = (path, None), path
        if state and state.is_file:
            if contents:
                self._keep(path, state)
            else:
                self._keep_spare(path, state)
                if self._is_current and state.inode in self._to_keep and state.inode not in self._lost:
                    self._patches.before_times(state)
                self._announced = path, state, range(state.size, state.size + 1)
                self._expected.expect_size(state)

    def write(self, path: str, state: State, start: int, end: int | None) -> None:
        """Before writing to a range of the file in ``state``; with no ``end``, before resizing it."""
        written, self._written, self._announced = self._written, None, None
        empties = end is None and start == 0
        is_new = written == (path, None) and not state.size and state.inode not in self._to_keep
        if empties or not (is_new or written == (path, state)):
            try:
                found = self._prepare(path, contents=True, whole=empties)
                if not found or found.inode != state.inode:
                    self._disturb(path)
                    if start < state.size:
                        raise OSError(errno.ESTALE, "it was replaced meanwhile")
                    return
            except (OSError, CannotKeep) as error:
                if self._patches.has_writes(state.inode):
                    self._lose(state, error)
                raise
            state = found
        self._expected.forget_contents(state.inode)
        self._keep(path, state, (start, end))
        sizes = range(start, start + 1) if end is None else range(state.size, max(state.size, end) + 1)
        self._announced = path, state, sizes
        self._expected.expect_size(state)

    def changed(self, path: str, state: State) -> bool:
        """The change that was announced last has left a file in ``state``. This needs no lock.

        Returns whether further writes to the file have nothing to record or keep.
        """
        announced, self._announced = self._announced, None
        if not announced or announced[0] != path or announced[1].inode != state.inode:
            return False
        if raced := state.size not in announced[2]:
            self._disturb(path)
        self._patches.changed(state, raced)
        self._expected.expect(path, state, certain=True)
        self._written = (path, state) if path == self._marked_to_write else None
        return self._written is not None and state.inode not in self._to_keep

    def vacated(self, path: str) -> None:
        """A removal or a rename has left nothing at ``path``. This needs no lock."""
        self._expected.expect_vacant(path)

    def forget_announcement(self) -> None:
        """The next change goes ahead unannounced, so its outcome must not pass for an earlier one's."""
        self._announced = self._written = None

    def link(self, old: str, new: str) -> None:
        self._mark({old: self._look(old), new: self._look(new)})

    def remove(self, path: str) -> None:
        state = self._look(path, whole=True)
        self._mark({path: state})
        if state and state.is_file:
            self._keep(path, state, removing=True)

    def rename(self, old: str, new: str) -> None:
        moved, replaced = self._look(old), self._look(new, whole=True)
        carried: dict[str, State | None] = {}
        if moved and moved.is_folder:
            for path, state in self.tree.walk(old):
                arrival = child(new, path[len(old) + 1 :])
                carried[path] = state
                carried[arrival] = self.tree.state(arrival) if replaced else None
        self._mark({old: moved, new: replaced}, carried)
        if replaced and replaced.is_file:
            self._keep(new, replaced, removing=True)
        if moved and moved.is_file:
            self._keep_spare(old, moved)
            self._expected.expect(new, moved, certain=False)

    def settle(self) -> None:
        """Record how each changed name was left. A later difference is then known to be from outside."""
        self._written = self._announced = self._marked_to_write = None
        self._check_link()
        states = {path: self.tree.state(path) for path in self.unsettled}
        for path, state in states.items():
            self._compare(path, state)
        self._expected.clear()
        records, spoilt = self._patches.closing_records()
        self._unwritten += records
        for path, state in states.items():
            if state and state.inode in spoilt:
                self._disturb(path)
            self._note_staging(path, state)
        data = encoded([("after", path, state) for path, state in states.items()])
        if not self._fits(len(data) - self._reserved):
            # Only long link targets exceed the reserve. Those names stay unsettled, as after a crash.
            states = {path: state for path, state in states.items() if not (state and state.target)}
            data = encoded([("after", path, state) for path, state in states.items()])
        self._write(data)
        self._settled.update(states)
        self.unsettled.clear()
        self._reserved = 0
        if self._names is not None:
            for path, state in states.items():
                if state and state.is_file:
                    self._names.setdefault(state.inode, set()).add(path)

    def note_gap(self, reason: str) -> None:
        """Record, once, that changes went ahead unrecorded. Only this small record may exceed the limit."""
        if not self._gap:
            self._gap = True
            self._note(("gap", reason))

    def finish(self) -> None:
        self.settle()
        self._write(encoded([("done",)]))

    def _prepare(self, path: str, contents: bool, whole: bool = True) -> State | None:
        """Record a name that is about to change in place, with its file's other names."""
        state = self._look(path, whole and contents)
        shared = state is not None and state.is_file and state.links > 1
        names = {path: state, **self._names_of(state)} if state and shared else {path: state}
        self._mark(names, how="write" if contents else "other")
        if state and state.is_file:
            self._shared.pop(state.inode, None)
            self._expected.forget_contents(state.inode)
            self._marked_to_write = path if contents else None
        return state

    def _compare(self, path: str, state: State | None) -> None:
        """Notice if a name is not as this step's last operation on it left it."""
        if self._expected.broken(path, state):
            self._disturb(path)
        if state and state.is_file:
            self._patches.look(state)

    def _disturb(self, path: str) -> None:
        if self._is_current and path in self.unsettled and path not in self._disturbed:
            self._disturbed.add(path)
            self._unwritten.append(("outside", path))

    def _note_staging(self, path: str, state: State | None) -> None:
        is_new = self._is_current and staging.is_index(path) and state != self._journal.last_index
        if is_new and state and (digest := staging.digest(self.tree, path, state)):
            self._journal.last_index = state
            self._unwritten.append(("index", state, digest))

    def _look(self, path: str, whole: bool = False) -> State | None:
        """The state of a name. ``whole`` says that all of its contents are about to go."""
        self._written = self._announced = self._marked_to_write = None
        self._check_link()
        state = self.tree.state(path)
        self._compare(path, state)
        if whole and state and self._patches.is_spoilt(state.inode):
            # The earlier contents are beyond reach. A new `before` lets undo bring back these ones.
            self._disturb(path)
            self.unsettled.discard(path)
            self._settled.pop(path, None)
        if state and state.is_file and state.links > 1:
            with self.tree.held(path, state) as fd:
                self._originals.detach(fd, state)
                return self.tree.state_of(fd)
        return state

    def _check_link(self) -> None:
        """If the last removal failed, the project and the store share an inode. Give the store a copy."""
        if self._linked:
            (path, kept), self._linked = self._linked, None
            if (state := self.tree.state(path)) and state.inode == kept.inode:
                with self.tree.held(path, state) as fd:
                    self._originals.detach(fd, state)

    def _names_of(self, state: State) -> dict[str, State | None]:
        """Find all hard links to a file in the project. The first call in a step walks the project."""
        if self._names is None:
            names: dict[Inode, set[str]] = {}
            for path, found in self.tree.walk(ROOT, strict=False):
                if found.is_file:
                    names.setdefault(found.inode, set()).add(path)
            self._names = names
        states = {path: self.tree.state(path) for path in self._names.get(state.inode, ())}
        return {path: found for path, found in states.items() if found and found.inode == state.inode}

    def _mark(self, named: _States, carried: _States | None = None, how: str = "other") -> None:
        """Record names that are about to change: all of them, or none."""
        records: list[Record] = []
        now = time.time_ns()
        states = carried | named if carried else named
        for path, state in states.items():
            self._compare(path, state)
            if state and state.is_file:
                self._expected.expect(path, state, certain=False)
            if path in self.unsettled:
                continue
            if path in self._settled and untouched(self._settled[path], state):
                records.append(("again", path, now, how if path in named else "carried"))
            else:
                records.append(("before", path, state, now, how if path in named else "carried"))
        if not records:
            return self._note()
        self._journal.forks.before_changing(self.tree, states)
        data = encoded(records)
        reserve = 2 * len(data) + _RESERVE * len(records)
        growth = len(data) + reserve
        self._need(growth, growth)
        self._write(data)
        self._reserved += reserve
        for kind, path, state, *_ in records:
            self.unsettled.add(path)
            if kind == "before":
                self._disturbed.discard(path)
                self._note_staging(path, state)
                if state and state.is_file:
                    self._to_keep[state.inode] = state
                    self._lost.discard(state.inode)
                    self._unwritten += self._patches.drop(state.inode)

    def _keep(
        self, path: str, state: State, part: tuple[int, int | None] | None = None, removing: bool = False
    ) -> None:
        """Keep a file's contents, or only that ``part`` of them if that is cheaper."""
        to_keep = self._to_keep.get(state.inode)
        if to_keep is None:
            return
        if state.inode in self._lost and (to_keep.size, to_keep.mtime) != (state.size, state.mtime):
            return
        try:
            if part and not self._keeps_whole(path, state, *part):
                self._patches.before_write(path, state, *part)
                self._lost.discard(state.inode)
            elif state.inode in self._to_keep:
                self._store(path, state, removing)
        except (OSError, CannotKeep) as error:
            self._lose(state, error)
            raise OriginalLost(reason_of(error)) from error

    def _keeps_whole(self, path: str, state: State, start: int, end: int | None) -> bool:
        if not self._is_current or (end is None and start == 0):
            return True
        if self._patches.has_writes(state.inode):
            return False
        if state.size <= WHOLE_SIZE:
            return True
        if state.inode not in self._journal.copied:
            self._keep_spare(path, state)
        return state.inode not in self._to_keep

    def _lose(self, state: State, error: Exception) -> None:
        """Record that a change goes ahead although the contents that it destroys are not kept."""
        if not self._refusing and state.inode not in self._lost:
            self._lost.add(state.inode)
            patched = self._patches.has_writes(state.inode)
            self._unwritten += self._patches.drop(state.inode)
            self._note(("lost", state, reason_of(error)))
            if patched and self._unwritten:
                self._patches.disown()  # The journal would otherwise show a patch that lacks a range.

    def _keep_spare(self, path: str, state: State) -> None:
        roomy = self._limit is None or self._used() + state.size < self._limit // 2
        to_keep = state.inode in self._to_keep and state.inode not in self._lost
        if self._guest and to_keep and roomy and state.size <= SPARE_SIZE:
            with suppress(OSError, CannotKeep):
                self._store(path, state, removing=False)

    def _store(self, path: str, state: State, removing: bool) -> None:
        self._unwritten += self._patches.drop(state.inode)
        identity, name = self._shared.pop(state.inode, (None, None))
        if name and identity == state.identity:
            self._write(encoded([("kept", state, name, 0, time.time_ns())]))
        else:
            name = self._store_anew(path, state, removing)
        if removing and state.links > 1:
            self._shared[state.inode] = state.identity, name
        del self._to_keep[state.inode]
        self._lost.discard(state.inode)

    def _store_anew(self, path: str, state: State, removing: bool) -> str:
        with self.tree.reading(path, state) as fd:
            cost = originals.cost(state, fd)
            self._need(cost)
            name = self._originals.link(fd, state) if removing else None
            if name:
                self._linked = path, state
            else:
                name = self._originals.copy(fd, state, f"c{self._journal.size}")
        try:
            self._write(encoded([("kept", state, name, cost, time.time_ns())]))
        except OSError:
            self._originals.discard(name)
            raise
        self._journal.kept += cost
        if state.size > WHOLE_SIZE and not removing:
            self._journal.copied.add(state.inode)
        return name

    def _used(self) -> int:
        return self._journal.size + self._journal.kept + self._journal.elsewhere + self._reserved

    def _fits(self, size: int) -> bool:
        return self._limit is None or self._used() + size <= self._limit

    def _need(self, size: int, lines: int = 0) -> None:
        """Raise unless ``size`` more bytes fit in the store, ``lines`` of them in the journal."""
        if self._guest and lines and self._journal.size + self._reserved + lines > MAX_JOURNAL:
            raise CannotKeep(
                "this kernel's undo journal is full (about a million changes); start a new kernel"
            )
        if not self._fits(size):
            raise StoreFull(f"the undo store would pass undo_max_size ({self._limit:,} bytes)")

    def _note(self, *records: Record) -> None:
        """Write now or, on a full disk, ahead of the next record."""
        self._unwritten += records
        if self._unwritten:
            with suppress(OSError):
                self._write(b"")

    def _write(self, data: bytes) -> None:
        self._journal.append(encoded(self._unwritten) + data if self._unwritten else data)
        self._unwritten.clear()
