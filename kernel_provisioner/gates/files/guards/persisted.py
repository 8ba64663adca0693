"""The guard of scratch space that persists, where two kernels of a project may work at once."""

import os

from ..tree import Inode, Share
from .base import Guard
from .databases import Databases


class PersistedGuard(Guard):
    """Allows everything, except two writers to one SQLite database, which would corrupt it."""

    def __init__(self, share: Share) -> None:
        self._databases = Databases(share.fd)

    def create(self, path: str, kind: int) -> None:
        self._databases.check(path, None)

    def link(self, old: str, new: str, status: os.stat_result) -> None:
        self._databases.check(new, None)

    def remove(self, path: str, status: os.stat_result) -> None:
        self._databases.removing(path, status)

    def rename(self, old: str, new: str, status: os.stat_result, replaced: os.stat_result | None) -> None:
        self._databases.check(old, status)
        self._databases.check(new, replaced)

    def write(self, path: str, status: os.stat_result, offset: int, data: memoryview | None) -> None:
        self._databases.writing(path, status, offset, data)

    def opened(self, path: str, fd: int) -> None:
        self._databases.opened(path, os.fstat(fd))

    def closed(self, inode: Inode) -> None:
        self._databases.closed(inode)

    def seen(self, inode: Inode) -> None:
        self._databases.seen(inode)

    def doubt_open_files(self) -> list[Inode]:
        return self._databases.doubt()

    def release_unseen(self) -> None:
        self._databases.release_unseen()

    def end_cell(self) -> None:
        self._databases.end_cell()
