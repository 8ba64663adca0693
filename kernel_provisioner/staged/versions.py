"""What a name held at some time, in a form that holds for any copy of it."""

import hashlib
import os
import stat
from typing import NamedTuple

from ..system import git_index
from ..undo import staging
from ..undo.copies import copied_mode
from ..undo.originals import CHUNK, extents
from ..undo.tree import State, Tree


class Version(NamedTuple):
    mode: int
    size: int  # 0 unless it is a file
    mtime: int
    ctime: int
    target: str  # of a link
    digest: str  # of a file, unless it was deleted unread
    entries: str  # For git's index, a digest of what it stages. `git status` rewrites the rest.

    @classmethod
    def of(cls, state: State) -> "Version":
        size = state.size * state.is_file
        return cls(copied_mode(state.mode), size, state.mtime, state.ctime, state.target, "", "")

    @classmethod
    def of_file(cls, path: str, state: State, fd: int) -> "Version":
        is_index = staging.is_index(path) and state.size <= git_index.MAX_BYTES
        index = staging.digest_of(os.pread(fd, state.size, 0)) if is_index else None
        return cls.of(state)._replace(digest=digest(fd, state.size), entries=index or "")

    def as_of(self, state: State | None) -> "Version":
        """With the times of a file that holds it."""
        return self._replace(mtime=state.mtime, ctime=state.ctime) if state else self

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def is_shaped_like(self, state: State) -> bool:
        other = Version.of(state)
        return (self.mode, self.size, self.target) == (other.mode, other.size, other.target)


def digest(fd: int, size: int) -> str:
    """Chunks of zeros are left out, so a sparse file is quick to read and equals its dense copy."""
    result, done = hashlib.sha256(b"%d:" % size), 0
    for start, end in extents(fd, 0, size):
        for offset in range(max(done, start - start % CHUNK), end, CHUNK):
            data, done = os.pread(fd, min(CHUNK, size - offset), offset), offset + CHUNK
            if data != bytes(len(data)):
                result.update(b"%d:" % offset)
                result.update(data)
    return result.hexdigest()


def digest_at(tree: Tree, path: str, state: State) -> str:
    with tree.reading(path, state) as fd:
        return digest(fd, state.size)


def is_copy(version: Version | None, files: Tree, path: str, state: State | None) -> bool:
    """As ``matches``, for a staged name. After a file that went unread, any file there is a new one."""
    went_unread = version and version.is_file and not version.digest
    return not went_unread and matches(version, files, path, state)


def matches(version: Version | None, tree: Tree, path: str, state: State | None) -> bool:
    """Whether the name that is in ``state`` holds this version. A new time alone makes no difference."""
    if version is None or state is None:
        return version is None and state is None
    if version.entries:
        return version.entries == staging.digest(tree, path, state)
    if not version.is_shaped_like(state):
        return False
    if not version.digest:
        return not version.is_file or version.mtime == state.mtime
    return version.digest == digest_at(tree, path, state)
