"""Keeps the project as it was for the forks that lie over it.

A fork's *base* is a folder with ``files`` and the ledger ``frozen``. A *frozen* name is as ``files`` has it,
there or not, and any other name is as the project has it. Each step freezes a name before it changes it, so
no sandbox, undo or apply changes what a fork sees. The folders above a frozen name are frozen too.

    root    path, limit                      the folder that this is a base for, and the most bytes of copies
    frozen  path, kind, size, inode, lost    kind is 0 for nothing. ``inode`` is that of the project's file.
                                             A file that could not be copied is `lost`, and holds no data

``<state>/forks`` has a link to each base that is still wanted, and its ``count`` grows with each new one.
"""

import errno
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import SandboxError
from ..system import locks
from ..system.paths import private_directory, remove_tree
from ..system.symlinks import join, relative
from . import copies
from .ledger import Ledger
from .tree import ROOT, TEMPORARY, Inode, State, Tree, ancestors, parent

_log = logging.getLogger(__name__)


class Frozen(NamedTuple):
    kind: int
    size: int
    inode: Inode | None
    lost: bool


class Base:
    def __init__(self, folder: Path) -> None:
        self.folder, self.files = folder, folder / "files"
        self.root = ""
        self.frozen: dict[str, Frozen] = {}
        self._ledger = Ledger(folder / "frozen")
        self._room: float = 0

    def create(self, root: str, limit: int | None) -> None:
        private_directory(self.files)
        self._ledger.create(("root", root, limit))

    def catch_up(self) -> list[str]:
        """Returns the names that were frozen since the last call."""
        paths = []
        try:
            news = self._ledger.news()
        except FileNotFoundError:
            raise OSError(errno.EIO, "the fork's copy of the project could not be kept whole") from None
        for kind, path, *fields in news:
            if kind == "root":
                self.root, self._room = path, float("inf") if fields[0] is None else fields[0]
                continue
            found = self.frozen[path] = Frozen(fields[0], fields[1], fields[2] and (*fields[2],), fields[3])
            self._room -= 0 if found.lost else found.size
            paths.append(path)
        return paths

    @contextmanager
    def locked(self) -> Iterator[Tree]:
        """Wait for other writers, and yield ``files``."""
        with locks.locked(self.folder / "lock"), closing(Tree.own(self.files)) as files:
            self.catch_up()
            yield files

    def freeze(self, files: Tree, project: Tree, path: str) -> None:
        """Freeze a name and its folders as the project has them now, unless they are frozen."""
        for each in [*reversed([*ancestors(path)]), path][1:]:
            if each not in self.frozen:
                self.copy(files, each, project)

    def copy(self, files: Tree, path: str, project: Tree) -> None:
        state = project.state(path)
        self.put(files, path, state, partial(copies.fill_from, project, path), project.real_inode(state))

    def put(
        self, files: Tree, path: str, state: State | None, fill: copies.Fill, inode: Inode | None = None
    ) -> None:
        """Freeze a name in this state, in place of any other. Its folder must be frozen already."""
        above, draft, lost = self.frozen.get(parent(path)), self.folder / "draft", False
        if (above and above.kind != stat.S_IFDIR) or (state and _is_device(state)):
            state = None
        if state:
            try:
                if state.is_file and state.size > self._room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                copies.prepare(draft, state, fill)
            except OSError:
                lost = True
                copies.prepare(draft, state, lambda state, fd: os.ftruncate(fd, state.size))
        if (there := files.state(path)) and not (state and state.is_folder == there.is_folder):
            with copies.unnoticed(files, path) as (folder, name):
                remove_tree(self.files / path) if there.is_folder else os.unlink(name, dir_fd=folder)
        if state:
            copies.put(files, path, state, draft)
        kind, size = (stat.S_IFMT(state.mode), state.size * state.is_file) if state else (0, 0)
        self._ledger.append(("frozen", path, kind, size, inode, lost))
        self.catch_up()

    def give_up(self) -> None:
        """Make the fork's view fail, which needs no room on the disk."""
        self._ledger.path.unlink(missing_ok=True)


def _is_device(state: State) -> bool:
    return stat.S_ISCHR(state.mode) or stat.S_ISBLK(state.mode)


def register(state: Path, name: str, base: Base) -> None:
    folder = private_directory(state / "forks")
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(os.path.relpath(base.folder, folder))
    with open(folder / "count", "ab") as count:
        count.write(b".")


def unregister(state: Path, name: str) -> None:
    (state / "forks" / name).unlink(missing_ok=True)


def collect(state: Path) -> None:
    """Forget the bases that have been removed."""
    for link in state.glob("forks/*.*"):
        if not link.exists():
            link.unlink(missing_ok=True)


class Forks:
    """The bases that the steps of one store must look after."""

    def __init__(self, store: Path) -> None:
        undo = next((each for each in store.parents[0:3:2] if each.name == "undo"), None)
        self._count = undo and str(undo.parent / "forks" / "count")
        self._seen = 0
        self._bases: dict[str, Base] = {}

    def before_changing(self, tree: Tree, paths: Iterable[str]) -> None:
        if not self._count or not os.access(self._count, os.F_OK):
            return
        if (count := os.stat(self._count).st_size) != self._seen:
            self._seen, folder = count, Path(self._count).parent
            self._bases = {each: Base(folder / each) for each in os.listdir(folder) if each != "count"}
        for name, base in list(self._bases.items()):
            try:
                self._freeze(base, tree, paths)
            except (OSError, SandboxError):
                del self._bases[name]
                if base.folder.exists():  # Otherwise the fork has ended.
                    _log.exception("The project could not be kept as it was for the fork %s.", name)
                    with suppress(OSError):
                        base.give_up()

    def _freeze(self, base: Base, tree: Tree, paths: Iterable[str]) -> None:
        if not base.root:
            base.catch_up()
        inside = (relative(join(tree.path, path), base.root) for path in paths if path != ROOT)
        wanted = [path for path in inside if path and path not in base.frozen and TEMPORARY not in path]
        if not wanted:
            return
        if not base.folder.exists():
            raise FileNotFoundError(base.folder)
        with base.locked() as files, closing(Tree(base.root)) as project:
            for path in wanted:
                base.freeze(files, project, path)
