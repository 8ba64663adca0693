"""Finds names in the levels of a staged share, following no link. It only reads."""

import errno
import os
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ....system.symlinks import join
from .. import wire

FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Folder(NamedTuple):
    """One folder of the view, with its descriptor in each level that has a share in it."""

    path: str
    top: int | None
    base: int | None
    project: int | None

    @property
    def levels(self) -> list[int]:
        return [fd for fd in self[1:] if isinstance(fd, int)]

    def close(self) -> None:
        for fd in self.levels:
            os.close(fd)


def _enter(folder: int | None, name: str) -> int | None:
    try:
        return None if folder is None else os.open(name, FOLDER, dir_fd=folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def has(folder: int | None, name: str) -> bool:
    try:
        return folder is not None and bool(os.lstat(name, dir_fd=folder))
    except FileNotFoundError:
        return False


class View:
    def __init__(
        self, files: Path, taken: Container[str], project: int, base: Path | None, frozen: Container[str]
    ) -> None:
        self.top = os.open(files, FOLDER)
        self._roots = self.top, None if base is None else os.open(base, FOLDER), project
        self._taken, self._frozen = taken, frozen
        with TemporaryDirectory(dir=files.parent) as removed:
            self.nowhere = os.open(removed, FOLDER)  # It holds nothing, and nothing can be made in it.
        self.lost: set[tuple[int, int]] = set()  # The files of the base that hold no data.
        self.dropped: set[tuple[int, int]] = set()  # Open files that were discarded or released.
        # Called before the guest is shown a name that is taken.
        self.refresh: Callable[[Folder, str], None] = lambda folder, name: None

    def close(self) -> None:
        for fd in filter(None, (*self._roots[:2], self.nowhere)):
            os.close(fd)

    def folder(self, path: str) -> Folder:
        """The caller closes it."""
        folder = Folder("", *(fd and os.dup(fd) for fd in self._roots))
        for name in path.split("/") if path else ():
            above = folder
            try:
                folder = self._child(above, name)
            finally:
                above.close()
        return folder

    def _child(self, above: Folder, name: str) -> Folder:
        path, holder = join(above.path, name), self.holder(above, name)
        first = os.open(name, FOLDER, dir_fd=holder)
        if holder == above.project:
            return Folder(path, None, None, first)
        top, base = (first, None) if holder == above.top else (None, first)
        try:
            if top is not None and path in self._frozen:
                base = _enter(above.base, name)
            is_cut_off = base is None and path in self._frozen
            return Folder(path, top, base, None if is_cut_off else _enter(above.project, name))
        except OSError:
            Folder(path, top, base, None).close()
            raise

    def holder(self, folder: Folder, name: str) -> int:
        if has(folder.top, name):
            assert folder.top is not None
            return folder.top
        path = join(folder.path, name)
        below = None if path in self._taken else folder.base if path in self._frozen else folder.project
        return self.nowhere if below is None else below

    def find(self, folder: Folder, name: str) -> int:
        """As ``holder``, for a request of the guest's."""
        if join(folder.path, name) in self._taken:
            self.refresh(folder, name)
        return self.holder(folder, name)

    def open_holder(self, path: str) -> int:
        above, _, name = path.rpartition("/")
        folder = self.folder(above)
        try:
            return os.dup(self.holder(folder, name) if name else self.top)
        finally:
            folder.close()

    def entries(self, path: str, refresh: bool = False) -> Iterator[os.DirEntry[str]]:
        """Yield what a folder holds. An entry's methods work only until the next entry is asked for."""
        with ExitStack() as stack:
            stack.callback((folder := self.folder(path)).close)
            seen: set[str] = set()
            for level in folder.levels:
                stack.callback(os.close, fd := os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=level))
                if level == folder.top and refresh:
                    for name in os.listdir(fd):
                        self.find(folder, name)
                for entry in stack.enter_context(os.scandir(fd)):
                    inside = join(path, entry.name)
                    if level == folder.top:
                        seen.add(entry.name)
                    elif entry.name in seen or inside in self._taken:
                        continue
                    if level in (folder.top, folder.base if inside in self._frozen else folder.project):
                        yield entry

    def merged(self, path: str, status: os.stat_result) -> os.stat_result:
        """A folder's status, with the time of its latest change in any level, and its true count of links."""
        with suppress(OSError), ExitStack() as stack:
            stack.callback((folder := self.folder(path)).close)
            if len(levels := folder.levels) > 1:
                times = {"st_atime_ns": status.st_atime_ns, "st_ctime_ns": status.st_ctime_ns}
                times["st_mtime_ns"] = max(os.fstat(fd).st_mtime_ns for fd in levels)
                fields = (*status[:3], 1, *status[4:])  # To programs, 1 means that the count is unknown.
                return os.stat_result(fields, times | {"st_blocks": status.st_blocks})
        return status

    def holds(self, fd: int) -> bool:
        """Whether an open file is in the top level, or was when it was deleted."""
        return os.readlink(f"/proc/self/fd/{fd}").startswith(os.readlink(f"/proc/self/fd/{self.top}") + "/")

    def admit(self, fd: int, changing: bool) -> None:
        """Raise unless the guest may use this descriptor."""
        status = os.fstat(fd)
        if (status.st_dev, status.st_ino) in self.lost:
            raise wire.error(errno.EIO)
        is_top = stat.S_ISDIR(status.st_mode) and os.path.sameopenfile(fd, self.top)
        if changing and not (is_top or self.holds(fd)):
            raise wire.error(errno.ESTALE)
