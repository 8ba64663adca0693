"""Tells which writes are appends, so that the gate can make each with one O_APPEND write on the host.

gVisor does not pass O_APPEND on. It asks for the file's size and then writes at that offset, over whatever
another program has appended in between. So under gVisor a write counts as an append if it is aimed at the end
of the file as the guest has just seen it.

Linux sends an append in two requests if it starts inside a page that is not cached and crosses that page's
end. The gate answers the first piece at once, and holds it back to write it together with the second.
"""

import fcntl
import mmap
import os
import time
from typing import NamedTuple

from . import wire
from .handles import Handle

_MAX_GAP = 1.0  # Seconds that a busy machine may put between gVisor's question and its write.
_MAX_HOLD = 0.2  # Seconds that a piece waits. If it was a whole append, the host sees it that much later.
_HABIT = 2  # Appends in a row that mark a file as a log.
_PAGE = 4096


class Piece(NamedTuple):
    handle: Handle
    data: bytes
    due: float


def append(fd: int, data: wire.Body) -> int:
    """Some builds of Python lack RWF_APPEND, so the flag is set on the descriptor for one write."""
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    try:
        return os.write(fd, data)
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, 0)


def is_first_piece(offset: int, size: int) -> bool:
    return (offset + size) % _PAGE == 0 and offset % _PAGE != 0 and 0 < size < mmap.PAGESIZE


class Appends:
    def __init__(self, gvisor: bool) -> None:
        self.held: Piece | None = None
        self._gvisor = gvisor
        self._boundaries = (0.0, 0.0)  # When a cell last but one, and last, began or ended.

    def cell_boundary(self) -> None:
        self._boundaries = self._boundaries[1], time.monotonic()

    def hold(self, handle: Handle, data: wire.Body) -> None:
        self.held = Piece(handle, bytes(data), time.monotonic() + _MAX_HOLD)

    def is_append(self, handle: Handle, fd: int, offset: int, size: int, flags: int) -> bool:
        """Call once for each write that does not come from a memory mapping."""
        found = bool(flags & os.O_APPEND)
        if self._gvisor and not found and not handle.node.share.is_private:
            found = self._aims_at_end(handle, offset) and not fills_a_gap(fd, offset, size)
        is_cut = is_first_piece(offset, size) or size > wire.MAX_DATA - _PAGE
        handle.appends = handle.appends + 1 if found else 0
        handle.write_end = offset + size
        handle.continues_until = time.monotonic() + _MAX_GAP if found and is_cut else 0
        handle.node.told_size = None  # After a write, Linux asks for the size again.
        return found

    def _aims_at_end(self, handle: Handle, offset: int) -> bool:
        node, now = handle.node, time.monotonic()
        if node.told_size is None:
            return offset == handle.write_end and now < handle.continues_until
        if node.told_until < now - _MAX_GAP:
            return False
        if node.told_at < self._boundaries[0] and node.told_until < self._boundaries[1]:
            return False  # It was an earlier cell that asked.
        # Another thread of the guest may have been told a later size while this write was on its way.
        is_log = handle.appends >= _HABIT
        return offset == node.told_size or (is_log and handle.write_end <= offset < node.told_size)


def fills_a_gap(fd: int, offset: int, size: int) -> bool:
    """Whether the write covers only zeros, as it does when several programs each write a part of a file."""
    if os.fstat(fd).st_size < offset + size:
        return False
    try:
        reader = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
    except PermissionError:
        return False
    try:
        return not os.pread(reader, size, offset).strip(b"\0")
    finally:
        os.close(reader)
