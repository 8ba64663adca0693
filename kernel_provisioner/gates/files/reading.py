"""The requests that change nothing: names, attributes and contents."""

import errno
import mmap
import os
import re
import stat
import time

from ...storage.quota import BLOCK, Quota
from ...system.symlinks import join
from . import wire
from .guards.base import HIDDEN, Refusal
from .handles import Handles
from .report import Report
from .tracked.stand_ins import StandIns
from .tree import Node, Tree, inode_of, status_in
from .watch import SECONDS, Watch

# Only the guest changes scratch space, and its kernel sees each change go by.
_SCRATCH_SECONDS = 3600


def _is_short_alias(folder: int, name: str) -> bool:
    """Whether ``name`` is found but not listed, as GIT~1 stands for .git on a Windows drive."""
    if not re.search("~[0-9]", name) or len(name) > len("12345678.123"):
        return False
    fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
    try:
        return name not in os.listdir(fd)
    finally:
        os.close(fd)


def existing(folder: int, name: str) -> os.stat_result | None:
    """The status of a name that the guest gave, if it exists."""
    status = status_in(folder, name)
    if status is not None and "~" in name and _is_short_alias(folder, name):
        raise wire.error(errno.EACCES)
    return status


def _merged(node: Node, status: os.stat_result) -> os.stat_result:
    assert node.share.staged
    return node.share.staged.view.merged(node.path(), status) if node.kind == stat.S_IFDIR else status


class Reading:
    def __init__(
        self, tree: Tree, handles: Handles, quota: Quota, report: Report, watch: Watch, stand_ins: StandIns
    ) -> None:
        self._stand_ins = stand_ins
        self._tree = tree
        self._handles = handles
        self._pins = handles.pins
        self._quota = quota
        self._report = report
        self._watch = watch
        self._buffer = memoryview(mmap.mmap(-1, wire.MAX_DATA, mmap.MAP_PRIVATE))

    def entry(self, node: Node, status: os.stat_result) -> bytes:
        return self._entry(node, status)[0]

    def _entry(self, node: Node, status: os.stat_result) -> tuple[bytes, float]:
        """The reply, and for how many seconds it lets the name be cached."""
        seconds = self._seconds(node, status)
        name_seconds: float
        if node.share.is_private:
            name_seconds = seconds
        elif node.kind == stat.S_IFDIR:
            name_seconds = SECONDS if node.parent is None or self._watch.promise(node.parent) else 0
        else:
            name_seconds = self._watch.promise_name() if seconds and self._pins.may_cache_names() else 0
        if node.share.staged:
            status = _merged(node, status)
        return wire.entry(node.id, name_seconds, seconds) + self._tree.attributes(status), name_seconds

    def attributes(self, node: Node, status: os.stat_result) -> bytes:
        if node.share.staged:
            status = _merged(node, status)
        return wire.ATTR_OUT.pack(self._seconds(node, status)) + self._tree.attributes(status)

    def is_alone(self, node: Node, status: os.stat_result) -> bool:
        """Each name of a file is a node of its own, and a change through one does not pass the others."""
        named = status.st_nlink == 1 and node.parent is not None
        return named and node.opened == self._handles.count(node.inode)

    def _seconds(self, node: Node, status: os.stat_result) -> int:
        """For how long the guest's kernel may trust ``status``, which it is about to be given."""
        node.told_size = status.st_size
        node.told_at = node.told_until = time.monotonic()
        is_folder = node.kind == stat.S_IFDIR
        if not is_folder and not self.is_alone(node, status):
            return 0
        if not node.share.is_private and not self._watch.promise(node if is_folder else node.parent):
            return 0
        node.cached = True
        node.told_until += SECONDS
        return _SCRATCH_SECONDS if node.share.is_private else SECONDS

    def status(self, node: Node) -> os.stat_result:
        node.share.guard.seen(node.inode)
        was_named = node.parent is not None
        try:
            return self._tree.confirm(node)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        if was_named and node.parent is None:  # The watch can no longer find this node by its name.
            self._watch.outdate_names()
        return os.fstat(pin.fd if (pin := self._pins.get(node)) else self._handles.held(node))

    def lookup(self, id: int, body: memoryview) -> bytes:
        name = wire.name(body)
        if id == wire.ROOT:
            if (root := self._tree.roots.get(name)) is None:
                raise wire.error(errno.ENOENT)
            return self.entry(root, self.status(root))
        parent = self._tree.node(id)
        folder, above = self._tree.folder(parent, name)
        self._watch.add(parent, folder)
        path, rule = join(above, name), None
        if (status := existing(folder, name)) is not None:
            rule = parent.share.guard.hiding(path, stat.S_ISDIR(status.st_mode))
            if rule is None:
                if parent.share.is_private or stat.S_ISDIR(status.st_mode):
                    return self.entry(self._tree.found(parent, name, status), status)
                parent.share.guard.seen(inode_of(status))
                return self._pinned_entry(parent, folder, name, path)
        self._tree.detach(parent, name)
        if stand_in := self._stand_ins.lookup(parent.share, path, rule):
            return stand_in
        if rule:
            self._report.refused(parent.share, "lookup", path, Refusal(rule, HIDDEN))
        raise wire.error(errno.ENOENT)

    def _pinned_entry(self, parent: Node, folder: int, name: str, path: str) -> bytes:
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            status = os.fstat(fd)
            if stat.S_ISDIR(status.st_mode):  # It was a file a moment ago, and was judged as one.
                raise wire.error(errno.ESTALE)
            node = self._tree.found(parent, name, status)
            reply, name_seconds = self._entry(node, status)
        except BaseException:
            os.close(fd)
            raise
        self._pins.add(node, fd, path, name_seconds > 0)
        return reply

    def getattr(self, id: int, body: memoryview) -> bytes:
        if id == wire.ROOT:
            root = wire.ATTR.pack(id, *[0] * 8, stat.S_IFDIR | 0o555, 2, *self._tree.owner, 0, BLOCK)
            return wire.ATTR_OUT.pack(0) + root
        node = self._tree.node(id)
        return self.attributes(node, self.status(node))

    def readlink(self, id: int, body: memoryview) -> bytes:
        node = self._tree.node(id)
        self._report.read_link(node.share, node.last_path())
        if pin := self._pins.get(node):  # gVisor reads a link through a descriptor.
            return os.fsencode(os.readlink("", dir_fd=pin.fd))
        folder, name, _, _ = self._tree.locate(node)
        return os.fsencode(os.readlink(name, dir_fd=folder))

    def access(self, id: int, body: memoryview) -> bytes:
        (mask,) = wire.U32.unpack_from(body)
        if id == wire.ROOT and not mask & os.W_OK:
            return b""
        node = self._tree.node(id)
        if pin := self._pins.current(node):
            path, status = pin.path, os.fstat(pin.fd)
            is_allowed = os.access(f"/proc/self/fd/{pin.fd}", mask & 7)  # This leads no further than ``fd``.
        else:
            folder, name, path, status = self._tree.locate(node)
            is_allowed = os.access(name, mask & 7, dir_fd=folder, follow_symlinks=False)
        if not is_allowed:
            raise wire.error(errno.EACCES)
        if mask & os.W_OK:
            try:
                node.share.guard.alter(path, status)
            except Refusal:
                raise wire.error(errno.EACCES) from None
        return b""

    def read(self, id: int, body: memoryview) -> memoryview:
        handle, offset, size = wire.IO_IN.unpack_from(body)
        if size > wire.MAX_DATA or offset > wire.MAX_OFFSET:
            raise wire.error(errno.EINVAL)
        fd = self._handles.fd(self._handles.get(handle))
        return self._buffer[: os.preadv(fd, [self._buffer[:size]], offset)]

    def statfs(self, id: int, body: memoryview) -> bytes:
        if id == wire.ROOT:
            return wire.STATFS_OUT.pack(0, 0, 0, 0, 0, BLOCK, wire.MAX_NAME, BLOCK)
        share = self._tree.node(id).share
        fd = share.staged.view.top if share.staged else share.fd
        total, free = self._quota.blocks(os.statvfs(fd), share.area != "mount" or share.is_project)
        return wire.STATFS_OUT.pack(total, free, free, total, free, BLOCK, wire.MAX_NAME, BLOCK)
