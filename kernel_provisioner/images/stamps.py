"""Stamps: a cheap record of files as they were, to tell later whether any has changed."""

import os
import stat
import time
from collections.abc import Iterable

Stamp = tuple[int, int, int] | None  # Inode, size and change time. None where there is no such path.
Stamps = dict[str, Stamp]

TICK = 20_000_000  # Nanoseconds. File times lag behind the clock by less than half of this.


def of(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # The change time moves with every write, and unlike the modification time it cannot be set back.
    return status.st_ino, status.st_size, status.st_ctime_ns


def take(paths: Iterable[str]) -> Stamps:
    return {path: of(path) for path in paths}


def versions(paths: Iterable[str]) -> Stamps:
    """Stamps for use in a name, which a new hard link must not change. A file has its modification time here.

    That time can be set back, so whoever uses the name must also watch the files' checksums.
    """
    found: Stamps = {}
    for path in paths:
        try:
            status = os.stat(path)
        except OSError:
            found[path] = None
        else:
            moment = status.st_mtime_ns if stat.S_ISREG(status.st_mode) else status.st_ctime_ns
            found[path] = status.st_ino, status.st_size, moment
    return found


def first_change(stamps: Stamps) -> str | None:
    """A path that is no longer as it was stamped, if there is one."""
    return next((path for path, stamp in stamps.items() if of(path) != stamp), None)


def tick_of(moment: int) -> int:
    """The grain of the clock that gave a file this time. Some file systems keep only whole seconds."""
    return TICK if moment % 10**9 else 2 * 10**9


def now() -> int:
    """The present time, for ``changed_since``. It allows for file times, which lag by up to a clock tick."""
    time.sleep(TICK / 1e9)
    return time.time_ns() - TICK // 2


def changed_since(paths: Iterable[str], moment: int) -> list[str]:
    """The paths whose change time has moved since ``moment``. A reader may have seen either version."""
    stamps = take(paths)
    latest = time.time_ns()  # A time in the future comes from a wrong clock, not from a write.
    return [path for path, stamp in stamps.items() if stamp and moment <= stamp[2] <= latest]
