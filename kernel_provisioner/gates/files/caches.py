"""Mirrors a mounted cache into scratch space, so that a tool can read what is cached and write beside it.

Folders are made anew, small files are copied, and each larger file becomes a link into the read-only mount.
"""

import os
import stat
from collections import deque
from contextlib import suppress

from ...storage.quota import BLOCK
from ...system.symlinks import join
from .beneath import open_at, read_at, target_at
from .tree import Share, open_folder

MAX_NAMES = 5000  # Past this many, each further folder is one link, and so is read-only.


def mirror(cache: Share, scratch: Share) -> None:
    """Bring ``scratch`` up to date. An earlier guest may have changed it, so no link in it is followed."""
    pending, count = deque([""]), 0
    while pending:
        above = pending.popleft()
        with suppress(OSError):  # The folder is unreadable, or the guest has put something else in its place.
            entries = _entries(cache, above)
            folder = open_folder(scratch.fd, above)
            try:
                for name, status in entries:
                    path, is_folder = join(above, name), stat.S_ISDIR(status.st_mode)
                    if cache.guard.hiding(path, is_folder):
                        continue
                    count += 1
                    if is_folder and count <= MAX_NAMES:
                        pending.append(path)
                    with suppress(OSError):
                        _add(cache, path, status, folder, count <= MAX_NAMES)
            finally:
                os.close(folder)


def _entries(cache: Share, path: str) -> list[tuple[str, os.stat_result]]:
    fd = open_at(cache.fd, path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with os.scandir(fd) as entries:
            return [(each.name, each.stat(follow_symlinks=False)) for each in entries]
    finally:
        os.close(fd)


def _add(cache: Share, path: str, status: os.stat_result, folder: int, has_room: bool) -> None:
    name = path.rpartition("/")[2]
    with suppress(OSError):  # There is no earlier copy, or it is a folder.
        if os.lstat(name, dir_fd=folder).st_mtime_ns < status.st_mtime_ns:
            os.unlink(name, dir_fd=folder)
    if stat.S_ISDIR(status.st_mode) and has_room:
        os.mkdir(name, 0o755, dir_fd=folder)
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(target_at(cache.fd, path) or name, name, dir_fd=folder)
    elif stat.S_ISREG(status.st_mode) and status.st_size <= BLOCK and has_room:
        data = read_at(cache.fd, path, BLOCK)
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, status.st_mode & 0o755 | 0o600
        with open(os.open(name, flags, mode, dir_fd=folder), "wb", buffering=0) as file:
            file.write(data)
            os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        os.symlink(join(cache.target, path), name, dir_fd=folder)
