"""Finds the names that a project's disk takes for one, as a Mac's or a Windows drive does a.txt and A.txt.

The journal and the staged layer count those as two. Removing the one that was added would remove the other.
"""

from collections.abc import Iterable
from functools import cache

from ..system.folding import fold
from .tree import ROOT, Tree, ancestors, parent

REASON = "the sandbox changed it under two spellings, which this disk takes for one name"


def confused(tree: Tree, paths: Iterable[str]) -> set[str]:
    """Those of ``paths`` that lead to the same entry as another of them. A Linux disk has none."""
    listing = cache(lambda folder: set(tree.names(folder)))

    def is_misspelt(path: str) -> bool:
        """Whether it is found, though a name on the way is not listed as it is written."""
        way = [each for each in (path, *ancestors(path)) if each != ROOT]
        return bool(tree.state(path)) and any(
            each.rpartition("/")[2] not in listing(parent(each)) for each in way
        )

    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(fold(path), []).append(path)
    alike = (group for group in groups.values() if len(group) > 1)
    return {path for group in alike if any(map(is_misspelt, group)) for path in group}
