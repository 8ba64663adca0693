"""The files that the guest has open. A handle's descriptor may be closed, and opened again when needed."""

import errno
import os
import resource
import stat
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from . import wire
from .pins import MAX_PINS, Pins
from .tree import Inode, Node, Tree, inode_of

MAX_HANDLES = 65_536  # gVisor keeps a few thousand open for its cache of names.
_MAX_DESCRIPTORS = 8192
_OTHER_DESCRIPTORS = 144 + MAX_PINS  # Left for shares, walks, undo, scratch space and pins.

# O_NONBLOCK: if the host has put a FIFO in the file's place, opening it must not stall the gate.
OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


@dataclass(eq=False, slots=True)
class Handle:
    id: int
    node: Node
    inode: Inode
    access: int  # O_RDONLY, O_WRONLY or O_RDWR
    appends: int = 0  # How many of its latest writes in a row were appends.
    write_end: int = 0  # Where the guest believes that its latest write ended.
    continues_until: float = 0  # Until when a write at that place is the rest of the same append.


def descriptor_budget() -> int:
    """How many descriptors the handles may hold. The locks on databases may hold as many again."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return max(16, min(_MAX_DESCRIPTORS, (hard - _OTHER_DESCRIPTORS) // 2))


class Handles:
    def __init__(self, tree: Tree) -> None:
        self.pins = Pins()
        self._tree = tree
        self._budget = descriptor_budget()
        self.last_id = 0
        self._read_write = 0
        self._handles: dict[int, Handle] = {}
        self._by_inode: dict[Inode, dict[int, Handle]] = {}
        self._descriptors: OrderedDict[Handle, int] = OrderedDict()  # The longest unused comes first.

    def get(self, id: int) -> Handle:
        try:
            return self._handles[id]
        except KeyError:
            raise wire.error(errno.EBADF) from None

    def all(self) -> list[Handle]:
        return list(self._handles.values())

    def count(self, inode: Inode) -> int:
        return len(self._by_inode.get(inode, ()))

    def nodes(self, inode: Inode) -> set[Node]:
        return {handle.node for handle in self._by_inode.get(inode, {}).values()}

    def is_open(self, inode: Inode) -> bool:
        return inode in self._by_inode

    def is_writable(self, inode: Inode) -> bool:
        return any(handle.access != os.O_RDONLY for handle in self._by_inode.get(inode, {}).values())

    def may_be_mapped(self) -> bool:
        """Whether the guest could hold changes in a memory mapping, which takes a file open both ways."""
        return self._read_write > 0

    def make_room(self) -> None:
        """Call before opening a descriptor for ``add``."""
        if len(self._handles) >= MAX_HANDLES:
            raise wire.error(errno.ENFILE)
        self._evict()

    def add(self, node: Node, fd: int, access: int) -> Handle:
        self.last_id += 1
        self._enter(handle := Handle(self.last_id, node, node.inode, access))
        self._descriptors[handle] = fd
        return handle

    def _enter(self, handle: Handle) -> None:
        self._handles[handle.id] = handle
        self._by_inode.setdefault(handle.inode, {})[handle.id] = handle
        handle.node.opened += 1
        self._read_write += handle.access == os.O_RDWR

    def remove(self, handle: Handle) -> None:
        del self._handles[handle.id], self._by_inode[handle.inode][handle.id]
        if not self._by_inode[handle.inode]:
            del self._by_inode[handle.inode]
        handle.node.opened -= 1
        self._read_write -= handle.access == os.O_RDWR
        if (fd := self._descriptors.pop(handle, None)) is not None:
            os.close(fd)

    def fd(self, handle: Handle) -> int:
        if handle in self._descriptors:
            self._descriptors.move_to_end(handle)
        else:
            self._evict()
            self._descriptors[handle] = self.open(handle.node, handle.access)
        return self._descriptors[handle]

    def held(self, node: Node) -> int:
        """A descriptor of a node that has lost its name, and is still open or was only just looked up."""
        for handle in self._by_inode.get(node.inode, {}).values() if node.opened else ():
            if handle in self._descriptors:
                return self._descriptors[handle]
        if pin := self.pins.current(node):
            return pin.fd
        raise wire.error(errno.ESTALE)

    def hold(self, node: Node) -> None:
        """Call before a node loses its name, after which its handles could not be opened again."""
        for handle in self._by_inode.get(node.inode, {}).values():
            if handle.node is node:
                self.fd(handle)

    def open(self, node: Node, access: int) -> int:
        """A new descriptor of a regular file."""
        if node.kind != stat.S_IFREG:
            raise wire.error(errno.EISDIR if node.kind == stat.S_IFDIR else errno.ENXIO)
        try:
            fd = self._open_by_name(node, access)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            fd = os.open(f"/proc/self/fd/{self.held(node)}", access)
        if node.share.staged:
            try:
                node.share.staged.view.admit(fd, changing=access != os.O_RDONLY)
            except OSError:
                os.close(fd)
                raise
        return fd

    def rebind(self, node: Node, inode: Inode) -> None:
        """Move a node and its handles to a copy of its file, which is at the same name."""
        self.pins.deleted(node.inode)
        handles = [each for each in self._by_inode.get(node.inode, {}).values() if each.node is node]
        node.inode = inode
        for handle in handles:
            self.remove(handle)
            handle.inode = inode
            self._enter(handle)
        with suppress(OSError):  # The next use of a handle tries again, and fails.
            self.hold(node)

    def _open_by_name(self, node: Node, access: int) -> int:
        folder, name, _, _ = self._tree.locate(node)
        fd = os.open(name, access | OPEN_FLAGS, dir_fd=folder)
        if not node.is_same(os.fstat(fd)):
            os.close(fd)
            raise wire.error(errno.ESTALE)
        return fd

    def _evict(self) -> None:
        if len(self._descriptors) < self._budget:
            return
        for _ in range(len(self._descriptors)):
            handle, fd = next(iter(self._descriptors.items()))
            status = os.fstat(fd)
            needs = stat.S_IRUSR if handle.access == os.O_RDONLY else stat.S_IRUSR | stat.S_IWUSR
            named = handle.node.parent is not None and inode_of(status) == handle.node.inode
            if named and status.st_nlink and status.st_mode & needs == needs:
                os.close(self._descriptors.pop(handle))
                return
            self._descriptors.move_to_end(handle)  # It could not be opened again.
        raise wire.error(errno.ENFILE)
