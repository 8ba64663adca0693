"""Shares, the nodes that the guest has looked up in them, and the way from a node to the host's file."""

import errno
import os
import stat
import time
from dataclasses import dataclass, field
from itertools import islice

from ...system.symlinks import join
from . import wire
from .guards.base import Guard
from .staged.share import Staged
from .staged.view import Folder, View

# About 80 MiB. Linux forgets nodes only when memory is short, so past this we forget the oldest
# ourselves: it gets ESTALE for them, and looks their names up again.
MAX_NODES = 200_000
_MAX_PASSED = 400_000  # Past this many, a staged file's inode number changes when it is first changed.
MAX_DEPTH = 256  # Bounds the walk that each request makes.

Inode = tuple[int, int]

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def kind_bits(mode: int) -> int:
    """A part of each inode number that the guest sees.

    A filesystem may give a deleted file's number to a new link of the same name. gVisor would take that
    for one file whose kind has changed, and crash.
    """
    return ((mode ^ stat.S_IFREG) & 0o170000) << 38


def checked_path(path: str) -> str:
    if len(path) > wire.MAX_PATH or (len(path) > MAX_DEPTH and path.count("/") >= MAX_DEPTH):
        raise wire.error(errno.ENAMETOOLONG)
    return path


def open_folder(root: int, path: str) -> int:
    """A new O_PATH descriptor of the folder at ``path`` beneath ``root``, following no link."""
    first, *rest = (path or ".").split("/")
    fd = os.open(first, _FOLDER, dir_fd=root)
    for name in rest:
        try:
            child = os.open(name, _FOLDER, dir_fd=fd)
        finally:
            os.close(fd)
        fd = child
    return fd


def status_in(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return None


@dataclass(eq=False)
class Share:
    name: str
    area: str
    path: str  # On the host.
    target: str  # In the guest.
    fd: int  # The shared folder, or the folder that holds the shared file.
    leaf: str  # The share's own name within ``fd``.
    guard: Guard = field(default_factory=Guard)
    is_project: bool = False  # The project or a writable mount: it has the project's rules, count and undo.
    is_private: bool = False  # Scratch space that nothing but this guest changes, and that does not persist.
    staged: Staged | None = None  # Its changes go to the kernel's layer, and not to ``fd``.

    @property
    def root(self) -> int | View:
        """What the guest sees, for the functions of ``beneath``."""
        return self.staged.view if self.staged else self.fd

    @classmethod
    def open(
        cls, name: str, area: str, path: str, target: str, writable: bool = False, persists: bool = False
    ) -> "Share":
        path = os.path.realpath(path, strict=True)
        folder, leaf = (path, ".") if os.path.isdir(path) else os.path.split(path)
        share = cls(name, area, path, target, os.open(folder, _FOLDER), leaf)
        share.is_project = area == "project" or (area == "mount" and writable)
        share.is_private = area == "scratch" and not persists
        return share

    def shown(self, path: str) -> str:
        """``path`` as records and notes give it."""
        if self.area == "scratch" or (self.area == "mount" and self.is_project):
            return join(self.target, path) if path else self.target
        return path or self.leaf


class Node:
    __slots__ = (
        *("cached", "children", "id", "inode", "kind", "lookups", "name", "opened", "parent", "share"),
        *("read_version", "told_at", "told_size", "told_until"),
    )

    def __init__(self, id: int, share: Share, parent: "Node | None", name: str, status: os.stat_result):
        self.id = id
        self.share = share
        self.parent = parent  # None for a share's root, whose name is "", and once removed.
        self.name = name
        self.kind = stat.S_IFMT(status.st_mode)
        self.inode = inode_of(status)
        self.children: dict[str, Node] = {}
        self.lookups = 0
        self.cached = False  # Whether the guest's kernel may hold its attributes.
        self.opened = 0  # Its handles.
        self.read_version: int | None = None  # The ctime of the file whose pages the guest may hold.
        self.told_size: int | None = None  # The size that the guest was last given.
        self.told_at = self.told_until = 0.0  # From when, and until when, it may have believed that size.

    def is_same(self, status: os.stat_result) -> bool:
        """Whether ``status`` is this node's. A folder that the host replaced stays the same node."""
        kind = stat.S_IFMT(status.st_mode)
        return kind == self.kind and (kind == stat.S_IFDIR or (status.st_dev, status.st_ino) == self.inode)

    def path(self) -> str:
        """Where it is in its share. Raises ENOENT once it, or a folder above it, has been removed."""
        node, names = self, []
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        if node.name:
            raise wire.error(errno.ENOENT)
        return checked_path("/".join(reversed(names)))

    def last_path(self) -> str:
        """Its path for a message. Of a node that has been removed, only the name is known."""
        try:
            return self.path()
        except FileNotFoundError:
            return self.name


class Tree:
    def __init__(self, owner: tuple[int, int]) -> None:
        self.owner = owner
        self.roots: dict[str, Node] = {}
        self._nodes: dict[int, Node] = {}
        self.last_id = wire.ROOT  # Ids are never used twice.
        self._devices: dict[int, int] = {}
        self.outdated: list[int] = []  # Nodes whose attributes the guest must be told to drop.
        self._borrowed: list[int] = []
        self._passed: dict[Inode, int] = {}  # The numbers of staged copies, and of what they stand for.
        self._kept: set[int] = set()  # The numbers in that table that come from a checkpoint.

    def add(self, share: Share) -> None:
        self.roots[share.name] = self._new(share, None, "", os.stat(share.leaf, dir_fd=share.fd))

    def node(self, id: int) -> Node:
        try:
            return self._nodes[id]
        except KeyError:
            raise wire.error(errno.EACCES if id == wire.ROOT else errno.ESTALE) from None

    def borrow(self, fd: int) -> int:
        """Have ``fd`` closed once this request is answered."""
        self._borrowed.append(fd)
        return fd

    def end_request(self) -> None:
        while self._borrowed:
            os.close(self._borrowed.pop())

    def folder(self, node: Node, name: str = "") -> tuple[int, str]:
        """A folder's descriptor, good for this request, and its path.

        In a staged share it is the holder of ``name``, or without one the highest level.
        """
        if node.kind != stat.S_IFDIR:
            raise wire.error(errno.ENOTDIR)
        if staged := node.share.staged:
            folder = self.levels(node)
            return staged.view.find(folder, name) if name else folder.levels[0], folder.path
        if not (path := node.path()):
            return node.share.fd, path
        try:
            return self.borrow(open_folder(node.share.fd, path)), path
        except NotADirectoryError:
            raise wire.error(errno.ESTALE) from None

    def levels(self, node: Node) -> Folder:
        """A folder of a staged share, good for this request."""
        assert node.share.staged
        try:
            folder = node.share.staged.view.folder(node.path())
        except NotADirectoryError:
            raise wire.error(errno.ESTALE) from None
        self._borrowed += folder.levels
        return folder

    def locate(self, node: Node) -> tuple[int, str, str, os.stat_result]:
        """A node's folder, name, path and status. Raises ESTALE if it is no longer there."""
        try:
            if node.parent is None:
                folder, name, path = node.share.fd, node.share.leaf, node.path()
                if node.share.staged:
                    folder = node.share.staged.view.top
            else:
                folder, above = self.folder(node.parent, node.name)
                name, path = node.name, join(above, node.name)
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            raise wire.error(errno.ESTALE) from None
        if not node.is_same(status):
            if node.parent is not None or not stat.S_ISREG(status.st_mode):
                raise wire.error(errno.ESTALE)
            node.inode = inode_of(status)  # An editor replaced a shared file, which the guest has bound.
        return folder, name, path, status

    def confirm(self, node: Node) -> os.stat_result:
        """A node's status. A file that has left its name gets ESTALE, and is nameless from then on."""
        try:
            return self.locate(node)[3]
        except OSError as error:
            if error.errno == errno.ESTALE and node.parent is not None and node.kind != stat.S_IFDIR:
                self.detach(node.parent, node.name)
            raise

    def found(self, parent: Node, name: str, status: os.stat_result) -> Node:
        """The node for a name that is about to be given to the guest."""
        node = parent.children.get(name)
        if node is None or not node.is_same(status):
            self.detach(parent, name)
            if len(self._nodes) >= MAX_NODES:
                self._evict(parent)
            node = parent.children[name] = self._new(parent.share, parent, name, status)
        node.lookups += 1
        return node

    def detach(self, parent: Node, name: str) -> None:
        if node := parent.children.pop(name, None):
            node.parent = None
            if node.opened:  # The watch finds files by name, so it would miss the host's next edit.
                self.outdate(node)

    def move(self, parent: Node, name: str, new_parent: Node, new_name: str) -> None:
        node = parent.children.pop(name, None)
        self.detach(new_parent, new_name)
        if node:
            node.parent, node.name = new_parent, new_name
            new_parent.children[new_name] = node

    def forget(self, id: int, count: int) -> None:
        if node := self._nodes.get(id):
            node.lookups -= count
            if node.lookups <= 0 and self._is_spare(node):
                self._drop(node)

    def outdate(self, node: Node) -> None:
        if node.cached:
            node.cached = False
            node.told_until = min(node.told_until, time.monotonic())
            self.outdated.append(node.id)

    def number(self, device: int, inode: int) -> int:
        """An inode number that is unique though the shares lie on several filesystems."""
        if self._passed and (passed := self._passed.get((device, inode))):
            return passed
        number = inode ^ (self._devices.setdefault(device, len(self._devices) + 1) & 0x7F) << 56
        while number in self._kept:  # The host has since given that inode to another file.
            number = (number + (1 << 48)) % (1 << 64) | 1 << 63
        return number

    def keep_number(self, inode: Inode, number: int) -> None:
        """Go on showing a file under its number from before a restore. SQLite stops writing if it changes."""
        if inode not in self._passed and number not in self._kept:
            self._passed[inode] = number
            self._kept.add(number)

    def ids(self) -> list[int]:
        return list(self._nodes)

    def relabel(self, node: Node, id: int) -> None:
        del self._nodes[node.id]
        node.id, self._nodes[id] = id, node

    def nameless(self, share: Share, name: str, status: os.stat_result) -> Node:
        """A node for a file that has lost its ``name``."""
        return self._new(share, None, name or "deleted", status)

    def pass_number(self, old: Inode, new: Inode) -> None:
        """Give a copy the number of its original, which gets one that no file has had."""
        if len(self._passed) < _MAX_PASSED:
            self.last_id += 1
            self._passed[new], self._passed[old] = self.number(*old), self.last_id | 1 << 54

    def attributes(self, status: os.stat_result) -> bytes:
        number = self.number(status.st_dev, status.st_ino) ^ kind_bits(status.st_mode)
        return wire.attributes(status, number, self.owner)

    def _new(self, share: Share, parent: Node | None, name: str, status: os.stat_result) -> Node:
        self.last_id += 1
        node = self._nodes[self.last_id] = Node(self.last_id, share, parent, name, status)
        return node

    def _is_spare(self, node: Node) -> bool:
        return bool(node.name) and not node.children and not node.opened

    def _drop(self, node: Node) -> None:
        del self._nodes[node.id]
        if node.parent is not None:
            self.detach(node.parent, node.name)

    def _evict(self, keep: Node) -> None:
        spare = [node for node in self._nodes.values() if node is not keep and self._is_spare(node)]
        if not spare:
            raise wire.error(errno.ENFILE)
        spare.sort(key=lambda node: node.kind == stat.S_IFDIR)  # A folder may be a working directory.
        for node in islice(spare, MAX_NODES // 4):
            self._drop(node)
