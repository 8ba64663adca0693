"""Copies a name to the top level of a staged share, so that the guest's change can be made there."""

import errno
import os
import stat
import time
from itertools import islice

from ....staged.versions import Version
from ....storage.quota import BLOCK, Quota
from ....undo import copies
from ....undo.originals import copy_contents
from ....undo.tree import State
from ....undo.tree import closing as closing_fd
from .. import wire
from ..beneath import open_at, status_at, walk
from ..guards.survey import WALK_TIMEOUT
from ..handles import OPEN_FLAGS
from ..tree import Inode, Share, inode_of
from ..undo_hooks import UndoHooks
from .following import Following
from .guard import StagedGuard
from .share import Staged

# A larger file is not copied just to be deleted or replaced. Only a discard then brings it back.
MAX_COPIED_TO_DELETE = 64 * 1024 * 1024
_MAX_SEARCHED = 1_000_000  # Entries that are searched for a file's other names.


class Taking:
    """Each method needs the guard's turn, and its consent to the change."""

    def __init__(self, following: Following, quota: Quota, undo: UndoHooks) -> None:
        self._following, self._quota, self._undo = following, quota, undo
        self._linked: dict[Share, dict[int, list[str]]] = {}  # The names of each inode number, for one cell.

    def end_cell(self) -> None:
        self._linked.clear()

    def name(self, share: Share, path: str, removing: bool = False, access: int = os.F_OK) -> None:
        """Take the folders above a name, and the name if it exists. The user must have ``access`` to it."""
        assert share.staged
        self._following.catch_up()
        if not has_on_top(share.staged, path):
            if access:
                with closing_fd(open_at(share.root, path, os.O_PATH)) as fd:
                    if not os.access(f"/proc/self/fd/{fd}", access):
                        raise wire.error(errno.EACCES)
            above = ""
            for name in path.split("/")[:-1]:
                self._take(share, above := f"{above}/{name}" if above else name, False)
            self._take(share, path, removing)

    def is_only_freshened(self, share: Share, path: str) -> bool:
        """Git sets the time of each object or pack that it would have written. That is not worth a copy."""
        assert share.staged
        return "/.git/objects/" in f"/{path}" and not has_on_top(share.staged, path)

    def tree(self, share: Share, path: str) -> None:
        """Take a name with all that lies beneath it."""
        self.name(share, path)
        if (status := status_at(share.root, path)) and stat.S_ISDIR(status.st_mode):
            for each in [inside for inside, _ in walk(share.root, path, strict=True)]:
                self._take(share, each, False)

    def _take(self, share: Share, path: str, removing: bool) -> None:
        staged = share.staged
        assert staged
        while not has_on_top(staged, path):
            try:
                fd = open_at(staged.view, path, os.O_PATH)
            except FileNotFoundError:
                return
            with closing_fd(fd):
                if self._copy(share, staged, path, fd, removing):
                    return

    def _copy(self, share: Share, staged: Staged, path: str, held: int, removing: bool) -> bool:
        """Returns False if a fork's base got the name meanwhile, as the project's file may have changed."""
        part, status, state = staged.part, os.fstat(held), staged.files.state_of(held)
        version, size = Version.of(state), 0
        was_frozen = bool(part.base and path in part.base.frozen)
        is_lost = inode_of(status) in staged.view.lost
        is_readable = os.access(f"/proc/self/fd/{held}", os.R_OK) and not is_lost
        if removing and state.is_file and (state.size > MAX_COPIED_TO_DELETE or not is_readable):
            with staged.files.at(path) as (folder, _):
                if not os.access(".", os.W_OK, dir_fd=folder):
                    raise wire.error(errno.EACCES)
            self._undo.note_gap(share, f"{path} was not copied before it went; `discard` brings it back")
            part.record(("taken", path, version))
            return True
        if state.is_file:
            share.guard.read(path, inode_of(status))
            staged.view.admit(held, changing=False)
            size = state.size - self._quota.holes(share, status)
        if not removing:
            self._quota.require(share, BLOCK + size)

        def fill(state: State, copy: int) -> None:
            nonlocal version
            with closing_fd(os.open(f"/proc/self/fd/{held}", OPEN_FLAGS & ~os.O_NOFOLLOW)) as source:
                copy_contents(source, copy, state.size)
            version = Version.of_file(path, state, copy)
            if self._following.has_room_to_keep(state.size):
                part.keep(version, copy)

        copies.prepare(part.draft, state, fill)
        self._following.catch_up()
        if part.base and path in part.base.frozen and not was_frozen:
            return False
        others = self._other_names(share, path, status) if state.is_file and state.links > 1 else []
        copies.put(staged.files, path, state, part.draft)
        self._taken(share, path, version, inode_of(status), BLOCK + size)
        for other in others:
            self._link(share, staged, path, other, version, inode_of(status))
        return True

    def _taken(self, share: Share, path: str, version: Version, inode: Inode, size: int) -> None:
        assert share.staged
        try:
            share.staged.part.record(("taken", path, version))
        except OSError:
            with copies.unnoticed(share.staged.files, path) as (folder, name):
                (os.rmdir if version.is_folder else os.unlink)(name, dir_fd=folder)
            raise
        self._quota.add(share, size)
        self._following.moved(share, path, inode)

    def _link(
        self, share: Share, staged: Staged, first: str, path: str, version: Version, inode: Inode
    ) -> None:
        """Hard links stay hard links."""
        self.name(share, path.rpartition("/")[0])
        self._quota.require(share, BLOCK)
        with (
            closing_fd(open_at(staged.view.top, first, os.O_PATH)) as fd,
            copies.unnoticed(staged.files, path) as (folder, name),
        ):
            os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)
        self._taken(share, path, version, inode, BLOCK)
        self._undo.end_step(share)  # It remembers which names each file has.

    def _other_names(self, share: Share, path: str, status: os.stat_result) -> list[str]:
        guard = share.guard
        if not isinstance(guard, StagedGuard) or not guard.may_share_contents(path):
            return []
        if (names := self._linked.get(share)) is None:
            names, deadline = self._linked.setdefault(share, {}), time.monotonic() + WALK_TIMEOUT
            for each, entry in islice(walk(share.root, ""), _MAX_SEARCHED):
                if time.monotonic() > deadline:
                    break
                if entry.is_file(follow_symlinks=False):
                    names.setdefault(entry.inode(), []).append(each)
        return [
            each
            for each in names.get(status.st_ino, ())
            if each != path and guard.may_share_contents(each)
            if (found := status_at(share.root, each)) and inode_of(found) == inode_of(status)
        ]


def has_on_top(staged: Staged, path: str) -> bool:
    return not path or status_at(staged.view.top, path) is not None
