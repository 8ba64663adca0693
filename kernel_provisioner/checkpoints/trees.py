"""Copies a folder that a guest has filled into a checkpoint, and makes a folder like that copy again.

The caller must be able to read and write all of it, whatever its modes. No link is ever followed.
"""

import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..errors import SandboxError
from ..images import stamps
from ..system.paths import remove_tree
from .pages import Blob, PackReader, PackWriter

MAX_ENTRIES = 500_000  # In one tree.
MAX_DEPTH = 200
MAX_PATH = 3000  # Bytes beneath the tree's root.

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Entry(Struct, array_like=True, frozen=True):
    path: bytes  # The root's is empty. A folder comes before what is in it.
    mode: int
    mtime: int
    stamp: stamps.Stamp = None  # A file that still has this stamp is unchanged. None proves nothing.
    blob: Blob | None = None
    target: bytes | None = None  # Of a symbolic link.
    same_as: bytes | None = None  # The earlier entry that this is a hard link to.


def _stamp(status: os.stat_result) -> stamps.Stamp:
    return status.st_ino, status.st_size, status.st_ctime_ns


def _walk(folder: int, above: bytes, depth: int) -> Iterator[tuple[int, bytes, bytes, os.stat_result]]:
    """Each entry's folder, name, path and status. The guest may be running, so entries may vanish."""
    for name in map(os.fsencode, os.listdir(folder)):
        path = os.path.join(above, name)
        if depth > MAX_DEPTH or len(path) > MAX_PATH:
            raise SandboxError(f"{os.fsdecode(path[:80])}… is nested too deeply. Remove it")
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            inner = os.open(name, _FOLDER, dir_fd=folder) if stat.S_ISDIR(status.st_mode) else None
        except (FileNotFoundError, NotADirectoryError):
            continue
        try:
            yield folder, name, path, status
            if inner is not None:
                yield from _walk(inner, path, depth + 1)
        finally:
            if inner is not None:
                os.close(inner)


def capture(root: Path, packs: PackWriter, earlier: list[Entry], mapped: Collection[int]) -> list[Entry]:
    """``root`` may also be one file. A file is read only if it has changed since ``earlier`` was captured.

    ``mapped`` are the inodes of files in shared mappings, whose times do not show each write.
    """
    known = {each.stamp: each.blob for each in earlier if each.stamp and each.blob}
    first_names: dict[int, bytes] = {}

    def entry(folder: int | None, name: bytes, path: bytes, status: os.stat_result) -> Entry:
        mode, mtime = status.st_mode, status.st_mtime_ns
        if stat.S_ISLNK(mode):
            return Entry(path, mode, mtime, target=os.readlink(name, dir_fd=folder))
        if not stat.S_ISREG(mode):
            return Entry(path, mode, mtime)
        is_recent = time.time_ns() - status.st_ctime_ns <= stamps.tick_of(status.st_ctime_ns)
        stamp = None if is_recent or status.st_ino in mapped else _stamp(status)
        if (blob := known.get(stamp) if stamp else None) is None:
            with open(
                os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb"
            ) as file:
                blob = packs.add(file.fileno())
        return Entry(path, mode, mtime, stamp, blob)

    def named(folder: int, name: bytes, path: bytes, status: os.stat_result) -> Entry:
        if stat.S_ISDIR(status.st_mode) or status.st_nlink == 1:
            return entry(folder, name, path, status)
        if first := first_names.get(status.st_ino):
            return Entry(path, status.st_mode, status.st_mtime_ns, same_as=first)
        found, first_names[status.st_ino] = entry(folder, name, path, status), path
        return found

    entries = [entry(None, os.fsencode(root), b"", root.lstat())]
    if stat.S_ISDIR(entries[0].mode):
        top = os.open(root, _FOLDER)
        try:
            for found in _walk(top, b"", 1):
                with suppress(FileNotFoundError):
                    entries.append(named(*found))
                if len(entries) > MAX_ENTRIES:
                    raise SandboxError(f"it has over {MAX_ENTRIES:,} files in one folder of scratch space")
        finally:
            os.close(top)
    return entries


def _status(path: bytes) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _place(root: Path, path: bytes) -> bytes:
    return os.path.join(os.fsencode(root), path) if path else os.fsencode(root)


def changed(root: Path | None, entries: list[Entry]) -> Iterator[Blob]:
    """The blobs that ``put_back`` would have to read now."""
    for each in entries:
        with suppress(OSError):
            if root and each.stamp and each.stamp == _stamp(os.lstat(_place(root, each.path))):
                continue
        if each.blob:
            yield each.blob


def put_back(root: Path, entries: list[Entry], packs: PackReader) -> None:
    """Make ``root``, which exists, hold ``entries`` and nothing else. No guest may be using it."""
    paths = {each.path for each in entries}
    for each in entries:
        place = _place(root, each.path)
        now = _status(place)
        if stat.S_ISDIR(each.mode) and now and stat.S_ISDIR(now.st_mode):
            for name in os.listdir(place):
                if os.path.join(each.path, name) not in paths:
                    _remove(os.path.join(place, name))
        elif not (now and _is_as_saved(root, each, now)):
            if each.path:  # A root that is a file keeps its inode, which others may have open.
                _remove(place)
            _make(root, each, packs)
    for each in reversed(entries):
        if stat.S_ISDIR(each.mode):
            _set_attributes(_place(root, each.path), each)


def _is_as_saved(root: Path, entry: Entry, now: os.stat_result) -> bool:
    if entry.same_as:
        return now.st_ino == os.lstat(_place(root, entry.same_as)).st_ino
    return entry.stamp == _stamp(now)


def _remove(place: bytes) -> None:
    try:
        os.unlink(place)
    except IsADirectoryError:
        remove_tree(Path(os.fsdecode(place)))
    except FileNotFoundError:
        pass


def _make(root: Path, entry: Entry, packs: PackReader) -> None:
    place = _place(root, entry.path)
    if stat.S_ISDIR(entry.mode):
        return os.mkdir(place, 0o700)
    if entry.same_as:
        return os.link(_place(root, entry.same_as), place, follow_symlinks=False)
    if entry.blob:
        with open(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
            packs.write(entry.blob, file.fileno())
    elif entry.target:
        os.symlink(entry.target, place)
    else:
        os.mknod(place, entry.mode)
    _set_attributes(place, entry)


def _set_attributes(place: bytes, entry: Entry) -> None:
    if not stat.S_ISLNK(entry.mode):
        os.chmod(place, stat.S_IMODE(entry.mode))
    os.utime(place, ns=(entry.mtime, entry.mtime), follow_symlinks=False)
