"""Writes a tree as an uncompressed SquashFS 4.0 image.

SquashFS is the read-only format that both Firecracker's own guest kernels and the distributions' can mount.
Writing it here takes no root, no tool that a user may lack, and no staging copy. Without compression the
host's page cache holds the one copy that all microVMs read, and a guest spends nothing on unpacking.
The same tree always gives the same bytes.

Layout: superblock, file contents, inode table, directory table, table of owners.
"""

import os
import stat
import struct
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import BinaryIO, NamedTuple

from ...errors import SandboxError
from .tree import FOLDER, Tree

_BLOCK_LOG = 17
_BLOCK = 1 << _BLOCK_LOG
_RAW_BLOCK = 1 << 24  # Marks a block of contents as uncompressed.
_METADATA = 8192  # Tables are cut into pieces of this size, each with a two-byte header.
_RAW_METADATA = 1 << 15
_NONE = 0xFFFFFFFF
_NO_TABLE = 0xFFFFFFFFFFFFFFFF
_FLAGS = 0x0001 | 0x0002 | 0x0008 | 0x0010 | 0x0200 | 0x0800  # Nothing compressed; no fragments or xattrs.
_SUPERBLOCK = struct.Struct("<4s4I6H8Q")
_MAX_RUN = 256  # Directory entries under one header.

_LISTED_AS = {stat.S_IFDIR: 1, stat.S_IFREG: 2, stat.S_IFLNK: 3}
_STORED_AS = {stat.S_IFDIR: 8, stat.S_IFREG: 9, stat.S_IFLNK: 3}  # The extended kinds have no size limits.


class _Place(NamedTuple):
    """A position in a table: where its piece starts, and the offset inside that piece."""

    piece: int
    offset: int

    @classmethod
    def at_end_of(cls, table: bytearray) -> "_Place":
        pieces, offset = divmod(len(table), _METADATA)
        return cls(pieces * (_METADATA + 2), offset)


def write(tree: Tree, image: BinaryIO, advance: Callable[[int], None]) -> None:
    """Write ``tree`` to an empty file. ``advance`` gets the size of each file that has been copied."""
    children = defaultdict(list)
    for path in sorted(tree.keys() - {"/"}, key=os.fsencode):
        children[os.path.dirname(path)].append(path)
    # Children come before their folder, which refers to them; siblings stay together, for short listings.
    order = [path for folder in sorted(children, reverse=True) for path in children[folder]] + ["/"]
    numbers = {path: number for number, path in enumerate(order, 1)}

    image.write(bytes(_SUPERBLOCK.size))
    inodes, listings = bytearray(), bytearray()
    places: dict[str, _Place] = {}
    copied: dict[tuple[int, int], int] = {}
    for path in order:
        entry = tree[path]
        places[path] = _Place.at_end_of(inodes)
        kind = stat.S_IFMT(entry.mode)
        mtime = entry.mtime_ns // 10**9 & _NONE  # A .pyc file records its source's time in the same way.
        inodes += struct.pack("<4H2I", _STORED_AS[kind], stat.S_IMODE(entry.mode), 0, 0, mtime, numbers[path])
        if entry == FOLDER:
            start = _Place.at_end_of(listings)
            listing = _listing(tree, children[path], places, numbers)
            listings += listing
            links = 2 + sum(tree[child] == FOLDER for child in children[path])
            parent = len(order) + 1 if path == "/" else numbers[os.path.dirname(path)]
            size = len(listing) + len(".") + len("..")
            inodes += struct.pack("<4I2HI", links, size, start.piece, parent, 0, start.offset, _NONE)
        elif kind == stat.S_IFLNK:
            assert entry.content is not None
            inodes += struct.pack("<2I", 1, len(entry.content)) + entry.content
        else:
            position = image.tell()
            if entry.content is None:
                position = _copy(tree.root + path, entry.size, image, copied)
            else:
                image.write(entry.content)
            advance(entry.size)
            inodes += struct.pack("<3Q4I", position, entry.size, 0, 1, _NONE, 0, _NONE)
            for offset in range(0, entry.size, _BLOCK):
                inodes += struct.pack("<I", min(_BLOCK, entry.size - offset) | _RAW_BLOCK)

    inode_table, directory_table = _write_table(image, inodes), _write_table(image, listings)
    owners = _write_table(image, bytearray(4))  # One owner: 0.
    owner_index = image.tell()
    image.write(struct.pack("<Q", owners))
    used = image.tell()
    image.write(bytes(-used % 4096))
    image.seek(0)
    root = places["/"].piece << 16 | places["/"].offset
    counts = len(order), 0, _BLOCK, 0, 1, _BLOCK_LOG, _FLAGS, 1, 4, 0
    tables = owner_index, _NO_TABLE, inode_table, directory_table, owners, _NO_TABLE
    image.write(_SUPERBLOCK.pack(b"hsqs", *counts, root, used, *tables))


def _listing(tree: Tree, paths: list[str], places: dict[str, _Place], numbers: dict[str, int]) -> bytearray:
    listing = bytearray()
    for (piece, _), group in groupby(paths, lambda path: (places[path].piece, numbers[path] // _MAX_RUN)):
        run = list(group)
        listing += struct.pack("<3I", len(run) - 1, piece, numbers[run[0]])
        for path in run:
            name = os.fsencode(os.path.basename(path))
            kind = _LISTED_AS[stat.S_IFMT(tree[path].mode)]
            step = numbers[path] - numbers[run[0]]
            listing += struct.pack("<HhHH", places[path].offset, step, kind, len(name) - 1) + name
    return listing


def _copy(path: str, size: int, image: BinaryIO, copied: dict[tuple[int, int], int]) -> int:
    """Copy a file of the host, once for all of its hard links. Returns where its contents start."""
    # The tree saw a regular file here. A link that has taken its place since could lead anywhere.
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as source:
        status = os.fstat(source.fileno())
        identity = status.st_dev, status.st_ino
        if status.st_size == size and status.st_nlink > 1 and identity in copied:
            return copied[identity]
        copied[identity] = start = image.tell()
        while data := source.read(8 * _BLOCK):
            image.write(data)
    if image.tell() - start != size:
        raise SandboxError(f"{path} changed while the microVM's disk was being built. Try again.")
    return start


def _write_table(image: BinaryIO, table: bytearray) -> int:
    start = image.tell()
    for offset in range(0, len(table), _METADATA):
        piece = table[offset : offset + _METADATA]
        image.write(struct.pack("<H", len(piece) | _RAW_METADATA) + piece)
    return start
