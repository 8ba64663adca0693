"""The requests that open and close a file, or change its contents or attributes."""

import errno
import os
import stat
import time

from ...storage.quota import Quota
from . import wire
from .appends import Appends, Piece, append, fills_a_gap, is_first_piece
from .beneath import find_name, open_at
from .guards.base import Refusal
from .handles import Handle, Handles
from .reading import Reading
from .report import Report
from .staged.taking import Taking
from .tree import Inode, Node, Share, Tree, inode_of
from .undo_hooks import UndoHooks

SET_ID = stat.S_ISUID | stat.S_ISGID
# Seconds without a change, after which the guest may keep a file's pages from one open to the next. Writes
# through a memory mapping leave the file's times alone until Linux has saved the page, about 35 s later.
SETTLED = 60


class Judged:
    """Holds a share's turn around one change, and turns a Refusal into a record, a note and EACCES."""

    __slots__ = ("_op", "_path", "_report", "_share", "_to", "_turn")

    def __init__(self, report: Report, share: Share, op: str, path: str, to: str | None = None) -> None:
        self._report, self._share, self._op, self._path, self._to = report, share, op, path, to
        self._turn = share.guard.turn()

    def __enter__(self) -> None:
        self._turn.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._turn.__exit__(None, None, None)
        if isinstance(error, Refusal):
            self._report.refused(self._share, self._op, self._path, error, self._to)
            raise wire.error(errno.EACCES)


def checked_mode(mode: int, kind: int) -> int:
    """The permission bits of ``mode``. On a folder, setgid only passes the group on."""
    if mode & (stat.S_ISUID if kind == stat.S_IFDIR else SET_ID):
        raise Refusal("setuid", "cannot be given a setuid or setgid bit")
    return stat.S_IMODE(mode)


def _time(valid: int, given: int, now: int, seconds: int, nanoseconds: int, current: int) -> int:
    if valid & now:
        return time.time_ns()
    return seconds * 1_000_000_000 + nanoseconds if valid & given else current


class Contents:
    def __init__(
        self,
        tree: Tree,
        handles: Handles,
        quota: Quota,
        report: Report,
        undo: UndoHooks,
        reading: Reading,
        appends: Appends,
        taking: Taking,
    ) -> None:
        self.may_write_directly = False
        self._tree = tree
        self._handles = handles
        self._quota = quota
        self._report = report
        self._undo = undo
        self._reading = reading
        self._appends = appends
        self._taking = taking
        self._deleted: dict[Inode, int] = {}  # What each deleted file that is still open will give back.
        self._found: dict[Inode, str] = {}  # Where open files that left their nodes were last seen.

    def open(self, id: int, body: memoryview) -> bytes:
        (flags,) = wire.OPEN_IN.unpack_from(body)
        node, access = self._tree.node(id), flags & os.O_ACCMODE
        if node.opened and node.parent is not None and not self._handles.pins.current(node):
            self._tree.confirm(node)  # Else a name that the host has just reused would open the old file.
        if access == os.O_ACCMODE:
            raise wire.error(errno.EINVAL)
        self._handles.make_room()
        if access == os.O_RDONLY and not flags & os.O_TRUNC:
            return self.opened(node, self._open_to_read(node), access)
        with self._judged(node, "write"):
            path, status = self._whereabouts(node)
            if path is not None:
                node.share.guard.alter(path, status)
                self._take(node, path, os.W_OK)
            elif pin := self._handles.pins.current(node):
                node.share.guard.read(pin.path, node.inode)
            fd = self._handles.open(node, access or os.O_RDWR)
            try:
                if path is not None:
                    node.share.guard.opened(path, fd)
                if flags & os.O_TRUNC:
                    self._resize(node, fd, 0)
            except BaseException:
                os.close(fd)
                if not self._handles.is_writable(node.inode):
                    node.share.guard.closed(node.inode)
                raise
        return self.opened(node, fd, access)

    def _open_to_read(self, node: Node) -> int:
        pin = self._handles.pins.current(node)
        if node.parent is not None or pin:
            path = pin.path if pin and node.parent is None else node.path()
            try:
                node.share.guard.read(path, node.inode)
            except Refusal as refusal:
                self._report.refused(node.share, "lookup", path, refusal)
                raise wire.error(errno.ENOENT) from None
        return self._handles.open(node, os.O_RDONLY)

    def opened(self, node: Node, fd: int, access: int) -> bytes:
        status = os.fstat(fd)
        if status.st_size != node.told_size:  # Linux would stop reading at the size that it has cached.
            self._tree.outdate(node)
        if node.share.is_private:
            is_cached = self._reading.is_alone(node, status)
        else:
            is_cached = node.read_version == status.st_ctime_ns
            node.read_version = status.st_ctime_ns if time.time() - status.st_ctime > SETTLED else None
        flags = wire.KEEP_CACHE if is_cached else 0
        if self._is_direct(access):
            flags |= wire.DIRECT_IO
        return wire.OPEN_OUT.pack(self._handles.add(node, fd, access).id, flags)

    def _is_direct(self, access: int) -> bool:
        """Whether writes bypass the guest's page cache, which spares a copy. Such a file cannot be mapped."""
        return access == os.O_WRONLY and self.may_write_directly

    def release(self, id: int, body: memoryview) -> bytes:
        self._close(self._handles.get(wire.U64.unpack_from(body)[0]))
        return b""

    def close_all(self) -> None:
        self.write_held()
        for handle in self._handles.all():
            self._close(handle)

    def _close(self, handle: Handle) -> None:
        if self._appends.held and self._appends.held.handle is handle:
            self.write_held()
        self._handles.remove(handle)
        if not self._handles.is_open(handle.inode):
            self._quota.add(handle.node.share, -self._deleted.pop(handle.inode, 0))
            self._found.pop(handle.inode, None)
            if handle.node.share.staged:
                handle.node.share.staged.view.dropped.discard(handle.inode)
        if handle.access != os.O_RDONLY and not self._handles.is_writable(handle.inode):
            handle.node.share.guard.closed(handle.inode)

    def deleted(self, share: Share, status: os.stat_result) -> None:
        """Give back the space of a file that lost a name, once nothing holds it."""
        self._handles.pins.deleted(inode_of(status))
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            size = status.st_size - self._quota.holes(share, status)
            if self._handles.is_open(inode_of(status)):
                self._deleted[inode_of(status)] = size
            else:
                self._quota.add(share, -size)

    def write(self, id: int, body: memoryview) -> bytes:
        handle_id, offset, size, how, flags = wire.WRITE_IN.unpack_from(body)
        data = body[wire.WRITE_IN.size :]
        if size != len(data) or offset + size > wire.MAX_OFFSET:
            raise wire.error(errno.EINVAL)
        (node, fd), handle = self._writable(handle_id), self._handles.get(handle_id)
        held = self._appends.held
        if how & wire.FROM_CACHE and not node.share.is_private:  # Linux keeps the size after such a write.
            self._tree.outdate(node)
        is_append = not how & wire.FROM_CACHE and self._appends.is_append(handle, fd, offset, size, flags)
        if is_append and held and held.handle is handle:
            return wire.WRITE_OUT.pack(self._append_rest(held, fd, data))
        may_hold = is_append and not node.share.is_private and is_first_piece(offset, size)
        may_hold &= not self._is_direct(handle.access)
        if held and (may_hold or held.handle.inode == handle.inode):
            self.write_held()
        if may_hold and os.fstat(fd).st_nlink == 1:  # A read through another name would miss the piece.
            with self._judged(node, "write"):
                self._admit(node, fd, None, data, announce=False)
            self._appends.hold(handle, data)
            return wire.WRITE_OUT.pack(size)
        aim = offset if is_append and not flags & os.O_APPEND else None
        return wire.WRITE_OUT.pack(self._write(node, fd, None if is_append else offset, data, aim))

    def _append_rest(self, held: Piece, fd: int, data: memoryview) -> int:
        # If this fails, the first piece stays held: the guest has been told that it was written.
        written = self._write(held.handle.node, fd, None, memoryview(held.data + data)) - len(held.data)
        self._appends.held = held._replace(data=held.data[written:]) if written < 0 else None
        return max(0, written)

    def write_held(self) -> None:
        """Append the piece that was held back, if there is one, without waiting for the rest."""
        if held := self._appends.held:
            self._appends.held, node = None, held.handle.node
            try:
                if self._write(node, self._handles.fd(held.handle), None, memoryview(held.data)) < len(
                    held.data
                ):
                    raise wire.error(errno.ENOSPC)
            except OSError as error:
                reason = self._report.take_reason() or error.errno or errno.EIO
                self._report.lost(
                    node.share, node.last_path(), "write", "An append to {} was not saved", reason
                )

    def _write(
        self, node: Node, fd: int, offset: int | None, data: memoryview, aim: int | None = None
    ) -> int:
        """With no ``offset``, append. ``aim`` is the offset of a write that only looks like an append."""
        with self._judged(node, "write"):
            path, status, start, holes, filled = self._admit(node, fd, offset, data, announce=True)
            if aim is not None and fills_a_gap(fd, aim, len(data)):  # The gap opened during the checks.
                offset = aim
                path, status, start, holes, filled = self._admit(node, fd, offset, data, announce=False)
            written = append(fd, data) if offset is None else os.pwrite(fd, data, offset)
            node.cached &= node.share.is_private  # Linux drops the size and times by itself.
            length = max(status.st_size, written and start + written)
            self._quota.resized(node.share, node.inode, length, holes - filled)
            self._finish(node, fd, path, filled + length - status.st_size)
        return written

    def _admit(
        self, node: Node, fd: int, offset: int | None, data: memoryview, announce: bool
    ) -> tuple[str | None, os.stat_result, int, int, int]:
        """Raise unless a write may be made. Returns path, status, offset, holes, and holes that it fills."""
        (path, status), size = self._whereabouts(node), len(data)
        start = status.st_size if offset is None else offset
        if path is not None:
            node.share.guard.write(path, status, start, data)
        holes = self._quota.holes(node.share, status)
        filled = min(holes, max(0, min(size, status.st_size - start)))
        growth = filled + max(0, start + size - status.st_size)
        self._prepare(node, fd, path, status, growth, start, start + size)
        if path is not None and announce:
            self._report.write(node.share, path, size)
        return path, status, start, holes, filled

    def fallocate(self, id: int, body: memoryview) -> bytes:
        handle, offset, length, mode = wire.FALLOCATE_IN.unpack_from(body)
        if mode:  # The other modes take space that a file's length does not show, or move its data.
            raise wire.error(errno.EOPNOTSUPP)
        node, fd = self._writable(handle)
        with self._judged(node, "truncate"):
            if offset + length > os.fstat(fd).st_size:
                self._resize(node, fd, offset + length)
        return b""

    def fsync(self, id: int, body: memoryview) -> bytes:
        handle, data_only = wire.FSYNC_IN.unpack_from(body)
        found = self._handles.get(handle)
        if not found.node.share.is_private:  # Scratch space does not outlive the machine.
            (os.fdatasync if data_only & 1 else os.fsync)(self._handles.fd(found))
        return b""

    def fsyncdir(self, id: int, body: memoryview) -> bytes:
        if id != wire.ROOT and not (node := self._tree.node(id)).share.is_private:
            folder, _ = self._tree.folder(node)
            os.fsync(self._tree.borrow(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)))
        return b""

    def setattr(self, id: int, body: memoryview) -> bytes:
        fields = wire.SETATTR_IN.unpack_from(body)
        valid, handle, size, accessed, modified, accessed_ns, modified_ns, mode, uid, gid = fields
        node, (owner, group) = self._tree.node(id), self._tree.owner
        if (valid & wire.SET_UID and uid != owner) or (valid & wire.SET_GID and gid != group):
            raise wire.error(errno.EPERM)
        if valid & wire.SET_SIZE:
            with self._judged(node, "truncate"):
                self._resize(node, self._to_resize(node, handle if valid & wire.SET_HANDLE else None), size)
        if valid & wire.SET_MODE:
            with self._judged(node, "chmod"):
                self._chmod(node, checked_mode(mode, node.kind))
        if valid & (wire.SET_ATIME | wire.SET_MTIME):
            with self._judged(node, "write"):
                now = self._reading.status(node)
                accessed = _time(
                    valid, wire.SET_ATIME, wire.ATIME_NOW, accessed, accessed_ns, now.st_atime_ns
                )
                modified = _time(
                    valid, wire.SET_MTIME, wire.MTIME_NOW, modified, modified_ns, now.st_mtime_ns
                )
                self._set_times(node, accessed, modified)
        status = self._reading.status(node)
        if node.kind != stat.S_IFREG or node.share.is_private:
            return self._reading.attributes(node, status)
        # Linux takes the time in this reply without dropping its cached pages, and would so miss a write
        # that the host made just before. No caller sees this reply, so it has a wrong time that expires at
        # once. Linux then asks again, finds another time, and drops the pages.
        return wire.ATTR_OUT.pack(0) + wire.with_another_time(self._tree.attributes(status))

    def _to_resize(self, node: Node, handle: int | None) -> int:
        if handle is not None and self._handles.get(handle).access != os.O_RDONLY:
            opened, fd = self._writable(handle)
            if opened is not node:
                raise wire.error(errno.EBADF)
            return fd
        path, status = self._whereabouts(node)
        if path is not None:
            node.share.guard.alter(path, status)
            self._take(node, path, os.W_OK)
        return self._tree.borrow(self._handles.open(node, os.O_WRONLY))

    def _resize(self, node: Node, fd: int, size: int) -> None:
        if size > wire.MAX_OFFSET:
            raise wire.error(errno.EFBIG)
        path, status = self._whereabouts(node)
        if path is not None:
            node.share.guard.write(path, status, size, None)
        holes = self._quota.holes(node.share, status)
        left = max(0, holes - max(0, status.st_size - size))  # Assume that the holes are what is cut.
        growth = (size - left) - (status.st_size - holes)
        self._prepare(node, fd, path, status, growth, size, None)
        if path is not None and size != status.st_size:
            self._report.truncate(node.share, path, size)
        os.ftruncate(fd, size)
        for each in {node, *self._handles.nodes(node.inode)}:
            each.told_size = None  # A write at the old end is no append, through any of the file's names.
        self._quota.resized(node.share, node.inode, size, left)
        self._finish(node, fd, path, growth)

    def _chmod(self, node: Node, mode: int) -> None:
        if node.kind == stat.S_IFLNK:
            raise wire.error(errno.EOPNOTSUPP)
        node.share.guard.set_mode(node.kind, mode)
        path, status, fd = self._to_alter(node)
        if path is not None and mode != stat.S_IMODE(status.st_mode):
            self._report.change(node.share, "chmod", path, mode=f"{mode:04o}")
        os.chmod(f"/proc/self/fd/{fd}", mode)
        self._finish(node, fd, path, 0)

    def _set_times(self, node: Node, accessed: int, modified: int) -> None:
        if node.share.staged and self._taking.is_only_freshened(node.share, node.last_path()):
            return
        path, _, fd = self._to_alter(node)
        # This name leads to the very inode that ``fd`` holds, a link included, and no further.
        os.utime(f"/proc/self/fd/{fd}", ns=(accessed, modified))
        self._finish(node, fd, path, 0)

    def _to_alter(self, node: Node) -> tuple[str | None, os.stat_result, int]:
        path, status = self._whereabouts(node)
        if path is None:
            fd = self._handles.held(node)
        else:
            node.share.guard.alter(path, status)
            self._take(node, path, os.F_OK)
            fd = self._tree.borrow(open_at(node.share.root, path or node.share.leaf, os.O_PATH))
            if not node.is_same(os.fstat(fd)):
                raise wire.error(errno.ESTALE)
        if node.share.staged:
            node.share.staged.view.admit(fd, changing=True)
        if path is not None:
            self._undo.before_change(node.share, path, contents=False)
        return path, status, fd

    def _take(self, node: Node, path: str, access: int) -> None:
        if node.share.staged:
            self._taking.name(node.share, path, access=access)

    def _writable(self, id: int) -> tuple[Node, int]:
        handle = self._handles.get(id)
        if handle.access == os.O_RDONLY:
            raise wire.error(errno.EBADF)
        return handle.node, self._handles.fd(handle)

    def _judged(self, node: Node, op: str) -> Judged:
        return Judged(self._report, node.share, op, node.last_path())

    def _whereabouts(self, node: Node) -> tuple[str | None, os.stat_result]:
        """The path and status of a node that is about to change. A deleted file has no path."""
        try:
            return self._tree.locate(node)[2:]
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        if node.share.staged and node.inode in node.share.staged.view.dropped:
            raise wire.error(errno.ESTALE)
        status = os.fstat(fd := self._handles.held(node))
        if node.share.area == "scratch" or (status.st_nlink == 0 and node.share.is_project):
            return None, status
        # The host has moved it, or it lives on under another name. That name is the one to judge.
        path = find_name(node.share, fd, self._found.get(node.inode))
        if path is None:
            raise wire.error(errno.ESTALE)
        self._found[node.inode] = path
        return path, status

    def _prepare(
        self,
        node: Node,
        fd: int,
        path: str | None,
        status: os.stat_result,
        growth: int,
        start: int,
        end: int | None,
    ) -> None:
        self._quota.require(node.share, growth)
        if path is not None:
            self._undo.before_write(node.share, path, status, start, end)
        if status.st_mode & SET_ID:  # Linux leaves these bits on when it is root that writes.
            os.fchmod(fd, stat.S_IMODE(status.st_mode) & ~SET_ID)

    def _finish(self, node: Node, fd: int, path: str | None, growth: int) -> None:
        self._quota.add(node.share, growth)
        if node.inode in self._deleted:
            self._deleted[node.inode] += growth
        if path is not None:
            self._undo.after_change(node.share, path, fd)
            node.share.guard.changed(path, fd)
