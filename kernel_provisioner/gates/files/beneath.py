"""Reading a share by path, following no link."""

import errno
import os
import stat
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from ...system.symlinks import join, relative
from .handles import OPEN_FLAGS
from .staged.view import View
from .tree import Share, checked_path, inode_of, open_folder

Root = int | View  # A folder's descriptor, or a staged share's view.
_Way = tuple["_Way | None", str]  # A waiting folder costs its name, however long its path is.

_MAX_SEARCHED = 200_000  # Entries that are searched for a file's other name.


@contextmanager
def _beside(root: Root, path: str) -> Iterator[tuple[int, str]]:
    above, _, name = path.rpartition("/")
    folder = open_folder(root, above) if isinstance(root, int) else root.open_holder(path)
    try:
        yield folder, name or "."
    finally:
        os.close(folder)


def status_at(root: Root, path: str) -> os.stat_result | None:
    try:
        with _beside(root, path) as (folder, name):
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except (FileNotFoundError, NotADirectoryError):
        return None


def target_at(root: Root, path: str) -> str | None:
    """Where the link at ``path`` points; None if there is no link."""
    try:
        with _beside(root, path) as (folder, name):
            return os.readlink(name, dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL, errno.ENAMETOOLONG):
            raise
        return None


def open_at(root: Root, path: str, flags: int = os.O_RDONLY) -> int:
    with _beside(root, path) as (folder, name):
        return os.open(name, flags | OPEN_FLAGS, dir_fd=folder)


def read_at(root: Root, path: str, limit: int) -> bytes:
    """The first ``limit`` bytes of a regular file; nothing if there is none."""
    status = status_at(root, path)
    if status is None or not stat.S_ISREG(status.st_mode):
        return b""
    fd = open_at(root, path)
    try:
        return os.pread(fd, limit, 0)
    finally:
        os.close(fd)


def entries_at(root: Root, path: str) -> Iterator[os.DirEntry[str]]:
    """Yield what a folder holds."""
    if isinstance(root, View):
        yield from root.entries(path)
        return
    fd = open_at(root, path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(fd) as entries:
            yield from entries
    finally:
        os.close(fd)


def walk(
    root: Root,
    top: str,
    *,
    enter: Callable[[str], bool] = lambda path: True,
    strict: bool = False,
    unlock: bool = False,
    may_vanish: bool = False,
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield the path and entry of all that lies beneath ``top``, shallowest first.

    A folder that cannot be read, or lies too deep, is passed over; with ``strict`` it raises. With
    ``unlock`` it is first made readable. With ``may_vanish``, one that has gone meanwhile never raises.
    """
    pending: deque[_Way] = deque([(None, top)])
    while pending:
        if not enter(path := _spelled(way := pending.popleft())):
            continue
        try:
            if unlock and isinstance(root, int):
                _unlock(root, path)
            for entry in entries_at(root, checked_path(path)):
                yield join(path, entry.name), entry
                if entry.is_dir(follow_symlinks=False):
                    pending.append((way, entry.name))
        except OSError as error:
            if strict and not (may_vanish and error.errno in (errno.ENOENT, errno.ENOTDIR)):
                raise


def _spelled(way: _Way) -> str:
    above, path = way
    while above is not None:
        above, name = above
        path = join(name, path)
    return path


def find_name(share: Share, fd: int, guess: str | None) -> str | None:
    """A path in ``share`` of the file that ``fd`` holds, if it has one."""
    status = os.fstat(fd)

    def candidates() -> Iterator[str | None]:
        yield guess
        top = share.staged.files.whereabouts() if share.staged else share.path
        yield (named := relative(os.readlink(f"/proc/self/fd/{fd}"), top))
        if named is not None:  # It was opened by a name in the share, which is gone.
            entries = islice(walk(share.staged.view.top if share.staged else share.fd, ""), _MAX_SEARCHED)
            yield from (path for path, entry in entries if entry.inode() == status.st_ino)

    for path in filter(None, candidates()):
        if (found := status_at(share.root, path)) is not None and inode_of(found) == inode_of(status):
            return path
    return None


def _unlock(root: int, path: str) -> None:
    fd = open_folder(root, path)
    try:
        if (mode := os.fstat(fd).st_mode) & 0o500 != 0o500:
            os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode) | 0o500)
    finally:
        os.close(fd)
