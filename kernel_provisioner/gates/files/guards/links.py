"""Where symbolic links lead, now and after a proposed change. No I/O of its own.

A link's *trail* is every path that is looked at on the way to its *destination*. A change can only
redirect the links whose trail it touches, so those are the ones to judge again.
"""

import re
from collections.abc import Callable, Iterable

from ..tree import join, relative
from .patterns import fold

View = Callable[[str], str | None]  # The target of the link at a path; None where there is no link.

_MAX_HOPS = 40  # Linux gives up here too.
_MAX_TRAIL = 512
_MAX_INDEXED = 300_000  # Steps of all trails together: some 60,000 links, in about 100 MiB.

_INTERPRETER = re.compile(r"(?:.*/)?bin/(?:python|pypy|\U0001d70bthon)[0-9.]*t?")


def is_interpreter_link(path: str, destination: str) -> bool:
    """Whether this is the link that each virtual environment has."""
    plain = ".." not in destination.split("/")
    return plain and all(_INTERPRETER.fullmatch(each) for each in (path, destination))


def follow(root: str, path: str, target: str, view: View) -> tuple[str | None, list[str]]:
    """The destination and trail of a link at ``path``.

    The destination is relative if it lies in the project, absolute if the way leaves the project at
    any point, and None for a loop. A name that does not exist counts as a folder, which it may become.
    """
    here = path.rpartition("/")[0]
    ahead: list[str] = []
    trail: list[str] = []
    for _ in range(_MAX_HOPS + 1):
        if target.startswith("/"):
            if (inside := relative(target, root)) is None:
                return "/".join([target, *reversed(ahead)]), trail
            here, target = "", inside
        ahead += [name for name in reversed(target.split("/")) if name not in ("", ".")]
        while ahead:
            if (ahead[-1] == ".." and not here) or len(trail) >= _MAX_TRAIL:
                return "/".join([root, *reversed(ahead)]), trail
            if (name := ahead.pop()) == "..":
                here = here.rpartition("/")[0]
                continue
            trail.append(step := join(here, name))
            if (further := view(step)) is not None:
                target = further
                break
            here = step
        else:
            return here, trail
    return None, trail


def _weight(link: str) -> int:
    return 1 + len(link) // 256


class Index:
    """For each path, the links whose trail has crossed it."""

    def __init__(self) -> None:
        self._crossing: dict[int, set[str]] = {}
        self._steps: dict[str, set[int]] = {}
        self._size = 0
        self.overflowed = False

    def add(self, link: str, trail: Iterable[str]) -> None:
        steps = {hash(fold(step)) for step in trail} - self._steps.get(link, set())
        self._size += len(steps) * _weight(link)
        if self._size > _MAX_INDEXED:
            self.overflowed = True
            return
        self._steps.setdefault(link, set()).update(steps)
        for step in steps:
            self._crossing.setdefault(step, set()).add(link)

    def discard(self, link: str) -> None:
        for step in self._steps.pop(link, ()):
            self._size -= _weight(link)
            self._crossing[step].discard(link)
            if not self._crossing[step]:
                del self._crossing[step]

    def crossing(self, *paths: str) -> set[str]:
        return {link for path in paths for link in self._crossing.get(hash(fold(path)), ())}
