"""An entry of ``mounts``: a folder, and ``:rw`` after it if the sandbox may write there."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import values
from .values import PolicyError, quoted

_MODES = {"rw": True, "ro": False}


@dataclass(frozen=True)
class Mount:
    path: str
    writable: bool = False

    @classmethod
    def read(cls, entry: str) -> "Mount":
        path, colon, mode = entry.rpartition(":")
        if not colon or (writable := _MODES.get(mode.strip().lower())) is None:
            return cls(entry)
        if not path.strip():
            raise PolicyError(f'{quoted(entry)} names no folder. Write it like "~/results:rw".')
        return cls(path.rstrip(), writable)

    def __str__(self) -> str:
        """A folder whose own name ends like a mode gets ``:ro``, so that it is never read as writable."""
        if self.writable:
            return f"{self.path}:rw"
        return self.path if Mount.read(self.path).path == self.path else f"{self.path}:ro"


def parse(value: object) -> tuple[str, ...]:
    return tuple(str(Mount.read(entry)) for entry in values.texts(value))


def moved(entry: str, place: Callable[[str], str | Path]) -> str:
    """``entry`` with the same mode, for the folder that ``place`` gives for its own."""
    mount = Mount.read(entry)
    return str(Mount(str(place(mount.path)), mount.writable))


def covers(wide: str, narrow: str) -> bool:
    outer, inner = Mount.read(wide), Mount.read(narrow)
    return os.path.commonpath([outer.path, inner.path]) == outer.path and outer.writable >= inner.writable


def reduced(entries: tuple[str, ...], ceiling: tuple[str, ...]) -> tuple[str, ...]:
    """What each entry has in common with the ceiling: the inner folder, writable only if both say so."""
    kept = []
    for entry in entries:
        if any(covers(bound, entry) for bound in ceiling):
            kept.append(entry)
            continue
        mount = Mount.read(entry)
        for bound in map(Mount.read, ceiling):
            if (outer := os.path.commonpath([mount.path, bound.path])) in (mount.path, bound.path):
                inner = bound.path if outer == mount.path else mount.path
                # A read-only mount between the two must not get a writable folder that nobody asked for.
                closed = any(
                    not Mount.read(other).writable
                    and covers(entry, other)
                    and covers(other, str(Mount(inner)))
                    for other in entries
                )
                kept.append(str(Mount(inner, mount.writable and bound.writable and not closed)))
    return tuple(dict.fromkeys(kept))


def shortened(path: str, home: Path) -> str:
    """``path`` as a person would write it in a policy file."""
    return f"~/{Path(path).relative_to(home)}" if home in Path(path).parents else path


def with_entry(entries: tuple[str, ...], new: Mount, home: Path) -> list[str]:
    """The value of ``mounts`` for a remedy: ``new`` in the place of any entry for the same folder."""
    others = [each for each in entries if Mount.read(each).path != new.path]
    return [moved(each, lambda path: shortened(path, home)) for each in (*others, str(new))]
