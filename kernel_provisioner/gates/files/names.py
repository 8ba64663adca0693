"""The requests that make, move and remove names."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ...storage.quota import BLOCK, Quota
from ...system import linux
from ...system.symlinks import join
from . import wire
from .contents import Contents, Judged, checked_mode
from .guards.base import HIDDEN, Refusal
from .handles import OPEN_FLAGS, Handles
from .reading import Reading, existing
from .report import Report
from .staged.taking import Taking
from .tracked.notes import LOCK, GitNotes
from .tracked.stand_ins import FIRST_ID, StandIns
from .tree import Node, Share, Tree, checked_path, inode_of, open_folder, status_in
from .undo_hooks import UndoHooks


class _Place(NamedTuple):
    """A name in a folder, which may or may not exist."""

    parent: Node
    name: str
    share: Share
    path: str


@contextmanager
def _exact_modes() -> Iterator[None]:
    """The guest has applied its own umask. Ours is for the gate's own files."""
    before = os.umask(0)
    try:
        yield
    finally:
        os.umask(before)


def _rename_without_replacing(folder: int, name: str, new_folder: int, new_name: str) -> None:
    """Rename, and fail if the host has put something at the new name since we looked."""
    try:
        names = folder, os.fsencode(name), new_folder, os.fsencode(new_name)
        linux.checked(linux.libc.renameat2(*names, wire.RENAME_NOREPLACE), "rename")
    except (OSError, AttributeError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        os.rename(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)  # NFS and musl lack the flag.


def check_removable(folder: int, name: str, status: os.stat_result, is_folder: bool) -> None:
    """Fail as the host would, before anything is recorded."""
    if stat.S_ISDIR(status.st_mode) != is_folder:
        raise wire.error(errno.ENOTDIR if is_folder else errno.EISDIR)
    if is_folder and status.st_mode & stat.S_IRUSR:
        fd = os.open(name, os.O_DIRECTORY | OPEN_FLAGS, dir_fd=folder)
        try:
            with os.scandir(fd) as entries:
                if any(entries):
                    raise wire.error(errno.ENOTEMPTY)
        finally:
            os.close(fd)


class Names:
    def __init__(
        self,
        tree: Tree,
        handles: Handles,
        quota: Quota,
        report: Report,
        undo: UndoHooks,
        reading: Reading,
        contents: Contents,
        stand_ins: StandIns,
        git_notes: GitNotes,
        taking: Taking,
    ) -> None:
        self._tree = tree
        self._handles = handles
        self._quota = quota
        self._report = report
        self._undo = undo
        self._reading = reading
        self._contents = contents
        self._stand_ins = stand_ins
        self._git_notes = git_notes
        self._taking = taking

    def create(self, id: int, body: memoryview) -> bytes:
        flags, mode = wire.CREATE_IN.unpack_from(body)
        place, access = self._place(id, wire.name(body, wire.CREATE_IN.size)), flags & os.O_ACCMODE
        if access == os.O_ACCMODE:
            raise wire.error(errno.EINVAL)
        self._handles.make_room()
        try:
            with self._judged("create", place):
                folder = self._vacant(place)
                place.share.guard.create(place.path, stat.S_IFREG)
                mode = checked_mode(mode, stat.S_IFREG)
                folder = self._changeable(place, folder)
                self._announce("create", place, mode=f"{mode:04o}")
                with _exact_modes():
                    how = os.O_CREAT | os.O_EXCL | OPEN_FLAGS | access
                    fd = self._tree.borrow(os.open(place.name, how, mode, dir_fd=folder))
                node, entry = self._made(place, os.fstat(fd))
                if access != os.O_RDONLY:
                    place.share.guard.opened(place.path, fd)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            raise wire.error(errno.ESTALE) from None  # Linux then looks the name up again, and opens it.
        if place.path.endswith(LOCK):
            self._git_notes.created(place.share, place.path)
        return entry + self._contents.opened(node, os.dup(fd), access)

    def mknod(self, id: int, body: memoryview) -> bytes:
        (mode,) = wire.MKNOD_IN.unpack_from(body)
        place, kind = self._place(id, wire.name(body, wire.MKNOD_IN.size)), mode & 0o170000
        with self._judged("create", place):
            folder = self._vacant(place)
            if kind not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
                raise Refusal("devices", "cannot be a device")
            place.share.guard.create(place.path, kind)
            mode = checked_mode(mode & 0o7777, kind)
            folder = self._changeable(place, folder)
            self._announce("create", place, mode=f"{mode:04o}")
            with _exact_modes():
                os.mknod(place.name, kind | mode, dir_fd=folder)
            return self._made(place, os.lstat(place.name, dir_fd=folder))[1]

    def mkdir(self, id: int, body: memoryview) -> bytes:
        (mode,) = wire.MKDIR_IN.unpack_from(body)
        place, mode = self._place(id, wire.name(body, wire.MKDIR_IN.size)), mode & 0o1777
        with self._judged("mkdir", place):
            folder = self._vacant(place)
            place.share.guard.create(place.path, stat.S_IFDIR)
            place.share.guard.set_mode(stat.S_IFDIR, mode)
            folder = self._changeable(place, folder)
            self._announce("mkdir", place, mode=f"{mode:04o}")
            with _exact_modes():
                os.mkdir(place.name, mode, dir_fd=folder)
            return self._made(place, os.lstat(place.name, dir_fd=folder))[1]

    def symlink(self, id: int, body: memoryview) -> bytes:
        name, target = wire.strings(body, 0, 2)
        place = self._place(id, wire.checked_name(name))
        if not target or len(os.fsencode(target)) > wire.MAX_PATH:
            raise wire.error(errno.ENAMETOOLONG if target else errno.ENOENT)
        with self._judged("symlink", place, target):
            folder = self._vacant(place)
            place.share.guard.symlink(place.path, target)
            folder = self._changeable(place, folder)
            self._announce("symlink", place, to=target)
            os.symlink(target, place.name, dir_fd=folder)
            return self._made(place, os.lstat(place.name, dir_fd=folder))[1]

    def link(self, id: int, body: memoryview) -> bytes:
        if (old_id := wire.U64.unpack_from(body)[0]) >= FIRST_ID:
            self._stand_ins.refuse(old_id, "link")
        node = self._tree.node(old_id)
        place = self._place(id, wire.name(body, wire.U64.size))
        if node.share is not place.share:
            raise wire.error(errno.EXDEV)
        if node.kind == stat.S_IFDIR:
            raise wire.error(errno.EPERM)
        with Judged(self._report, place.share, "link", node.path(), place.path):
            old_folder, old_name, old, status = self._tree.locate(node)
            folder = self._vacant(place)
            place.share.guard.link(old, place.path, status)
            if place.share.staged:
                self._taking.name(place.share, old)
                old_folder = self._on_top(place.share, old)
                folder = self._changeable(place, folder)
            self._quota.require(place.share, BLOCK)
            self._undo.before_link(place.share, old, place.path)
            self._report.change(place.share, "link", old, to=place.path)
            os.link(old_name, place.name, src_dir_fd=old_folder, dst_dir_fd=folder, follow_symlinks=False)
            self._tree.outdate(node)
            return self._made(place, os.lstat(place.name, dir_fd=folder))[1]

    def unlink(self, id: int, body: memoryview) -> bytes:
        return self._remove(self._place(id, wire.name(body)), is_folder=False)

    def rmdir(self, id: int, body: memoryview) -> bytes:
        return self._remove(self._place(id, wire.name(body)), is_folder=True)

    def _remove(self, place: _Place, is_folder: bool) -> bytes:
        with self._judged("delete", place):
            folder, status = self._occupied(place)
            self._check_removable(place, folder, status, is_folder)
            place.share.guard.remove(place.path, status)
            if place.share.staged:
                folder, left = self._take_to_remove(place)
                if left is None:
                    self._report.change(place.share, "delete", place.path)
                    return b""
                status = left
            self._before_losing(place, status)
            self._undo.before_remove(place.share, place.path)
            self._report.change(place.share, "delete", place.path)
            (os.rmdir if is_folder else os.unlink)(place.name, dir_fd=folder)
            self._undo.after_vacating(place.share, place.path)
            self._lost(place, status)
        if place.path.endswith(LOCK):
            self._git_notes.removed(place.share, place.path)
        return b""

    def rename(self, id: int, body: memoryview) -> bytes:
        return self._rename(id, wire.U64.unpack_from(body)[0], 0, wire.strings(body, wire.U64.size, 2))

    def rename2(self, id: int, body: memoryview) -> bytes:
        new_id, flags = wire.RENAME2_IN.unpack_from(body)
        return self._rename(id, new_id, flags, wire.strings(body, wire.RENAME2_IN.size, 2))

    def _rename(self, id: int, new_id: int, flags: int, names: list[str]) -> bytes:
        old = self._place(id, wire.checked_name(names[0]))
        if new_id >= FIRST_ID:
            self._stand_ins.refuse(new_id, "create", wire.checked_name(names[1]))
        new = self._place(new_id, wire.checked_name(names[1]))
        if flags & ~wire.RENAME_NOREPLACE or new.path.startswith(old.path + "/"):
            raise wire.error(errno.EINVAL)
        if old.share is not new.share:
            raise wire.error(errno.EXDEV)
        with self._judged("rename", old, new.path):
            folder, status = self._occupied(old)
            new_folder, _ = self._tree.folder(new.parent, new.name)
            if (replaced := existing(new_folder, new.name)) is not None:
                if flags:
                    raise wire.error(errno.EEXIST)
                if inode_of(replaced) == inode_of(status):
                    return b""
                self._check_removable(new, new_folder, replaced, stat.S_ISDIR(status.st_mode))
            old.share.guard.rename(old.path, new.path, status, replaced)
            if old.share.staged:
                self._taking.tree(old.share, old.path)
                folder = self._on_top(old.share, old.path)
                if not os.access(".", os.W_OK, dir_fd=folder):  # The next step cannot always be taken back.
                    raise wire.error(errno.EACCES)
                new_folder, replaced = self._take_to_remove(new)
            if replaced is not None:
                self._before_losing(new, replaced)
            self._undo.before_rename(old.share, old.path, new.path)
            self._report.change(old.share, "rename", old.path, to=new.path)
            if replaced is None:
                _rename_without_replacing(folder, old.name, new_folder, new.name)
            else:
                os.rename(old.name, new.name, src_dir_fd=folder, dst_dir_fd=new_folder)
                self._lost(new, replaced)
            self._undo.after_vacating(old.share, old.path)
            self._tree.move(old.parent, old.name, new.parent, new.name)
            old.share.guard.changed(new.path)
        if old.path.endswith(LOCK):
            self._git_notes.renamed(old.share, old.path)
        return b""

    def _place(self, id: int, name: str) -> _Place:
        parent = self._tree.node(id)
        return _Place(parent, name, parent.share, checked_path(join(parent.path(), name)))

    @contextmanager
    def _judged(self, op: str, place: _Place, to: str | None = None) -> Iterator[None]:
        try:
            with Judged(self._report, place.share, op, place.path, to):
                yield
        except PermissionError:
            self._git_notes.refused(place.share, place.path)
            raise

    def _changeable(self, place: _Place, folder: int) -> int:
        """The folder in which to make a name that was found vacant in ``folder``."""
        if not place.share.staged:
            return folder
        self._taking.name(place.share, place.path)
        return self._on_top(place.share, place.path)

    def _on_top(self, share: Share, path: str) -> int:
        assert share.staged
        return self._tree.borrow(open_folder(share.staged.view.top, path.rpartition("/")[0]))

    def _take_to_remove(self, place: _Place) -> tuple[int, os.stat_result | None]:
        """A staged name's folder, and what is left to remove there. A large file goes without a copy."""
        if (node := place.parent.children.get(place.name)) and node.opened:
            self._handles.hold(node)
        self._taking.name(place.share, place.path, removing=True)
        if (status := status_in(folder := self._on_top(place.share, place.path), place.name)) is None:
            self._tree.detach(place.parent, place.name)
        return folder, status

    def _check_removable(self, place: _Place, folder: int, status: os.stat_result, is_folder: bool) -> None:
        if not (place.share.staged and is_folder and stat.S_ISDIR(status.st_mode)):
            check_removable(folder, place.name, status, is_folder)
        elif any(place.share.staged.view.entries(place.path)):
            raise wire.error(errno.ENOTEMPTY)

    def _vacant(self, place: _Place) -> int:
        folder, _ = self._tree.folder(place.parent, place.name)
        if (status := existing(folder, place.name)) is not None:
            if rule := place.share.guard.hiding(place.path, stat.S_ISDIR(status.st_mode)):
                raise Refusal(rule, HIDDEN)
            raise wire.error(errno.EEXIST)
        return folder

    def _occupied(self, place: _Place) -> tuple[int, os.stat_result]:
        folder, _ = self._tree.folder(place.parent, place.name)
        if (status := existing(folder, place.name)) is None:
            raise wire.error(errno.ENOENT)
        return folder, status

    def _announce(self, op: str, place: _Place, **fields: str) -> None:
        self._quota.require(place.share, BLOCK)
        self._undo.before_change(place.share, place.path)
        self._report.change(place.share, op, place.path, **fields)

    def _made(self, place: _Place, status: os.stat_result) -> tuple[Node, bytes]:
        self._quota.add(place.share, BLOCK)
        place.share.guard.changed(place.path)
        place.parent.cached = False  # Linux drops its attributes by itself.
        self._tree.detach(place.parent, place.name)
        node = self._tree.found(place.parent, place.name, status)
        return node, self._reading.entry(node, status)

    def _before_losing(self, place: _Place, status: os.stat_result) -> None:
        self._quota.used()  # What scratch space held at first must be counted before any of it goes.
        if (node := place.parent.children.get(place.name)) and node.opened:
            self._handles.hold(node)
        if self._handles.is_writable(inode_of(status)):
            # Undo needs a copy: the file itself can still be written to.
            self._undo.before_change(place.share, place.path)

    def _lost(self, place: _Place, status: os.stat_result) -> None:
        self._quota.add(place.share, -BLOCK)
        self._tree.detach(place.parent, place.name)
        self._contents.deleted(place.share, status)
