"""Finds the names that a project's disk takes for one, as a Mac's or a Windows drive does a.txt and A.txt.

The journal and the staged layer count those as two. Removing the one that was added would remove the other.
This module only reads.
"""

import os
from collections.abc import Iterable
from dataclasses import replace

from ..system.folding import fold
from .history import Span
from .tree import ROOT, Tree, ancestors, child

REASON = "the sandbox changed it under two spellings, which this disk takes for one name"


class Spellings:
    """Gives all the spellings of one path as the first that it was asked about. A Linux disk has no two."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._first: dict[tuple[str, str], str] = {}  # By folder and folded name.
        self._chosen: dict[tuple[str, bytes], str] = {}  # By folder and ``_entry``.
        self._listings: dict[str, dict[str, set[str]]] = {}
        self._ignoring: dict[str, bool | None] = {}

    def of(self, path: str) -> str:
        folder = ROOT
        for name in path.split("/"):
            if name != (first := self._first.setdefault((folder, fold(name)), name)):
                self._chosen.setdefault((folder, self._entry(folder, first)), first)
                name = self._chosen.setdefault((folder, self._entry(folder, name)), name)
            folder = child(folder, name)
        return folder

    def _entry(self, folder: str, name: str) -> bytes:
        """This is equal for two names if the disk takes them for one."""
        if state := self._tree.state(child(folder, name)):
            alike = self._listing(folder).get(fold(name), ())
            for each in () if name in alike else alike:
                if (other := self._tree.state(child(folder, each))) and other.inode == state.inode:
                    return os.fsencode(each)
            return os.fsencode(name)
        # The disk cannot be asked about a name that is gone. Such disks agree only on the letters of ASCII.
        answers = (self._ignores_case(each) for each in (folder, *ancestors(folder)))
        is_ignored = next((each for each in answers if each is not None), False)
        return os.fsencode(name).lower() if is_ignored else os.fsencode(name)

    def _ignores_case(self, folder: str) -> bool | None:
        """None if the folder holds no name that would show it."""
        if folder not in self._ignoring:
            self._ignoring[folder] = None
            for alike in self._listing(folder).values():
                if (other := os.fsdecode(os.fsencode(name := min(alike)).swapcase())) != name:
                    is_found = other not in alike and self._tree.state(child(folder, other))
                    self._ignoring[folder] = bool(is_found)
                    break
        return self._ignoring[folder]

    def _listing(self, folder: str) -> dict[str, set[str]]:
        """The names in a folder, by their folded form."""
        if folder not in self._listings:
            listing, state = dict[str, set[str]](), self._tree.state(folder)
            for name in self._tree.names(folder) if state and state.is_folder else ():
                listing.setdefault(fold(name), set()).add(name)
            self._listings[folder] = listing
        return self._listings[folder]


def merged(spellings: Spellings, spans: dict[str, list[Span]]) -> dict[str, list[Span]]:
    """The spans as the journal would have them if the guest had kept to one spelling of each name."""
    # A folder's own name is asked about before any path in it, as that is likelier to be its real spelling.
    in_order = sorted(spans, key=lambda path: (path.count("/"), spans[path][0].start))
    spelt = {path: spellings.of(path) for path in in_order}
    result: dict[str, list[Span]] = {}
    several = set()
    for path, own in spans.items():
        if spelt[path] in result:
            several.add(spelt[path])
        result.setdefault(spelt[path], []).extend(own)
    return result | {path: _joined(result[path]) for path in several}


def _joined(spans: list[Span]) -> list[Span]:
    """Spans that were open together become one. Each took the other's changes for ones from outside."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        last = result[-1] if result else None
        if not last or last.step is not span.step or (last.settled and last.end < span.start):
            result.append(span)
            continue
        later = max(last, span, key=lambda each: each.end)
        result[-1] = replace(
            last,
            end=later.end,
            after=later.after,
            settled=last.settled and span.settled,
            carried=last.carried and span.carried,
            written=last.written or span.written,
            disturbed=False,
        )
    return result


def confused(tree: Tree, paths: Iterable[str]) -> set[str]:
    """Those of ``paths`` that lead to the same existing entry as another of them."""
    spellings, groups = Spellings(tree), dict[str, list[str]]()
    for path in paths:
        groups.setdefault(spellings.of(path), []).append(path)
    return {path for spelt, group in groups.items() if len(group) > 1 and tree.state(spelt) for path in group}
