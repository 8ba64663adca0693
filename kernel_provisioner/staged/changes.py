"""What a layer comes to: each name that differs from the version that the sandbox started from."""

import os
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ..errors import SandboxError
from ..undo import Change, Entry, mount_store, spellings
from ..undo.history import History
from ..undo.listing import in_order
from ..undo.tree import ROOT, TEMPORARY, State, Tree, untouched
from .layer import PROJECT, Layer
from .part import Part
from .versions import Version, digest_at, is_copy, matches


@dataclass(frozen=True)
class StagedChange:
    """``shown`` is for users. Its ``outside`` says that the project now has neither of the two versions."""

    shown: Change
    part: Part
    path: str  # In the part.
    before: Version | None
    after: State | None  # In the part's files.
    found: State | None  # In the project.
    is_there: bool  # The project has the staged version already.
    is_confused: bool  # As `spellings.confused` finds it, so it must not be applied.


def changes(layer: Layer) -> list[StagedChange]:
    found = {each.shown.path: each for part in layer.parts() for each in _changes(layer, part)}
    return [found[each.path] for each in in_order([each.shown for each in found.values()])]


def _changes(layer: Layer, part: Part) -> Iterator[StagedChange]:
    if not part.taken and not os.listdir(part.files):
        return
    with closing(part.open()) as files, closing(open_root(part)) as project:
        staged = {path: state for path, state in files.walk(ROOT) if TEMPORARY not in path}
        differing = [
            (path, part.taken.get(path), staged.get(path))
            for path in {*staged, *part.taken}
            if not is_copy(part.taken.get(path), files, path, staged.get(path))
        ]
        store = layer.cells() if part.name == PROJECT else mount_store(layer.cells(), files.path)
        spans, moves = History(store).spans, _moves(files, differing)
        confused = spellings.confused(project, {*staged, *part.taken})
        for path, before, after in differing:
            found = project.state(path)
            is_there = _is_same(files, project, path, after, found)
            kind = "added" if not before else "deleted" if not after else "modified"
            if before and after and is_copy(_with_mode_of(after, before), files, path, after):
                kind = "mode"
            moved = moves.get(path) and shown_path(part, moves[path])
            shown = Change(
                shown_path(part, path),
                kind,
                _entry(before),
                _entry(after and Version.of(after)),
                tuple(sorted({span.step.cell for span in spans.get(path, ()) if span.step.cell})),
                moved if after else None,
                moved if before else None,
                not is_there and not matches(before, project, path, found),
                None,
            )
            shown = replace(shown, _read=partial(_read, part, path, before, after), _is_shown=True)
            yield StagedChange(shown, part, path, before, after, found, is_there, path in confused)


def open_root(part: Part) -> Tree:
    try:
        return Tree(part.root)
    except (FileNotFoundError, NotADirectoryError):
        raise SandboxError(
            f"The folder {part.root} is gone, or now behind a link. Put it back, or an empty one."
        ) from None


def shown_path(part: Part, path: str) -> str:
    """A name in a mount is shown with its whole path."""
    return path if part.name == PROJECT else str(Path(part.root, path))


def _with_mode_of(state: State, version: Version) -> Version:
    return version._replace(mode=stat.S_IFMT(version.mode) | stat.S_IMODE(state.mode))


def _is_same(files: Tree, project: Tree, path: str, staged: State | None, found: State | None) -> bool:
    if staged is None or found is None:
        return staged is found
    if not Version.of(staged).is_shaped_like(found):
        return False
    return not staged.is_file or digest_at(files, path, staged) == digest_at(project, path, found)


def _moves(files: Tree, differing: list[tuple[str, Version | None, State | None]]) -> dict[str, str]:
    """Pair deleted files with added ones that have their contents. Each path leads to the other."""
    gone: dict[int, dict[str, list[str]]] = {}
    for path, before, after in sorted(differing, reverse=True):
        if before and before.size and not after:
            gone.setdefault(before.size, {}).setdefault(before.digest, []).append(path)
    moves = {}
    for path, before, after in sorted(differing):
        is_candidate = after and after.is_file and not before and after.size in gone
        if after and is_candidate and (sources := gone[after.size].get(digest_at(files, path, after))):
            moves[path] = source = sources.pop()
            moves[source] = path
    return moves


def _entry(version: Version | None) -> Entry | None:
    if version is None:
        return None
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    kind, size = kinds.get(stat.S_IFMT(version.mode), "special"), version.size if version.is_file else None
    return Entry(kind, stat.S_IMODE(version.mode), size, version.target or None)


def _read(part: Part, path: str, before: Version | None, after: State | None, is_after: bool) -> bytes:
    if is_after:
        assert after
        with closing(part.open()) as files:
            data = _contents(files, path, after)
            if not untouched(after, files.state(path)):
                raise ValueError("changed since it was listed")
            return data
    assert before
    with suppress(FileNotFoundError):
        return part.kept(before).read_bytes()
    for folder in (part.base.files, Path(part.root)) if part.base else (Path(part.root),):
        with closing(Tree.own(folder)) as tree:
            if (state := tree.state(path)) and matches(_with_mode_of(state, before), tree, path, state):
                return _contents(tree, path, state)
    raise ValueError("changed from outside, and its earlier contents were not kept")


def _contents(tree: Tree, path: str, state: State) -> bytes:
    with tree.reading(path, state) as fd, open(fd, "rb", closefd=False) as file:
        return file.read(state.size)
