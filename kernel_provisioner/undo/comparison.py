"""Compares the project with its state before some steps. Both diff and undo start here. It only reads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from . import spellings, staging
from .contents import Contents, reading
from .history import History, PastStep, Span
from .originals import Originals
from .tree import Identity, Inode, State, Tree, alike, untouched
from .versions import MIXED, Versions

_NOWHERE = Contents()
_PARTLY = "it is back only as it was after a change from outside, as its earlier contents were not kept whole"


@dataclass(slots=True)
class Difference:
    """A name whose state differs from its earlier state."""

    path: str
    was: State | None
    now: State | None
    was_contents: Contents = _NOWHERE
    now_contents: Contents = _NOWHERE
    in_place: bool = False  # only its mode or time differs
    outside: bool = False
    cells: tuple[int, ...] = ()
    left: str | None = None  # why undo must leave it as it is
    partly: str | None = None  # why ``was`` is a later state than the one that was asked for


@dataclass
class Comparison:
    differences: dict[str, Difference] = field(default_factory=dict)
    # The earlier state of each file whose contents need no restoring.
    same_files: dict[str, State] = field(default_factory=dict)
    existed: list[str] = field(default_factory=list)  # the names that must be there afterwards
    last_names: dict[Inode, str] = field(default_factory=dict)  # where the steps last saw each inode
    spelt: Callable[[str], str] = str  # gives a path from a listing as it is written here


class Comparer:
    def __init__(self, history: History, tree: Tree, originals: Originals, steps: list[PastStep]) -> None:
        self._history, self._tree, self._originals = history, tree, originals
        first, project = steps[0].position, steps[-1].project
        recent_spans = {
            path: recent
            for path, spans in history.spans.items()
            if (recent := [span for span in spans if span.start > first and span.step.project == project])
        }
        self._spellings = spellings.Spellings(tree)
        self._spans = spellings.merged(self._spellings, recent_spans)
        self._now = {path: tree.state(path) for path in self._spans}
        live = {
            state.inode: Contents(path=path, state=state)
            for path, state in self._now.items()
            if state and state.is_file
        }
        # For each inode, the spans after which it may have been changed without a record in the journal.
        uncertain: dict[Inode, list[Span]] = {}
        for path in self._spans:
            for span, found in self._outcomes(path):
                if not span.left(path, found) or self._written_unkept(span, found):
                    for state in filter(None, (span.after, None if span.settled else found)):
                        uncertain.setdefault(state.inode, []).append(span)
        self._contents = Versions(history, tree, originals, live, uncertain).find

    def _written_unkept(self, span: Span, found: State | None) -> bool:
        """Whether the span wrote to a file with no record of its contents, which a full disk can cause."""
        if span.settled or not span.written or not span.before or span.before == found:
            return False
        records = self._history.keep_records_since(span.before, span.start)
        return not records or records[0].step is not span.step

    def _outcomes(self, path: str) -> Iterator[tuple[Span, State | None]]:
        """Pair each span of a name with the next state that was seen at that name."""
        spans = self._spans[path]
        return zip(spans, [*(span.before for span in spans[1:]), self._now[path]], strict=True)

    def to_now(self) -> Comparison:
        result = Comparison(spelt=self._spellings.of)
        seen_at: dict[Inode, int] = {}
        same_files: list[tuple[Difference, State, State]] = []
        for path, spans in self._spans.items():
            for span in spans:
                if (state := span.after) and span.end > seen_at.get(state.inode, 0):
                    seen_at[state.inode], result.last_names[state.inode] = span.end, path
            first, outside = self._origin(path)
            now = self._now[path]
            if now and not spans[-1].settled:  # After a crash, the journal does not say where a file went.
                seen_at[now.inode], result.last_names[now.inode] = spans[-1].end, path
            if first is None:
                continue
            if first.before:
                result.existed.append(path)
            cells = {span.step.cell for span in spans if span.start >= first.start}
            difference = Difference(path, first.before, now, outside=outside)
            difference.cells = tuple(sorted(cell for cell in cells if cell is not None))
            difference.now_contents = Contents(path=path, state=now)
            restored = spans[-1].step.kind != "cell"
            if self._differs(difference, first.start, restored):
                self._fall_back(difference, first)
                result.differences[path] = difference
            if difference.in_place and difference.was and now and now.is_file:
                same_files.append((difference, difference.was, now))
        _match_hard_links(result, same_files)
        return result

    def within(self, cell: int) -> Comparison:
        """What one cell did, whatever has happened since."""
        result = Comparison()
        for path in self._spans:
            outcomes = [(span, found) for span, found in self._outcomes(path) if span.step.cell == cell]
            if not outcomes:
                continue
            first, (last, found) = outcomes[0][0], outcomes[-1]
            after = last.after if last.settled else found
            difference = Difference(path, first.before, after, cells=(cell,))
            difference.outside = any(self._is_outside(path, *outcome) for outcome in outcomes[:-1]) or (
                (last.disturbed or not last.settled) and self._is_outside(path, last, found)
            )
            if after and after.is_file:
                later = [span.start for span in self._spans[path] if span.start > last.start]
                if last.settled or later:
                    difference.now_contents = self._contents(after, last.end if last.settled else later[0])
                else:
                    difference.now_contents = Contents(path=path, state=after)
            if self._differs(difference, first.start, restored=False):
                result.differences[path] = difference
        return result

    def _origin(self, path: str) -> tuple[Span | None, bool]:
        """Return the first span that undo must take back, and whether the name was changed from outside.

        Steps with no net effect on the name (a failed call, a temporary file, a change that was already
        undone) are skipped, so a later change from outside is neither a conflict nor taken back.
        """
        first: Span | None = None
        outside = False
        for span, found in self._outcomes(path):
            first = first or span
            if not span.left(path, found):
                same = untouched if span.step.kind == "cell" else alike
                if span.settled and same(first.before, span.after):
                    first, outside = None, False
                else:
                    outside |= self._is_outside(path, span, found)
            elif span.step.kind != "cell" and alike(first.before, found):
                outside = False
        return first, outside

    def _is_outside(self, path: str, span: Span, found: State | None) -> bool:
        """Whether someone changed a name after a span. A refresh of git's index does not count."""
        if span.left(path, found):
            return False
        if not (span.after and span.settled and found and staging.is_index(path)):
            return True
        staged = self._history.indexes.get(span.after)
        if found is self._now[path]:
            return staged is None or staged != staging.digest(self._tree, path, found)
        return staged is None or staged != self._history.indexes.get(found)

    def _fall_back(self, difference: Difference, first: Span) -> None:
        """If the wanted contents are lost to a change from outside, aim for the next whole original.

        The guest then deleted, replaced or emptied the file, and undo is the only way to any version of it.
        """
        if difference.was_contents.lost == MIXED:
            for span in self._spans[difference.path]:
                if span.start > first.start and span.before and span.before.is_file and span.step.cell:
                    contents = self._contents(span.before, span.start)
                    if contents.original and not contents.patched:
                        later = replace(difference, was=span.before)
                        if self._differs(later, span.start, restored=False) and not later.in_place:
                            difference.was, difference.was_contents = span.before, contents
                            difference.partly, difference.outside = _PARTLY, True
                        break

    def _differs(self, difference: Difference, position: int, restored: bool) -> bool:
        was, now = difference.was, difference.now
        if was and was.is_file:
            difference.was_contents = self._contents(was, position)
        if was is None or now is None:
            return was is not now
        if not (was.is_file and now.is_file):
            difference.in_place = was.is_folder and now.is_folder
            return not alike(was, now)
        # A hard link to another file is no substitute even with equal contents: a write would change both.
        stands_in = was.inode == now.inode or now.links == 1 == was.links or (restored and alike(was, now))
        # A copy is no substitute for a file that was only moved. That file has to be moved back.
        moved = (
            difference.was_contents.path not in (None, difference.now_contents.path)
            and was.inode != now.inode
        )
        if moved or not stands_in or not self._same_bytes(difference, was, now):
            return True
        difference.in_place = True
        return was.mode != now.mode or (was.mtime != now.mtime and not difference.outside)

    def _same_bytes(self, difference: Difference, was: State, now: State) -> bool:
        one, other = difference.was_contents, difference.now_contents
        if was.size != now.size or one.lost or other.lost:
            return False
        if one.state and other.state and one.state.inode == other.state.inode and one.pieces == other.pieces:
            return True
        with (
            reading(one, self._tree, self._originals) as one_reader,
            reading(other, self._tree, self._originals) as other_reader,
        ):
            return one_reader.same(other_reader, was.size)


def _match_hard_links(result: Comparison, same_files: list[tuple[Difference, State, State]]) -> None:
    """Mark files with the right contents for replacement if their hard links differ from before.

    Names that shared an inode must share one again, and names that did not must not.
    """
    linked = {was.identity for _, was, _ in same_files if was.links > 1}
    inodes: dict[Identity, Inode] = {}
    files: dict[Inode, Identity] = {
        source.inode: one.was.identity
        for one in result.differences.values()
        if one.was and (source := one.was_contents.state)
    }
    for difference, was, now in sorted(same_files, key=lambda one: one[1].inode != one[2].inode):
        parted = was.identity in linked and inodes.get(was.identity, now.inode) != now.inode
        if parted or files.get(now.inode, was.identity) != was.identity:
            difference.in_place = False
            result.differences[difference.path] = difference
        else:
            inodes[was.identity], files[now.inode] = now.inode, was.identity
            result.same_files[difference.path] = was
