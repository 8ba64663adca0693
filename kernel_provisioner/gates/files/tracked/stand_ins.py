"""Answers the guest's requests for stand-ins.

Stand-ins have node ids of their own and are not in the gate's tree, so no request for one can reach the
user's copy. The guest's kernel may not cache their names or attributes, because the index can change.
"""

import errno
import os
import stat
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, NoReturn

from ....system.symlinks import join, relative
from .. import wire
from ..guards.base import HIDDEN, Refusal, quoted
from ..report import Report
from ..tree import Share, Tree, checked_path
from ..wire import Op
from .index import GITLINK, Unreadable
from .notes import GitNotes
from .repositories import Repositories, Repository

FIRST_ID = 1 << 55  # The tree's ids count from 1, and its inode numbers have a device in the top byte.
_MAX_NODES = 20_000  # Past this the oldest get ESTALE, and the guest's kernel looks their names up again.
_FOLDER_MODE = stat.S_IFDIR | 0o755

# For each request that would make or remove a name: its operation in the audit log, and where its name is.
_NAME_CHANGES = {
    Op.CREATE: ("create", wire.CREATE_IN.size),
    Op.MKNOD: ("create", wire.MKNOD_IN.size),
    Op.MKDIR: ("mkdir", wire.MKDIR_IN.size),
    Op.SYMLINK: ("symlink", 0),
    Op.LINK: ("link", wire.U64.size),
    Op.UNLINK: ("delete", 0),
    Op.RMDIR: ("delete", 0),
    Op.RENAME: ("rename", wire.U64.size),
    Op.RENAME2: ("rename", wire.RENAME2_IN.size),
}


class _Version(NamedTuple):
    """What an index has at one path of the project."""

    path: str
    repository: Repository
    mode: int
    object_id: bytes  # This is empty for a folder.

    @property
    def id(self) -> int:
        """Its node id and inode number. Another version of a file is another file to the guest."""
        return FIRST_ID | hash(self) % FIRST_ID


class _Node(NamedTuple):
    share: Share
    version: _Version
    rule: str
    size: int
    time: int


class StandIns:
    def __init__(self, tree: Tree, report: Report, repositories: Repositories, notes: GitNotes) -> None:
        self._tree = tree
        self._report = report
        self._repositories = repositories
        self._notes = notes
        self._nodes: OrderedDict[int, _Node] = OrderedDict()
        self._blob = lru_cache(1)(repositories.blob)  # A file is looked up, and then read in pieces.
        self._explained = False
        self.handlers: dict[int, Callable[[int, memoryview], bytes]] = {
            Op.LOOKUP: self._lookup,
            Op.GETATTR: lambda id, body: wire.ATTR_OUT.pack(0) + self._attributes(self._node(id)),
            Op.ACCESS: self._access,
            Op.READLINK: lambda id, body: self._contents(id, stat.S_IFLNK),
            Op.OPEN: self._open,
            Op.READ: self._read,
            Op.OPENDIR: lambda id, body: wire.OPEN_OUT.pack(0, 0),
            Op.READDIR: partial(self._readdir, b""),
            Op.READDIRPLUS: partial(self._readdir, wire.NO_ENTRY),
            Op.STATFS: lambda id, body: wire.STATFS_OUT.pack(0, 0, 0, 0, 0, 4096, wire.MAX_NAME, 4096),
            Op.SETATTR: lambda id, body: self.refuse(id, "write"),
            **dict.fromkeys((Op.RELEASE, Op.FSYNC, Op.FSYNCDIR), lambda id, body: b""),
            **{op: partial(self._change_name, *change) for op, change in _NAME_CHANGES.items()},
        }

    def lookup(self, share: Share, path: str, rule: str | None) -> bytes | None:
        """Return the reply to a lookup, if ``path`` has a stand-in.

        ``rule`` hides what is there on the host. It is None if nothing is there.
        """
        if not share.is_project or not (rule or _could_be_hidden(share, path)):
            return None
        try:
            if (version := self._find(share, path)) is None:
                return None
            if not (rule := rule or share.guard.hiding(path, stat.S_ISDIR(version.mode))):
                return None
            node = self._nodes.pop(version.id, None)
            if node is None or node.share is not share:
                node = self._new(share, version, rule)
        except Unreadable as error:
            if rule is None:
                return None
            # To git, a file that is not found has been deleted. Any other error makes it leave the entry.
            reason = f"{HIDDEN}, and git's version cannot be shown in its place because {error}"
            self._report.refused(share, "lookup", path, Refusal(rule, reason, "hide"))
            raise wire.error(errno.EACCES) from None
        self._nodes[version.id] = node
        if len(self._nodes) > _MAX_NODES:
            self._nodes.popitem(last=False)
        return wire.entry(version.id, 0, 0) + self._attributes(node)

    def listed(self, share: Share, path: str) -> tuple[int, int] | None:
        """Return the inode number and kind of the stand-in for a hidden name, if it has one."""
        try:
            version = self._find(share, path) if share.is_project else None
        except Unreadable:
            return None
        return (version.id, stat.S_IFMT(version.mode)) if version else None

    def refuse(self, id: int, op: str, name: str | None = None) -> NoReturn:
        """Refuse a change to a stand-in, or to a name in one."""
        node = self._node(id)
        path = node.version.path if name is None else join(node.version.path, name)
        reason = f"{HIDDEN}, which gets only what git's index has, read-only"
        self._report.refused(node.share, op, path, Refusal(node.rule, reason, "hide"))
        self._notes.refused(node.share, path)
        raise wire.error(errno.EACCES)

    def _find(self, share: Share, path: str) -> _Version | None:
        for repository in self._repositories.above(share, path):
            if version := self._version(share, repository, path):
                return version
        return None

    def _version(self, share: Share, repository: Repository, path: str) -> _Version | None:
        index, inside = self._repositories.index(share, repository), relative(path, repository.top) or ""
        entry = index.entries.get(inside)
        if entry and entry.mode != GITLINK:
            return _Version(path, repository, entry.mode, entry.object_id)
        # Git takes an empty folder for a submodule that was not checked out.
        if entry or next(index.names_in(inside), None) is not None:
            return _Version(path, repository, _FOLDER_MODE, b"")
        return None

    def _new(self, share: Share, version: _Version, rule: str) -> _Node:
        blob = self._blob(share, version.repository, version.object_id) if version.object_id else b""
        if stat.S_ISLNK(version.mode) and (not 0 < len(blob) <= wire.MAX_PATH or b"\0" in blob):
            raise Unreadable("git's copy is not a valid link")
        return _Node(share, version, rule, len(blob), int(time.time()))

    def _node(self, id: int) -> _Node:
        try:
            return self._nodes[id]
        except KeyError:
            raise wire.error(errno.ESTALE) from None

    def _folder(self, id: int) -> _Node:
        if not stat.S_ISDIR((node := self._node(id)).version.mode):
            raise wire.error(errno.ENOTDIR)
        return node

    def _attributes(self, node: _Node) -> bytes:
        mode = node.version.mode | (0o777 if stat.S_ISLNK(node.version.mode) else 0)
        sizes, times = (node.size, -(-node.size // 512)), (*[node.time] * 3, 0, 0, 0)
        return wire.ATTR.pack(node.version.id, *sizes, *times, mode, 1, *self._tree.owner, 0, 4096)

    def _contents(self, id: int, kind: int) -> bytes:
        share, version, *_ = self._node(id)
        if stat.S_IFMT(version.mode) != kind:
            raise wire.error(errno.EINVAL)
        try:
            return self._blob(share, version.repository, version.object_id)
        except Unreadable:
            raise wire.error(errno.EIO) from None

    def _lookup(self, id: int, body: memoryview) -> bytes:
        parent = self._folder(id)
        path = checked_path(join(parent.version.path, wire.name(body)))
        if reply := self.lookup(parent.share, path, parent.rule):
            return reply
        raise wire.error(errno.ENOENT)

    def _access(self, id: int, body: memoryview) -> bytes:
        (mask,) = wire.U32.unpack_from(body)
        if mask & os.W_OK or (mask & os.X_OK and not self._node(id).version.mode & stat.S_IXUSR):
            raise wire.error(errno.EACCES)
        return b""

    def _open(self, id: int, body: memoryview) -> bytes:
        (flags,) = wire.OPEN_IN.unpack_from(body)
        if flags & (os.O_ACCMODE | os.O_TRUNC):
            self.refuse(id, "write")
        return wire.OPEN_OUT.pack(0, 0)

    def _read(self, id: int, body: memoryview) -> bytes:
        _, offset, size = wire.IO_IN.unpack_from(body)
        data = self._contents(id, stat.S_IFREG)[offset : offset + min(size, wire.MAX_DATA)]
        if not self._explained:  # Git reads these files too, so a note in each cell would be noise.
            self._explained = True
            self._report.note(
                f"{quoted(self._node(id).version.path)} is hidden, so the sandbox reads the version in git's "
                "index and not your copy. The same goes for any other hidden file that git tracks."
            )
        return data

    def _readdir(self, head: bytes, id: int, body: memoryview) -> bytes:
        _, offset, size = wire.IO_IN.unpack_from(body)
        share, (path, repository, *_), *_ = self._folder(id)
        try:
            index = self._repositories.index(share, repository)
        except Unreadable:
            raise wire.error(errno.EIO) from None
        inside, reply = relative(path, repository.top) or "", bytearray()
        names = [".", "..", *filter(_is_name, index.names_in(inside))]
        for place, name in islice(enumerate(names, 1), min(offset, len(names)), None):
            version = self._version(share, repository, join(path, name)) if place > 2 else None
            inode, mode = (version.id, version.mode) if version else (1, _FOLDER_MODE)
            entry = head + wire.dirent(inode, place, stat.S_IFMT(mode), os.fsencode(name))
            if len(reply) + len(entry) > min(size, wire.MAX_DATA):
                break
            reply += entry
        return bytes(reply)

    def _change_name(self, op: str, start: int, id: int, body: memoryview) -> NoReturn:
        self.refuse(id, op, wire.name(body, start))


def _could_be_hidden(share: Share, path: str) -> bool:
    return bool(share.guard.hiding(path, False) or share.guard.hiding(path, True))


def _is_name(name: str) -> bool:
    """The guest can put any bytes in an index, and its kernel takes only valid names in a listing."""
    return name not in ("", ".", "..") and len(os.fsencode(name)) <= wire.MAX_NAME
