"""Turns a comparison into a plan: which names undo must leave alone, and which are conflicts."""

import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from ..system.symlinks import follow
from . import checkpoints
from .comparison import Comparison, Difference
from .tree import ROOT, State, Tree, ancestors, child, parent

_UP_FROM_A_NAME = re.compile(r"(?:^|/)(?!\.\.?/)[^/]+/+(?:\./+)*\.\.(?:/|$)")
_NEW_FOLDER = State(stat.S_IFDIR | 0o755, 0, 0, 1, 0, 0, 0, -1, -1, "")


@dataclass(frozen=True)
class Problem:
    path: str
    reason: str


def complete(comparison: Comparison, tree: Tree, unrecorded: bool) -> list[Problem]:
    """Add missing parent folders, and mark the names to leave. Returns the conflicts, which need force.

    ``unrecorded`` says that the guest made changes which the journal does not know of.
    """
    differences = comparison.differences
    checkpoints.include(comparison, tree)
    _add_missing_folders(comparison, tree)
    conflicts = {path: "changed from outside the sandbox" for path, one in differences.items() if one.outside}
    left: list[Difference] = []

    def leave(difference: Difference | None, reason: str) -> None:
        if difference and not difference.left:
            difference.left = reason
            left.append(difference)

    for path, difference in differences.items():
        was, now = difference.was, difference.now
        if was and difference.was_contents.lost:
            leave(difference, difference.was_contents.lost)
            leave(differences.get(comparison.last_names.get(was.inode, "")), f"it is what became of {path}")
        elif was and (stat.S_ISCHR(was.mode) or stat.S_ISBLK(was.mode)):
            leave(difference, "undo makes no device nodes")
        if now and now.is_folder and not difference.in_place:
            for inside in (comparison.spelt(child(path, name)) for name in tree.names(path)):
                other = differences.get(inside)
                if other is None or other.was is not None:
                    conflicts.setdefault(inside, "added from outside the sandbox, in a folder that would go")
                    leave(difference, f"it holds {inside}, which is from outside the sandbox")

    by_folder: dict[str, list[Difference]] = {}
    for path, difference in differences.items():
        by_folder.setdefault(parent(path), []).append(difference)
    for path, difference in differences.items():
        above = differences.get(parent(path))
        if difference.was and above and not _is_folder(above.was) and not above.left:
            # Only a change from outside puts a file in a folder that did not exist yet.
            conflicts.setdefault(path, "added from outside the sandbox, in a folder that would go")
            leave(difference, "its folder is from a later cell")

    # Leaving one name can force others to stay: its folder cannot be removed, and nothing can be restored
    # beneath it if it is not a folder. Repeat until no more names are added.
    while True:
        if not left:
            for difference in list(_redirecting(differences, tree, unrecorded)):
                leave(difference, "it could redirect a link, as not all can be restored")
        if not left:
            break
        difference = left.pop()
        above = differences.get(parent(difference.path))
        if difference.now and above and not above.in_place:
            leave(above, f"it holds {difference.path}, which stays")
        if not _is_folder(difference.now):
            for inside_it in by_folder.get(difference.path, ()):
                leave(inside_it, f"{difference.path} cannot be restored")
        if (source := difference.was_contents.path) and source != difference.path:
            leave(differences.get(source), f"it is what became of {difference.path}")
    return [Problem(path, reason) for path, reason in sorted(conflicts.items())]


def _redirecting(differences: dict[str, Difference], tree: Tree, unrecorded: bool) -> Iterator[Difference]:
    """Yield the links to leave alone, so that no link resolves through both restored and unrestored ones.

    The gate checked each link against the links that existed at the time. Two links that never existed
    together, such as ``here -> .`` and ``out -> here/../x``, can together lead out of the project.
    """
    links = {path: one for path, one in differences.items() if _target(one.was) or _target(one.now)}
    if not (links and unrecorded) and not any(one.left for one in links.values()):
        return

    def view(path: str) -> str | None:
        one = differences.get(path)
        return _target(one.was if one and not one.left else tree.state(path))

    for link in {*links, *(path for path, state in tree.walk(ROOT, strict=False) if state.target)}:
        if target := view(link):
            way = [link, *follow(tree.path, link, target, view)[1]]
            unknown = _UP_FROM_A_NAME.search(target) or any(name not in links and view(name) for name in way)
            if (unrecorded and unknown) or any(name in links and links[name].left for name in way):
                # Removing the last link on the path is safe, because that leaves a plain name.
                on_way = (links[name] for name in way if name in links and (name != way[-1] or view(name)))
                yield from (one for one in on_way if not one.left)


def _target(state: State | None) -> str | None:
    return (state and state.target) or None


def _is_folder(state: State | None) -> bool:
    return state is not None and state.is_folder


def _add_missing_folders(comparison: Comparison, tree: Tree) -> None:
    """Plan to recreate the folders of restored names, if someone outside removed or replaced them."""
    differences = comparison.differences
    checked = {ROOT}
    for path in comparison.existed:
        for folder in ancestors(path):
            known = differences.get(folder)
            if folder in checked or (known and known.was and (known.cells or known.was.is_folder)):
                break
            checked.add(folder)
            if _is_folder(now := tree.state(folder)):
                differences.pop(folder, None)  # The folder stays, whoever made it, because it is needed.
            else:
                differences[folder] = Difference(folder, _NEW_FOLDER, now, outside=True)
