"""The ``disk`` limit: scratch space plus the project's growth.

A name costs one block, so empty files are not free, and a file costs its full length, so a sparse
one cannot be filled later for nothing. The exception is a sparse file that was already in the
project: its *holes* earn nothing when it is deleted, and are paid for as they are written.
"""

import errno
import os
import stat
from collections import OrderedDict

from . import wire
from .beneath import walk
from .report import Report
from .tree import Inode, Share, inode_of

BLOCK = 4096
_MAX_KNOWN = 100_000  # Files whose holes are remembered. Forgetting one can only count against the guest.


class Quota:
    def __init__(self, report: Report) -> None:
        self.limit: int | None = None
        self.growth = 0  # Of the project; negative when it has shrunk.
        self.elsewhere = 0  # On a microVM's own scratch disk.
        self._report = report
        self._scratch = 0
        self._uncounted: list[Share] = []
        self._known: OrderedDict[Inode, tuple[int, int]] = OrderedDict()  # Length and unpaid holes.

    def include(self, share: Share) -> None:
        """Count what a scratch share already holds, when the figure is first needed."""
        self._uncounted.append(share)

    def used(self) -> int:
        while self._uncounted:
            try:
                self._scratch += _measure(self._uncounted.pop())
            except OSError:  # Such as folders nested past our reach, which could hold anything.
                self._scratch += self.limit or 0
                self._report.note("Scratch space cannot be measured, and counts as full until shutdown.")
        return max(0, self._scratch) + max(0, self.growth) + self.elsewhere

    def require(self, share: Share, size: int) -> None:
        """Raise ENOSPC unless ``size`` more bytes fit."""
        used = self.used()
        if share.area == "project":
            size += min(0, self.growth)
        if size > 0 and self.limit is not None and used + size > self.limit:
            detail = (
                f"The sandbox is out of disk space: it may use {self.limit / (1 << 20):,.0f} MiB. "
                "Delete files from within it, or raise the setting `disk`."
            )
            self._report.limit("disk", self.limit, "refused", detail)
            raise wire.error(errno.ENOSPC)

    def holes(self, share: Share, status: os.stat_result) -> int:
        """The bytes of a file that have not been paid for."""
        if share.area != "project":
            return 0
        size, holes = self._known.get(inode_of(status), (None, 0))
        return holes if size == status.st_size else max(0, status.st_size - status.st_blocks * 512)

    def resized(self, share: Share, inode: Inode, size: int, holes: int) -> None:
        if share.area == "project":
            self._known[inode] = size, holes
            if len(self._known) > _MAX_KNOWN:
                self._known.popitem(last=False)

    def add(self, share: Share, size: int) -> None:
        if share.area == "project":
            self.growth += size
        else:
            self._scratch += size


def _measure(share: Share) -> int:
    total = 0
    linked: set[Inode] = set()
    for _, entry in walk(share.fd, "", strict=True, unlock=True):
        status = entry.stat(follow_symlinks=False)
        total += BLOCK
        if stat.S_ISREG(status.st_mode) and inode_of(status) not in linked:
            total += status.st_size
            if status.st_nlink > 1:
                linked.add(inode_of(status))
    return total
