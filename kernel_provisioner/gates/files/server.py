"""Takes one FUSE request at a time to its handler, and sends the reply."""

import errno
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...errors import GuestFault
from ...protocol.gates import OpenFiles
from ...storage.quota import Quota
from . import wire
from .appends import Appends
from .contents import Contents
from .handles import Handles
from .listings import Listings
from .names import Names
from .reading import Reading
from .report import Report
from .staged.following import Following
from .staged.taking import Taking
from .tables import Tables
from .tracked.notes import GitNotes
from .tracked.repositories import Repositories
from .tracked.stand_ins import FIRST_ID, StandIns
from .tree import Node, Share, Tree
from .undo_hooks import UndoHooks
from .unseen import UnseenErrors
from .watch import Watch
from .wire import Op

_Handler = Callable[[int, memoryview], wire.Body | None]  # None: this request has no reply.

_UNSTAGED = {Op.INIT, Op.DESTROY, Op.INTERRUPT, Op.FORGET, Op.BATCH_FORGET, Op.RELEASE, Op.RELEASEDIR}
# If a fork's base grows during one of these, it may have seen the parent's change, and is answered anew.
_REPEATABLE = {Op.LOOKUP, Op.GETATTR, Op.READLINK, Op.ACCESS, Op.READ, Op.READDIR, Op.READDIRPLUS}
_MAX_REPEATS = 4  # One is enough for a single name, which is frozen only once.


def _could_see(node: Node, opcode: int, id: int, body: memoryview) -> bool:
    """Whether a request could show that a piece of an append to ``node`` is still held back."""
    if opcode == Op.LOOKUP:
        return body[:-1] == os.fsencode(node.name)
    if opcode in (Op.GETATTR, Op.OPEN, Op.READ):
        return id == node.id
    return opcode not in (
        Op.WRITE,
        Op.RELEASE,
        Op.FORGET,
        Op.BATCH_FORGET,
    )  # The first two check for themselves.


class Server:
    def __init__(
        self,
        tree: Tree,
        quota: Quota,
        report: Report,
        undo: UndoHooks,
        send: Callable[[bytes, wire.Body], None],
        gvisor: bool,
    ) -> None:
        self._tree = tree
        self._send = send
        self._gvisor = gvisor
        self._has_connected = False
        self._unseen = UnseenErrors(tree, report, gvisor)
        self.watch = Watch(tree)
        self.handles = handles = Handles(tree)
        git_notes = GitNotes(report, repositories := Repositories())
        stand_ins = StandIns(tree, report, repositories, git_notes)
        reading = Reading(tree, handles, quota, report, self.watch, stand_ins)
        listings = Listings(tree, reading, self.watch, stand_ins)
        self._appends = Appends(gvisor)
        self._following = Following(tree, handles, quota, undo, self.watch)
        self._taking = taking = Taking(self._following, quota, undo)
        self.contents = contents = Contents(
            tree, handles, quota, report, undo, reading, self._appends, taking
        )
        names = Names(tree, handles, quota, report, undo, reading, contents, stand_ins, git_notes, taking)
        self.tables = Tables(tree, handles, reading, contents, report)
        # Any other request gets ENOSYS, after which Linux does without it: extended attributes are
        # unsupported, locks stay within the guest, and copy_file_range falls back to reads and writes.
        self._handlers: dict[int, _Handler] = {
            Op.INIT: self._init,
            Op.DESTROY: lambda id, body: b"",
            Op.INTERRUPT: lambda id, body: None,  # Its request has been answered already.
            Op.FORGET: self._forget,
            Op.BATCH_FORGET: self._batch_forget,
            Op.LOOKUP: reading.lookup,
            Op.GETATTR: reading.getattr,
            Op.READLINK: reading.readlink,
            Op.ACCESS: reading.access,
            Op.READ: reading.read,
            Op.OPENDIR: listings.opendir,
            Op.READDIR: listings.readdir,
            Op.READDIRPLUS: listings.readdirplus,
            Op.RELEASEDIR: lambda id, body: b"",
            Op.STATFS: reading.statfs,
            Op.OPEN: contents.open,
            Op.RELEASE: contents.release,
            Op.WRITE: contents.write,
            Op.FALLOCATE: contents.fallocate,
            Op.FSYNC: contents.fsync,
            Op.FSYNCDIR: contents.fsyncdir,
            Op.SETATTR: contents.setattr,
            Op.CREATE: names.create,
            Op.MKNOD: names.mknod,
            Op.MKDIR: names.mkdir,
            Op.SYMLINK: names.symlink,
            Op.LINK: names.link,
            Op.UNLINK: names.unlink,
            Op.RMDIR: names.rmdir,
            Op.RENAME: names.rename,
            Op.RENAME2: names.rename2,
        }
        self._stand_in_handlers = self._handlers | stand_ins.handlers

    def stage(self, shares: list[Share], most_kept: int | None) -> None:
        """Have each request follow the layer first. A gate with no staged share is spared that."""
        self._following.begin(shares, most_kept)
        for opcode in self._handlers.keys() - _UNSTAGED:
            self._handlers[opcode] = partial(self._staged, self._handlers[opcode], opcode in _REPEATABLE)

    def _staged(self, handler: _Handler, is_repeatable: bool, id: int, body: memoryview) -> wire.Body | None:
        self._following.catch_up()
        for _ in range(_MAX_REPEATS if is_repeatable else 0):
            try:
                reply = handler(id, body)
            except OSError:
                if not self._following.catch_up():
                    raise
            else:
                if not self._following.catch_up():
                    return reply
        return handler(id, body)

    def answer(self, request: memoryview) -> None:
        _, opcode, unique, id = wire.HEADER_IN.unpack_from(request)
        code, body = 0, request[wire.HEADER_IN.size :]
        if (held := self._appends.held) and _could_see(held.handle.node, opcode, id, body):
            self.contents.write_held()
        try:
            handlers = self._handlers if id < FIRST_ID else self._stand_in_handlers
            if (handler := handlers.get(opcode)) is None:
                raise wire.error(errno.ENOSYS)
            reply = handler(id, body)
        except OSError as error:
            # Linux would take the host's ENOSYS to mean that we never serve this request.
            unserved = handler is not None and error.errno == errno.ENOSYS
            code, reply = errno.EOPNOTSUPP if unserved else error.errno or errno.EIO, b""
        except OverflowError:
            code, reply = errno.EINVAL, b""
        except struct.error:
            raise GuestFault(f"a file request ({Op(opcode).name}) is cut short") from None
        if code == errno.ESTALE:
            self.handles.pins.went_stale()
        if code:
            self._unseen.failed(opcode, id, body, code)
        if self._tree.outdated or self.watch.names_outdated:
            self._notify()
        if reply is not None:
            self._send(wire.HEADER_OUT.pack(wire.HEADER_OUT.size + len(reply), -code, unique), reply)
        self._tree.end_request()

    def write_held(self, only_if_due: bool = False) -> None:
        if (held := self._appends.held) and not (only_if_due and time.monotonic() < held.due):
            self.contents.write_held()
            self._tree.end_request()

    def cell_boundary(self) -> None:
        self.write_held()
        self._appends.cell_boundary()
        self._taking.end_cell()
        self.catch_up()

    def open_files(self) -> OpenFiles:
        doubted = False
        for root in self._tree.roots.values() if self._gvisor else ():
            for inode in root.share.guard.doubt_open_files():
                doubted = True
                for node in self.handles.nodes(inode):
                    self._tree.outdate(node)
        self._notify()
        return OpenFiles(self.handles.may_be_mapped(), doubted)

    def catch_up(self) -> None:
        """Pass on the changes that the host has made."""
        with suppress(OSError):  # The guest's next request fails with the same error.
            self._following.catch_up()
        self.watch.catch_up()
        self._notify()

    def outdate_all(self) -> None:
        """Have a guest that has connected again drop its attributes, and after a restore its pages too."""
        is_new, self._has_connected = not (self._has_connected or self.tables.are_restored), True
        if is_new:
            return
        notice = wire.HEADER_OUT.pack(
            wire.HEADER_OUT.size + wire.INVAL_INODE.size, wire.NOTIFY_INVAL_INODE, 0
        )
        offset, self.tables.are_restored = 0 if self.tables.are_restored else -1, False
        for id in self._tree.ids():
            self._send(notice, wire.INVAL_INODE.pack(id, offset, 0))

    def _notify(self) -> None:
        names_outdated, self.watch.names_outdated = self.watch.names_outdated, False
        notices = [(wire.NOTIFY_INC_EPOCH, b"")] if names_outdated and self.watch.can_drop_names else []
        notices += [(wire.NOTIFY_INVAL_INODE, wire.INVAL_INODE.pack(id, -1, 0)) for id in self._tree.outdated]
        self._tree.outdated.clear()
        for code, body in notices:
            self._send(wire.HEADER_OUT.pack(wire.HEADER_OUT.size + len(body), code, 0), body)
        if names_outdated and self.watch.outwait_names():
            self.handles.pins.went_stale()  # Or a host that keeps replacing files would keep it waiting.

    def _init(self, id: int, body: memoryview) -> bytes:
        major, minor, readahead, features = wire.INIT_IN.unpack_from(body)
        if major != wire.MAJOR or minor < wire.OLDEST_MINOR:
            raise wire.error(errno.EPROTO)
        # Dropping all names would also detach what a microVM or a container has mounted on them.
        self.watch.can_drop_names = self._gvisor and minor >= wire.EPOCH_MINOR
        self.contents.may_write_directly = minor >= wire.DIRECT_MINOR
        # gVisor asks for the attributes of all that it lists. Other guests are left to judge for themselves.
        features &= wire.FEATURES | (0 if self._gvisor else wire.LIST_PLUS_IF_USEFUL)
        background, congested, grain, pages = 64, 48, 1, wire.MAX_DATA // 4096
        return wire.INIT_OUT.pack(
            *(major, min(minor, wire.MINOR), readahead, features),
            *(background, congested, wire.MAX_DATA, grain, pages),
        )

    def _forget(self, id: int, body: memoryview) -> None:
        self._tree.forget(id, wire.U64.unpack_from(body)[0])

    def _batch_forget(self, id: int, body: memoryview) -> None:
        for index in range(wire.U32.unpack_from(body)[0]):
            self._tree.forget(
                *wire.FORGET_ONE.unpack_from(body, wire.U32.size + index * wire.FORGET_ONE.size)
            )
