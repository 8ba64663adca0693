"""Changes as users see them: a list, and a bounded text diff of each."""

import stat
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .comparison import Difference
from .contents import is_current, reading
from .originals import Originals
from .tree import Inode, State, Tree
from .unified import lines_of, unified

# Larger files are compared, but not shown.
MAX_TEXT = 1024 * 1024
# Tools keep these folders up by themselves.
_BY_PRODUCTS = frozenset(
    (
        ".git",
        "__pycache__",
        ".pytest_cache",
        ".mypy_cache",
        ".ruff_cache",
        ".hypothesis",
        ".ipynb_checkpoints",
    )
)


@dataclass(frozen=True)
class Entry:
    """One side of a change."""

    kind: str  # file, folder, link or special
    mode: int
    size: int | None  # of a file
    target: str | None  # of a link


@dataclass(frozen=True)
class Change:
    """One name that differs. The guest chose its paths, targets and text, so escape them for display."""

    path: str
    kind: str  # added, deleted, modified, or mode when nothing else differs
    before: Entry | None
    after: Entry | None
    cells: tuple[int, ...]
    moved_from: str | None  # the earlier name of the file that is here now
    moved_to: str | None  # where the file that was here is now
    outside: bool  # also changed from outside the sandbox, so undo stops here unless forced
    unrestorable: str | None  # why undo cannot bring it back
    # Gives a file's contents after the change, or else before it. A ValueError says why it cannot.
    _read: Callable[[bool], bytes] | None = field(repr=False, compare=False, default=None)
    _is_shown: bool = field(repr=False, compare=False, default=False)  # Whether a diff shows its text.

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return fields | {side: fields[side] and vars(fields[side]).copy() for side in ("before", "after")}


def _entry(state: State | None) -> Entry | None:
    if state is None:
        return None
    kind = "file" if state.is_file else "folder" if state.is_folder else "link" if state.target else "special"
    return Entry(kind, stat.S_IMODE(state.mode), state.size if state.is_file else None, state.target or None)


def listed(store: Path, project: str, differences: list[Difference], private: set[Inode]) -> list[Change]:
    """Turn differences into the changes that a user sees. A new modification time alone is left out."""

    def identity(state: State | None) -> object:
        return (state.inode, state.size, state.mtime) if state and state.is_file else None

    whole = [one for one in differences if not one.in_place and identity(one.was) != identity(one.now)]
    earlier = {identity(one.was): one for one in whole if identity(one.was)}
    later = {identity(one.now): one for one in whole if identity(one.now)}
    moves = [key for key in earlier if key in later and not _differ(store, project, earlier[key], later[key])]
    sources, arrivals = ({key: side[key].path for key in moves} for side in (earlier, later))
    changes = []
    for one in sorted(differences, key=lambda one: one.path.split("/")):
        was, now = one.was, one.now
        if one.in_place and was and now and was.mode == now.mode:
            continue
        kind = "added" if not was else "deleted" if not now else "mode" if one.in_place else "modified"
        moved = not one.in_place and identity(was) != identity(now)
        unopened = [state for state in (was, now) if state and state.inode in private]
        # Such a file may be another name of a hidden one.
        is_withheld = one.outside or any(state.is_file and state.links > 1 for state in unopened)
        changes.append(
            Change(
                one.path,
                kind,
                _entry(was),
                _entry(now),
                one.cells,
                sources.get(identity(now)) if moved else None,
                arrivals.get(identity(was)) if moved else None,
                one.outside,
                one.left or one.was_contents.lost or one.partly,
                None if is_withheld else partial(_contents, store, project, one),
                not one.outside and not unopened,
            )
        )
    return changes


def _differ(store: Path, project: str, source: Difference, arrival: Difference) -> bool:
    """A move is shown and patched without text, and the guest can edit a file and keep its size and time."""
    was, now = source.was_contents, arrival.now_contents
    assert source.was
    if was.lost or now.lost or was == now:
        return bool(was.lost and not now.lost)
    with (
        suppress(OSError),  # An undo has put the file back already.
        closing(Tree.of_store(store, project)) as tree,
        closing(Originals(store)) as originals,
        reading(was, tree, originals) as one,
        reading(now, tree, originals) as other,
    ):
        return not one.same(other, source.was.size)
    return False


def text_diff(change: Change) -> str:
    """A unified diff of a file's text, without file headers, of bounded size.

    Where there is none to show, this is empty or one line in parentheses that says why. Text that the guest
    may never have seen (written from outside, or only moved with its folder) is not shown.
    """
    if change.kind == "mode" or not any(
        side and side.kind == "file" for side in (change.before, change.after)
    ):
        return ""
    if change._read is None or not change._is_shown:
        return "(changed from outside; not shown)\n" if change.outside else ""
    sides = []
    try:
        for is_after, side in (False, change.before), (True, change.after):
            if side and (side.size or 0) > MAX_TEXT:
                raise ValueError("too large to show")
            data = change._read(is_after) if side and side.kind == "file" else b""
            if b"\0" in data:
                raise ValueError("binary")
            sides.append(lines_of(data.decode(errors="surrogateescape")))
    except ValueError as why:
        return f"({why})\n"
    except OSError:
        return "(changed since it was listed)\n"
    return unified(sides[0], sides[1])


def _contents(store: Path, project: str, difference: Difference, is_after: bool) -> bytes:
    state = difference.now if is_after else difference.was
    contents = difference.now_contents if is_after else difference.was_contents
    assert state
    if contents.lost:
        raise ValueError("contents not kept")
    with closing(Tree.of_store(store, project)) as tree, closing(Originals(store)) as originals:
        with reading(contents, tree, originals) as reader:
            data = reader.read(0, state.size)
        if contents.patched and not is_current(contents, tree):
            raise ValueError("changed since it was listed")
    return data


def is_by_product(path: str) -> bool:
    return not _BY_PRODUCTS.isdisjoint(path.split("/"))


def in_order(changes: list[Change]) -> list[Change]:
    """By path, with the project before the mounts, and caches and git's own files last."""
    return sorted(changes, key=lambda one: (is_by_product(one.path), one.path[0] == "/", one.path.split("/")))
