"""Puts a copy of one name into a folder of ours, whole or not at all, whatever the modes of its folders."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .originals import copy_contents
from .tree import State, Tree, by_descriptor, closing, with_permissions

Fill = Callable[[State, int], None]  # Writes the contents of the file in that state to an empty file.


def copied_mode(mode: int) -> int:
    """A copy has another owner, so it never keeps a set-id bit."""
    return mode & ~(stat.S_ISUID | stat.S_ISGID) if stat.S_ISREG(mode) else mode


def fill_from(source: Tree, path: str, state: State, destination: int) -> None:
    with source.reading(path, state) as fd:
        copy_contents(fd, destination, state.size)


@contextmanager
def unnoticed(tree: Tree, path: str) -> Iterator[tuple[int, str]]:
    """The folder and name of ``path``, for a change that leaves that folder's mode and time as they are."""
    with tree.at(path) as (folder, name), with_permissions(folder, stat.S_IWUSR | stat.S_IXUSR):
        before = os.fstat(folder)
        yield folder, name
        os.utime(by_descriptor(folder), ns=(before.st_atime_ns, before.st_mtime_ns))


def prepare(draft: Path, state: State, fill: Fill) -> None:
    """Make a file or a link at ``draft``. A folder needs no draft."""
    draft.unlink(missing_ok=True)
    try:
        if state.target:
            os.symlink(state.target, draft)
        elif state.is_folder:
            return
        elif state.is_file:
            with closing(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
                fill(state, fd)
                os.fchmod(fd, stat.S_IMODE(copied_mode(state.mode)))
        else:
            os.mknod(draft, state.mode)
        os.utime(draft, ns=(state.mtime, state.mtime), follow_symlinks=False)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def put(tree: Tree, path: str, state: State, draft: Path) -> None:
    """Give what ``prepare`` made its name."""
    with unnoticed(tree, path) as (folder, name):
        if not state.is_folder:
            os.rename(draft, name, dst_dir_fd=folder)
            return
        if tree.state(path) is None:
            os.mkdir(name, 0o700, dir_fd=folder)
        os.chmod(name, stat.S_IMODE(state.mode), dir_fd=folder)
        os.utime(name, ns=(state.mtime, state.mtime), dir_fd=folder)
