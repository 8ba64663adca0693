"""Lists folders. With READDIRPLUS each name comes with its attributes, which spares the guest a lookup."""

import hashlib
import os
import stat
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter

from ...system.symlinks import join
from . import wire
from .reading import Reading
from .staged.view import Folder, View
from .tracked.stand_ins import StandIns
from .tree import Node, Share, Tree, kind_bits
from .watch import Watch

_MAX_LISTED = 200_000  # Entries kept for listings under way, besides the latest listing.
_MAX_LISTINGS = 64

# The offset, inode, kind and name of an entry, and whether the host's own file of that name may be shown.
_Entry = tuple[int, int, int, str, bool]
_DOTS: list[_Entry] = [(1, 1, stat.S_IFDIR, ".", False), (2, 1, stat.S_IFDIR, "..", False)]
_OFFSET = itemgetter(0)


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_file(follow_symlinks=False):
        return stat.S_IFREG
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    return stat.S_IFLNK if entry.is_symlink() else 0


def _offset(name: str) -> int:
    """A name's place in its listing. It depends on the name alone, so a listing needs no handle.

    Python's own hash differs between processes, and a listing may go on under another gate after a restore.
    """
    return (int.from_bytes(hashlib.blake2s(os.fsencode(name), digest_size=8).digest()) & wire.MAX_OFFSET) | 4


class Listings:
    def __init__(self, tree: Tree, reading: Reading, watch: Watch, stand_ins: StandIns) -> None:
        self._tree = tree
        self._reading = reading
        self._watch = watch
        self._stand_ins = stand_ins
        self._listings: OrderedDict[int, list[_Entry]] = OrderedDict()

    def opendir(self, id: int, body: memoryview) -> bytes:
        if id != wire.ROOT:
            self._tree.locate(self._tree.node(id))  # Its name may have been cached.
        return wire.OPEN_OUT.pack(0, 0)

    def readdir(self, id: int, body: memoryview) -> bytes:
        return self._page(id, body, 0, lambda entry: b"")

    def readdirplus(self, id: int, body: memoryview) -> bytes:
        if id == wire.ROOT:
            return self._page(id, body, len(wire.NO_ENTRY), lambda entry: wire.NO_ENTRY)
        parent = self._tree.node(id)
        folder, _ = self._tree.folder(parent)
        self._watch.add(parent, folder)
        if staged := parent.share.staged:
            head = partial(self._looked_up_staged, parent, staged.view, self._tree.levels(parent))
            return self._page(id, body, len(wire.NO_ENTRY), head)
        return self._page(id, body, len(wire.NO_ENTRY), lambda entry: self._looked_up(parent, folder, entry))

    def _looked_up_staged(self, parent: Node, view: View, folder: Folder, entry: _Entry) -> bytes:
        try:
            return self._looked_up(parent, view.holder(folder, entry[3]), entry)
        except PermissionError:
            return wire.NO_ENTRY

    def _looked_up(self, parent: Node, folder: int, entry: _Entry) -> bytes:
        _, _, kind, name, is_shown = entry
        try:
            status = os.lstat(name, dir_fd=folder) if is_shown else None
        except OSError:
            status = None
        if (
            status is None or stat.S_IFMT(status.st_mode) != kind
        ):  # It was judged as the kind that was listed.
            return wire.NO_ENTRY
        parent.share.guard.seen((status.st_dev, status.st_ino))
        return self._reading.entry(self._tree.found(parent, name, status), status)

    def _page(self, id: int, body: memoryview, head_size: int, head: Callable[[_Entry], bytes]) -> bytes:
        """``head`` makes what goes before an entry. It is called only for those that fit."""
        _, offset, size = wire.IO_IN.unpack_from(body)
        listing = self._listings.pop(id, None)
        if listing is None or offset == 0:
            listing = _DOTS + sorted(self._list(id), key=_OFFSET)
        parts: list[bytes] = []
        room = min(size, wire.MAX_DATA)
        for index in range(bisect_right(listing, offset, key=_OFFSET), len(listing)):
            place, inode, kind, name, _ = entry = listing[index]
            packed = wire.dirent(inode, place, kind, os.fsencode(name))
            if (room := room - head_size - len(packed)) < 0:
                break
            parts += head(entry), packed
        if parts:
            while (
                len(self._listings) >= _MAX_LISTINGS or sum(map(len, self._listings.values())) > _MAX_LISTED
            ):
                self._listings.popitem(last=False)
            self._listings[id] = listing
        return b"".join(parts)

    def _list(self, id: int) -> list[_Entry]:
        if id == wire.ROOT:
            return [
                (_offset(name), root.id, root.kind, name, False) for name, root in self._tree.roots.items()
            ]
        node = self._tree.node(id)
        folder, path = self._tree.folder(node)
        if node.share.staged:
            return self._list_staged(node.share, node.share.staged.view, path)
        fd = self._tree.borrow(os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder))
        device, above = os.fstat(fd).st_dev, path and f"{path}/"
        hiding, listing = node.share.guard.hiding, list[_Entry]()
        with os.scandir(fd) as entries:
            for entry in entries:
                kind, name = _kind(entry), entry.name
                if hiding(above + name, kind == stat.S_IFDIR) is None:
                    number = self._tree.number(device, entry.inode()) ^ kind_bits(kind)
                    listing.append((_offset(name), number, kind, name, True))
                elif stand_in := self._stand_ins.listed(node.share, above + name):
                    listing.append((_offset(name), *stand_in, name, False))
        return listing

    def _list_staged(self, share: Share, view: View, path: str) -> list[_Entry]:
        listing = list[_Entry]()
        for entry in view.entries(path, refresh=True):
            kind, name = _kind(entry), entry.name
            if share.guard.hiding(join(path, name), kind == stat.S_IFDIR) is None:
                number = entry.inode()
                with suppress(OSError):  # The folder can be listed, but not entered.
                    number = self._tree.number(entry.stat(follow_symlinks=False).st_dev, number)
                listing.append((_offset(name), number ^ kind_bits(kind), kind, name, True))
            elif stand_in := self._stand_ins.listed(share, join(path, name)):
                listing.append((_offset(name), *stand_in, name, False))
        return listing
