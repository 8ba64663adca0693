"""Keeps the gate's nodes and handles in step with a layer that others change too.

A person applies and discards, a fork's base grows, and the project moves on beneath names that are taken.
"""

import os
import stat
from contextlib import suppress
from functools import partial

from ....staged.part import MAX_KEPT
from ....staged.versions import Version, is_copy
from ....storage.quota import BLOCK, Quota
from ....system import locks
from ....system.symlinks import join
from ....undo import copies
from ....undo.tree import ROOT
from ....undo.tree import closing as closing_fd
from ..beneath import status_at
from ..handles import Handles
from ..tree import Inode, Node, Share, Tree, inode_of, status_in
from ..undo_hooks import UndoHooks
from ..watch import Watch
from .share import Staged
from .view import Folder


def measure(staged: Staged) -> int:
    """What the part's files cost under ``disk``."""
    states = [state for _, state in staged.files.walk(ROOT)]
    return BLOCK * len(states) + sum({state.inode: state.size for state in states if state.is_file}.values())


class Following:
    def __init__(self, tree: Tree, handles: Handles, quota: Quota, undo: UndoHooks, watch: Watch) -> None:
        self._tree, self._handles, self._quota, self._undo, self._watch = tree, handles, quota, undo, watch
        self._shares: dict[Share, Staged] = {}
        self._room_to_keep: float = 0
        self._dirty: dict[str, tuple[Version, int]] = {}  # Names found to hold changes, with their ctime.

    def begin(self, shares: list[Share], most_kept: int | None) -> None:
        self._shares = {share: share.staged for share in shares if share.staged}
        for share, staged in self._shares.items():
            if base := staged.part.base:
                self._frozen(share, staged, [path for path, each in base.frozen.items() if each.lost])
            else:
                staged.view.refresh = partial(self._refresh, share, staged)
        kept = (
            each for staged in [*self._shares.values()][:1] for each in staged.layer.folder.glob("kept/*")
        )
        self._room_to_keep = (most_kept or float("inf")) - sum(each.stat().st_size for each in kept)
        self._measure()

    def has_room_to_keep(self, size: int) -> bool:
        """Earlier versions serve diff as undo's originals do, so ``undo_max_size`` bounds them too."""
        if size > min(MAX_KEPT, self._room_to_keep):
            return False
        self._room_to_keep -= size
        return True

    def catch_up(self) -> bool:
        """Returns whether a base has grown. What was just read from the project may then be too new."""
        has_grown = False
        for share, staged in self._shares.items():
            if staged.part.catch_up():
                self._discarded(share, staged)
            if staged.part.base and (paths := staged.part.base.catch_up()):
                has_grown = True
                self._frozen(share, staged, paths)
        return has_grown

    def moved(self, share: Share, path: str, old: Inode) -> None:
        """A copy now stands for the file at ``path``. To the guest it stays the same file."""
        if (status := status_at(share.root, path)) is None or (new := inode_of(status)) == old:
            return
        if status.st_nlink == 1 or stat.S_ISDIR(status.st_mode):  # A further name has the number already.
            self._tree.pass_number(old, new)
        if (node := self._node(share, path)) is None:
            return
        if node.is_same(status):
            self._watch.forget(node)  # It is a folder, which now has a further level to watch.
        elif node.inode == old:
            self._handles.rebind(node, new)
            self._tree.outdate(node)

    def _frozen(self, share: Share, staged: Staged, paths: list[str]) -> None:
        base = staged.part.base
        assert base
        for path in paths:
            with suppress(OSError):
                if base.frozen[path].lost:
                    staged.view.lost.add(inode_of(os.lstat(base.files / path)))
                if (old := base.frozen[path].inode) and status_at(staged.view.top, path) is None:
                    self.moved(share, path, old)

    def _discarded(self, share: Share, staged: Staged) -> None:
        """What is still open for writing must not pass for a file that the guest itself deleted."""
        for handle in self._handles.all():
            if handle.node.share is share and handle.access != os.O_RDONLY:
                staged.view.dropped.add(handle.inode)
        self._watch.forget_all()
        self._undo.watch_again(share)
        with suppress(OSError):  # The discard is still at work, and says so again when it is done.
            self._measure()

    def _measure(self) -> None:
        if self._shares:
            self._quota.growth = sum(map(measure, self._shares.values()))

    def _node(self, share: Share, path: str) -> Node | None:
        node = self._tree.roots.get(share.name)
        for name in path.split("/"):
            node = node and node.children.get(name)
        return node

    def _refresh(self, share: Share, staged: Staged, folder: Folder, name: str) -> None:
        """Release a name that has nothing staged, if the project's has changed: after an apply, as a rule."""
        path = join(folder.path, name)
        version, top = staged.part.taken[path], None if folder.top is None else status_in(folder.top, name)
        below = None if folder.project is None else status_in(folder.project, name)
        if top is None or (below and _is_unchanged(version, below)):
            return
        if self._dirty.get(path) == (version, top.st_ctime_ns):
            return
        if path not in staged.part.earlier and self._handles.is_writable(inode_of(top)):
            return
        with suppress(OSError), closing_fd(os.open(staged.layer.folder, os.O_RDONLY)) as lock:
            if locks.acquire(lock, timeout=0):  # Otherwise an apply is under way, or our own change.
                self.catch_up()
                if staged.part.taken.get(path) == version:
                    self._release(share, staged, path, version, top)

    def _release(
        self, share: Share, staged: Staged, path: str, version: Version, top: os.stat_result
    ) -> None:
        if not is_copy(version, staged.files, path, staged.files.state(path)):
            self._dirty[path] = version, top.st_ctime_ns
            return
        if version.is_folder:
            for inside in (join(path, name) for name in staged.files.names(path)):
                if inside in staged.part.taken and (status := status_at(staged.view.top, inside)):
                    self._release(share, staged, inside, staged.part.taken[inside], status)
            if staged.files.names(path):
                return
        staged.part.record(("released", path))
        with copies.unnoticed(staged.files, path) as (above, name):
            (os.rmdir if version.is_folder else os.unlink)(name, dir_fd=above)
        if self._handles.is_writable(inode_of(top)):
            staged.view.dropped.add(inode_of(top))
        self._quota.add(share, -BLOCK - version.size * (top.st_nlink == 1))


def _is_unchanged(version: Version, status: os.stat_result) -> bool:
    if version.is_folder:
        return stat.S_ISDIR(status.st_mode)
    return (version.mtime, version.ctime) == (status.st_mtime_ns, status.st_ctime_ns)
