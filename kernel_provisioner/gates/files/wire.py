"""The FUSE wire protocol, as linux/fuse.h defines it: numbers, layouts and checked parsing. No I/O."""

import errno
import os
from enum import IntEnum
from struct import Struct

from ...errors import GuestFault

MAJOR, MINOR = 7, 31
OLDEST_MINOR = 23  # Linux 3.15. The layouts below have not changed since.
ROOT = 1

MAX_DATA = 1 << 20  # The most that Linux moves in one read or write.
MAX_REQUEST = MAX_DATA + 4096  # A full write with its headers.
MAX_NAME = 255
MAX_PATH = 4095
MAX_OFFSET = (1 << 63) - 1

Body = bytes | memoryview


class Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    FSYNCDIR = 30
    ACCESS = 34
    CREATE = 35
    INTERRUPT = 36
    DESTROY = 38
    BATCH_FORGET = 42
    FALLOCATE = 43
    READDIRPLUS = 44
    RENAME2 = 45


# This request is our own. A microVM's agent sends it before a save, and dials again afterwards.
HANG_UP = 1 << 16


# What INIT asks for. There is no write-back cache: a refused write must fail where it is made.
ASYNC_READ, ATOMIC_O_TRUNC, BIG_WRITES, AUTO_INVAL_DATA, MAX_PAGES = 1, 1 << 3, 1 << 5, 1 << 12, 1 << 22
HANDLE_KILLPRIV = 1 << 19  # We clear setuid bits ourselves, so Linux need not ask for them before a chown.
LIST_PLUS, LIST_PLUS_IF_USEFUL = 1 << 13, 1 << 14
FEATURES = (
    LIST_PLUS | ASYNC_READ | ATOMIC_O_TRUNC | BIG_WRITES | AUTO_INVAL_DATA | HANDLE_KILLPRIV | MAX_PAGES
)

SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME, SET_HANDLE, ATIME_NOW, MTIME_NOW = (
    1 << bit for bit in range(9)
)
DIRECT_IO, KEEP_CACHE = 1, 2
DIRECT_MINOR = 39  # Linux 6.6, where a direct write drops the pages that a reader has cached.
FROM_CACHE = 1  # A write is the write-back of a memory mapping.
RENAME_NOREPLACE = 1
NOTIFY_INVAL_INODE, NOTIFY_INC_EPOCH = 2, 8
EPOCH_MINOR = 44  # Linux 6.16, which can be told to drop all the names that it has cached.

HEADER_IN = Struct("<IIQQ16x")  # length, opcode, unique, node
HEADER_OUT = Struct("<IiQ")  # length, -errno, unique
INIT_IN = Struct("<IIII")  # major, minor, readahead, features
INIT_OUT = Struct("<IIIIHHIIH34x")  # the same, background, congestion, write size, time grain, pages
ATTR = Struct("<QQQqqqIIIIIIIII4x")
ENTRY_OUT = Struct("<Q8xQQI4x")  # node, seconds that the name and the ATTR hold, the name's nanoseconds
ATTR_OUT = Struct("<Q8x")  # seconds that the ATTR holds
SETATTR_IN = Struct("<I4xQQ8xqq8xII4xI4xII4x")  # valid, handle, size, times, their nanoseconds, mode, owner
OPEN_IN = Struct("<I4x")  # flags
OPEN_OUT = Struct("<QI4x")  # handle, flags
CREATE_IN = Struct("<II8x")  # flags, mode
MKNOD_IN = Struct("<I12x")  # mode
MKDIR_IN = Struct("<I4x")  # mode
RENAME2_IN = Struct("<QI4x")  # new parent, flags
IO_IN = Struct("<QQI20x")  # handle, offset, size
WRITE_IN = Struct("<QQII8xI4x")  # handle, offset, size, whether from the page cache, open flags
WRITE_OUT = Struct("<I4x")
FSYNC_IN = Struct("<QI4x")  # handle, data only
FALLOCATE_IN = Struct("<QQQI4x")  # handle, offset, length, mode
STATFS_OUT = Struct("<QQQQQIII28x")  # blocks, free, available, files, free, block, name length, fragment
DIRENT = Struct("<QQII")  # inode, the next offset, name length, type
FORGET_ONE = Struct("<QQ")  # node, count
INVAL_INODE = Struct("<Qqq")  # node, offset (negative: attributes only), length
U32 = Struct("<I4x")
U64 = Struct("<Q")

NO_ENTRY = bytes(ENTRY_OUT.size + ATTR.size)  # In READDIRPLUS: the guest must look this name up.

_BILLION = 1_000_000_000


def error(code: int) -> OSError:
    """What a handler raises to answer with ``code``."""
    return OSError(code, os.strerror(code))


def strings(body: memoryview, start: int, count: int) -> list[str]:
    """The ``count`` NUL-terminated strings at ``start``."""
    *found, _ = bytes(body[start : start + count * (MAX_PATH + 1)]).split(b"\0", count)
    if len(found) < count:
        raise GuestFault("a file request lacks the end of a name")
    return [os.fsdecode(text) for text in found]


def checked_name(name: str) -> str:
    """``name``, if it is one entry of a folder."""
    if name in ("", ".", "..") or "/" in name:
        raise error(errno.EINVAL)
    if len(name) > MAX_NAME:
        raise error(errno.ENAMETOOLONG)
    return name


def name(body: memoryview, start: int = 0) -> str:
    return checked_name(strings(body, start, 1)[0])


def entry(node: int, name_seconds: float, attribute_seconds: int) -> bytes:
    return ENTRY_OUT.pack(node, int(name_seconds), attribute_seconds, int(name_seconds % 1 * _BILLION))


def attributes(status: os.stat_result, inode: int, owner: tuple[int, int]) -> bytes:
    accessed, accessed_ns = divmod(status.st_atime_ns, _BILLION)
    modified, modified_ns = divmod(status.st_mtime_ns, _BILLION)
    changed, changed_ns = divmod(status.st_ctime_ns, _BILLION)
    return ATTR.pack(
        *(inode, status.st_size, status.st_blocks, accessed, modified, changed),
        *(accessed_ns, modified_ns, changed_ns, status.st_mode, status.st_nlink, *owner, 0, 4096),
    )


def with_another_time(packed: bytes) -> bytes:
    """The same attributes, with a modification time that is off by a second."""
    inode, size, blocks, accessed, modified, *rest = ATTR.unpack(packed)
    return ATTR.pack(inode, size, blocks, accessed, modified ^ 1, *rest)


def dirent(inode: int, offset: int, kind: int, entry: bytes) -> bytes:
    return DIRENT.pack(inode, offset, len(entry), kind >> 12) + entry + bytes(-len(entry) % 8)
