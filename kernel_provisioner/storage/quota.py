"""The ``disk`` limit: scratch space plus the project's growth.

A name costs one block, so empty files are not free, and a file costs its full length, so a sparse
one cannot be filled later for nothing. The exception is a sparse file that was already in the
project: its *holes* earn nothing when it is deleted, and are paid for as they are written.
"""

import errno
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from ..policy import raising

BLOCK = 4096
_MAX_KNOWN = 100_000  # Files whose holes are remembered. Forgetting one can only count against the guest.
_STEP = 1 << 20  # Growth is reported this far ahead, so that few writes cost a message.

Inode = tuple[int, int]


class Share(Protocol):
    @property
    def is_project(self) -> bool: ...


class Reporter(Protocol):
    def note(self, text: str) -> None: ...

    def limit(self, setting: str, value: int | None, action: str, detail: str) -> None: ...

    def grown(self, growth: int) -> None:
        """The kernel's next sandbox must start from this figure, however this one ends."""


class Quota:
    def __init__(self, report: Reporter) -> None:
        self.limit: int | None = None
        self.growth = 0  # Of the project; negative when it has shrunk.
        self.elsewhere = 0  # On a microVM's own scratch disk.
        # Gives back scratch space that was freed unseen. Its argument is the bytes that are wanted.
        self.reclaim: Callable[[int], None] = lambda needed: None
        self._report = report
        self._reported = 0
        self._scratch = 0
        self._uncounted: list[Callable[[], int]] = []
        self._known: OrderedDict[Inode, tuple[int, int]] = OrderedDict()  # Length and unpaid holes.

    def begin(self, limit: int | None, growth: int) -> None:
        self.limit, self.growth, self._reported = limit, growth, growth

    def include(self, measure: Callable[[], int]) -> None:
        """Count what a scratch share already holds, when the figure is first needed."""
        self._uncounted.append(measure)

    def settle(self) -> None:
        """Report the exact growth, at the end of a cell."""
        if self._reported != self.growth:
            self._reported = self.growth
            self._report.grown(self.growth)

    def used(self) -> int:
        while self._uncounted:
            try:
                self._scratch += self._uncounted.pop()()
            except OSError:  # Such as folders nested past our reach, which could hold anything.
                self._scratch += self.limit or 0
                self._report.note("Scratch space cannot be measured, and counts as full until shutdown.")
        return max(0, self._scratch) + max(0, self.growth) + self.elsewhere

    def has_room(self, size: int) -> bool:
        return self.limit is None or self.used() + size <= self.limit

    def require(self, share: Share, size: int) -> None:
        """Raise ENOSPC unless ``size`` more bytes fit."""
        self.used()  # What scratch space held at first must be counted before any of it changes.
        if share.is_project:
            size += min(0, self.growth)
        if size <= 0 or self.has_room(size):
            return
        self.reclaim(size)
        if self.limit is not None and not self.has_room(size):
            detail = (
                f"The sandbox is out of disk space: it may use {self.limit / (1 << 20):,.0f} MiB. "
                f"Delete files from within it. {raising('disk', self.limit)}"
            )
            self._report.limit("disk", self.limit, "refused", detail)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def blocks(self, host: os.statvfs_result, is_limited: bool = True) -> tuple[int, int]:
        """The total and the free blocks that the guest is shown for one of the host's filesystems."""
        total, free = host.f_blocks * host.f_frsize, host.f_bavail * host.f_frsize
        if self.limit is not None and is_limited:
            self.reclaim(0)
            total, free = self.limit, min(free, max(0, self.limit - self.used()))
        return total // BLOCK, free // BLOCK

    def holes(self, share: Share, status: os.stat_result) -> int:
        """The bytes of a file that have not been paid for."""
        if not share.is_project:
            return 0
        size, holes = self._known.get((status.st_dev, status.st_ino), (None, 0))
        return holes if size == status.st_size else max(0, status.st_size - status.st_blocks * 512)

    def resized(self, share: Share, inode: Inode, size: int, holes: int) -> None:
        if share.is_project:
            self._known[inode] = size, holes
            if len(self._known) > _MAX_KNOWN:
                self._known.popitem(last=False)

    def add(self, share: Share, size: int) -> None:
        if share.is_project:
            self.growth += size
            if self.growth > self._reported:
                self._reported = self.growth + _STEP
                self._report.grown(self._reported)
        else:
            self._scratch += size
