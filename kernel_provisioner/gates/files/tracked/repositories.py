"""Finds the repositories in a project and reads their files, with no more rights than the guest has."""

import os
import re
import stat
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from ....system.symlinks import join, relative
from ..beneath import entries_at, open_at, status_at
from ..guards.base import Refusal
from ..guards.git import MAX_CONFIG
from ..tree import Share, checked_path, inode_of
from . import index, objects
from .index import Entry, Unreadable

_MAX_CACHED = 16  # Parsed indexes. Together they keep to the limits of one.
_MAX_PACK_FILES = 8 * objects.MAX_PACKS  # A pack comes with several other files.
_SHA256 = re.compile(r"^\s*objectformat\s*=\s*sha256", re.I | re.M)
_WORKTREE = re.compile(r"^\s*worktree\s*=[ \t]*(.*)", re.I | re.M)


class Repository(NamedTuple):
    """Both paths are relative to the project."""

    top: str
    folder: str  # The git folder, which holds the index.


class Index:
    """The entries of one repository, by their paths from its top."""

    def __init__(self, entries: dict[str, Entry], stamp: tuple[int, ...] = ()) -> None:
        self.entries = entries
        self.stamp = stamp
        self.size = sum(map(len, entries))

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self.entries)

    def names_in(self, folder: str) -> Iterator[str]:
        """Yield each name directly in a folder."""
        prefix = folder + "/"
        place = bisect_left(self._paths, prefix)
        while place < len(self._paths) and self._paths[place].startswith(prefix):
            name, is_folder, _ = self._paths[place][len(prefix) :].partition("/")
            yield name
            # "0" is the character after "/", so this skips all that the name holds.
            place = bisect_left(self._paths, f"{prefix}{name}0") if is_folder else place + 1


class Repositories:
    def __init__(self) -> None:
        self._indexes: OrderedDict[tuple[Share, str], Index] = (
            OrderedDict()
        )  # The longest unused comes first.

    def above(self, share: Share, path: str) -> Iterator[Repository]:
        """Yield each repository whose working tree holds ``path``, the nearest first."""
        while path:
            path = path.rpartition("/")[0]
            if (status := _visible_status(share, folder := join(path, ".git"))) is None:
                continue
            if stat.S_ISDIR(status.st_mode):
                yield Repository(path, folder)
            elif named := _resolve(share, path, _text(share, folder).removeprefix("gitdir: ")):
                yield Repository(path, named)  # It is a submodule or a linked working tree.

    def at(self, share: Share, folder: str) -> Repository | None:
        """Return the repository that has this git folder."""
        above, _, name = folder.rpartition("/")
        if name == ".git":
            return Repository(above, folder)
        if link := _resolve(share, folder, _text(share, f"{folder}/gitdir")):
            return Repository(link.rpartition("/")[0], folder)
        found = _WORKTREE.search(_text(share, f"{folder}/config"))
        top = found and _resolve(share, folder, found[1])
        return Repository(top, folder) if top else None

    def index(self, share: Share, repository: Repository) -> Index:
        cached = self._indexes.pop((share, repository.folder), None)
        with _opened(share, f"{repository.folder}/index", after_survey=False) as fd:
            if fd is None:
                return Index({})
            status = os.fstat(fd)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if cached is None or cached.stamp != stamp:
                config = _text(share, f"{_common(share, repository)}/config")
                data = os.pread(fd, min(status.st_size, index.MAX_BYTES + 1), 0)
                cached = Index(index.parse(data, 32 if _SHA256.search(config) else 20), stamp)
        self._indexes[share, repository.folder] = cached
        while (
            len(self._indexes) > _MAX_CACHED
            or sum(len(each.entries) for each in self._indexes.values()) > index.MAX_ENTRIES
            or sum(each.size for each in self._indexes.values()) > index.MAX_BYTES
        ):
            self._indexes.popitem(last=False)
        return cached

    def blob(self, share: Share, repository: Repository, object_id: bytes) -> bytes:
        folder = f"{_common(share, repository)}/objects"
        return objects.read_blob(
            object_id, lambda path: _opened(share, f"{folder}/{path}"), _packs(share, f"{folder}/pack")
        )


def _visible_status(share: Share, path: str) -> os.stat_result | None:
    """Return the status of ``path``, if the guest could look it up without following a link."""
    try:
        status = status_at(share.root, checked_path(path))
    except OSError:
        return None
    if status is None or share.guard.hiding(path, stat.S_ISDIR(status.st_mode)):
        return None
    while path := path.rpartition("/")[0]:
        if share.guard.hiding(path, True):
            return None
    return status


@contextmanager
def _opened(share: Share, path: str, after_survey: bool = True) -> Iterator[int | None]:
    """Open a regular file that the guest could read. Gives None if there is no such file.

    The guard's check of a read waits for the survey. A mere listing must not, so an index or a setting skips
    that check unless it has another name, which may be a hidden one. Their bytes never reach the guest.
    """
    fd = None
    if (status := _visible_status(share, path)) is not None and stat.S_ISREG(status.st_mode):
        with suppress(OSError, Refusal):
            if after_survey or status.st_nlink > 1:
                share.guard.read(path, inode_of(status))
            fd = open_at(share.root, path)
    if fd is None or status is None:
        yield None
        return
    try:
        now = os.fstat(fd)  # Git replaces its files by renaming, so this may be a newer one.
        is_checked = inode_of(now) == inode_of(status) or now.st_nlink <= 1
        yield fd if stat.S_ISREG(now.st_mode) and is_checked else None
    finally:
        os.close(fd)


def _text(share: Share, path: str) -> str:
    with _opened(share, path, after_survey=False) as fd:
        return "" if fd is None else os.fsdecode(os.pread(fd, MAX_CONFIG, 0)).rstrip("\r\n")


def _resolve(share: Share, folder: str, named: str) -> str | None:
    """Return the path in the project that a file in ``folder`` names, or None if it leads out."""
    if not named or "\0" in named:
        return None
    return relative(os.path.normpath(os.path.join(share.path, folder, named)), share.path)


def _common(share: Share, repository: Repository) -> str:
    """Return the git folder with the objects and the config, which linked working trees share."""
    folder = repository.folder
    return _resolve(share, folder, _text(share, f"{folder}/commondir")) or folder


def _packs(share: Share, folder: str) -> Iterator[str]:
    if _visible_status(share, folder) is None:
        return
    try:
        names = [entry.name for entry in islice(entries_at(share.root, folder), _MAX_PACK_FILES)]
    except OSError:
        return
    packs = [name.removesuffix(".idx") for name in names if name.endswith(".idx")]
    yield from packs[: objects.MAX_PACKS]
    if len(packs) > objects.MAX_PACKS:
        raise Unreadable(f"the repository has more than {objects.MAX_PACKS} packs, which `git gc` merges")
