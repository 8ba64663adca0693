"""Watches the folders that the guest is using, so that its kernel may cache and host edits still show.

Linux's way to take back one name waits for a lock that a request to us may hold, so we never use it.
Taking back attributes needs no lock. If a folder has gone, asking for its attributes again gets
ESTALE, on which Linux looks up the whole path afresh. That will not do for a file, which may be
open and must still answer. So names of files are cached for long only where all names can be taken back
at once. Elsewhere they are cached for a moment, which covers the calls that make up one use of a file.
If the host replaces a file in that moment, the gate answers nothing until the moment has passed.

What inotify cannot see (another machine on NFS, a write through mmap) shows when the cache runs out.
"""

import os
import stat
import struct
import time
from collections.abc import Iterator

from ...system import linux
from .tree import Node, Tree

SECONDS = 1  # For how long the guest's kernel may trust what a watched folder showed.
MOMENT = 0.02  # Seconds, for a name that cannot be taken back.
_TICKS = 0.025  # Linux counts that time in ticks of up to 10 ms, and from when it gets the reply.
_MAX_WATCHES = 1024  # The user's editor draws on the same allowance, which may be as low as 8192.

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED = 0x4000, 0x8000
_REPLACED = _MOVED_FROM | _MOVED_TO | _DELETE
_EVENTS = _MODIFY | _ATTRIB | _CREATE | _REPLACED
_EVENT = struct.Struct("iI4xI")  # watch, what happened, the length of the name
_BATCH = 1 << 16
_MAX_BATCHES = 16  # Linux's whole queue, as a rule. A busy host must not keep us reading for ever.


class Watch:
    def __init__(self, tree: Tree) -> None:
        self.fd: int | None = None  # Held only while in use: a user may have just 128.
        self.can_drop_names = False
        self.names_outdated = False
        self._tree = tree
        self._watches: dict[Node, list[int]] = {}
        self._folders: dict[int, Node] = {}
        self._needed_until = 0.0
        self._names_until = 0.0  # When the last name that was given for a moment has surely run out.

    def add(self, folder: Node, fd: int) -> None:
        """Call before looking into a folder. If it cannot be watched, nothing in it is cached."""
        if folder in self._watches or folder.share.is_private:
            return
        if self.fd is None:
            if (opened := linux.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
                return
            self.fd = opened
        if len(self._folders) >= _MAX_WATCHES:
            self.forget_all()
        for level in self._tree.levels(folder).levels if folder.share.staged else (fd,):
            watch = linux.libc.inotify_add_watch(self.fd, b"/proc/self/fd/%d" % level, _EVENTS)
            if watch < 0 or watch in self._folders:  # Two shares may overlap; the first has the watch.
                return self.forget(folder)
            self._watches.setdefault(folder, []).append(watch)
            self._folders[watch] = folder

    def promise(self, folder: Node | None) -> bool:
        """Whether what was just seen in ``folder`` may be cached."""
        if folder not in self._watches:
            return False
        self._needed_until = time.monotonic() + SECONDS
        return True

    def promise_name(self) -> float:
        """The seconds for which the name of a file in a watched folder may be cached."""
        if self.can_drop_names:
            return SECONDS
        self._names_until = time.monotonic() + MOMENT + _TICKS
        return MOMENT

    def catch_up(self) -> None:
        """Mark as outdated each node that has changed."""
        for watch, what, name in self._events():
            if what & _OVERFLOW:
                self.forget_all()
            elif (folder := self._folders.get(watch)) is None:
                continue
            elif what & _IGNORED:
                self.forget(folder)
            else:
                if not name or what & (_CREATE | _REPLACED):
                    self._tree.outdate(folder)
                if not what & _CREATE and (node := folder.children.get(name)):
                    self._tree.outdate(node)
                    # An edit beneath a staged file's copy may release that copy.
                    is_beneath = watch != self._watches[folder][0] and node.kind != stat.S_IFDIR
                    if (what & _REPLACED or is_beneath) and not self._is_in_place(node):
                        self._drop_tree(node)

    def outdate_names(self) -> None:
        self.names_outdated = True

    def outwait_names(self) -> bool:
        """Sleep until the guest has no name that cannot be taken back. Returns whether it had any."""
        if (left := self._names_until - time.monotonic()) > 0:
            time.sleep(left)
        return left > 0

    def _is_in_place(self, node: Node) -> bool:
        """Whether a file is where the guest's kernel has it, as after the guest's own rename."""
        try:
            self._tree.locate(node)
        except OSError:
            return False
        finally:
            self._tree.end_request()
        return node.kind != stat.S_IFDIR  # A folder that is in place may be another of the same name.

    def forget_all(self) -> None:
        for folder in list(self._watches):
            self.forget(folder)
        self.outdate_names()

    def _drop_tree(self, top: Node) -> None:
        pending = [top]
        while pending:
            self.forget(node := pending.pop())
            pending += node.children.values()
        self.outdate_names()

    def rest(self) -> None:
        """Let go of inotify, once all that it covered has run out."""
        if self.fd is not None and time.monotonic() > self._needed_until:
            os.close(self.fd)
            self.fd = None
            self._watches.clear()
            self._folders.clear()

    def _events(self) -> Iterator[tuple[int, int, str]]:
        for _ in range(_MAX_BATCHES):
            try:
                data, start = b"" if self.fd is None else os.read(self.fd, _BATCH), 0
            except BlockingIOError:
                return
            while start < len(data):
                watch, what, length = _EVENT.unpack_from(data, start)
                start += _EVENT.size + length
                yield watch, what, os.fsdecode(data[start - length : start].rstrip(b"\0"))
            if len(data) < _BATCH // 2:
                return

    def forget(self, folder: Node) -> None:
        if watches := self._watches.pop(folder, None):
            for watch in watches:
                del self._folders[watch]
                linux.libc.inotify_rm_watch(self.fd, watch)
            for node in (folder, *folder.children.values()):
                self._tree.outdate(node)
