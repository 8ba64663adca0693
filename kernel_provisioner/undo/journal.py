"""The store's journal: append-only JSON Lines, with a lock that keeps the recorder and undo apart.

The first line is a header with the format's version. Each other line is an array that starts with its kind; a
state is ``tree.State`` as an array, or null, and a time is in nanoseconds since the epoch.

    step    kind, cell, project          what follows is one cell's doing, or an undo's or a redo's
    before  path, state, time, how       the name is about to change: by a `write`, as it is `carried` with
                                         a folder above it, or in some `other` way
    again   path, time, how              the same, and it is still as its last `after` says
    after   path, state                  the name as the change left it
    kept    state, name, cost, time      that inode's contents are now in originals/<name>
    lost    state, reason                they could not be kept, and the change went ahead
    gap     reason                       changes of this step went ahead unrecorded
    done                                 the undo or redo ran to its end

Version 2 adds these. An inode is two fields, the device and the number of a state.

    folder  number, path                 the inode number of this step's project, and where that is now
    patch   state, name, time            that inode is about to change in place. Its ranges go to
                                         originals/<name>; with no name, only its mode or times change
    range   inode, start, end,           the bytes that the inode had there when its last `patch` began are
            offset, time                 at this offset of the patch's original; with no offset, a hole
    left    inode, [size, mtime]         the patch's own changes left it so; null if others wrote to it too
    resume  inode, time                  the patch goes on, and its last `left` no longer holds
    outside path                         the name was changed from outside before it was settled
    index   state, digest                that file is git's index, and this is a digest of what is staged

A version 1 journal is a valid version 2 journal. The recorder raises the version in the header before it adds
to one. Undo leaves the version as it is, because a kernel of the earlier release may still be writing.

A last line with no newline was left by a crash. Readers ignore it, and the next writer truncates it.
"""

import errno
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import SandboxError
from ..system import locks
from .forks import Forks
from .tree import Inode, State

VERSION = 2
_HEADERS = {version: b'{"format":"jupyter-sandbox undo","v":%d}\n' % version for version in (1, VERSION)}
HEADER = _HEADERS[VERSION]
# About a million changed names. Undo reads a journal whole, so this bounds its memory too.
MAX_JOURNAL = 256 * 1024 * 1024

Record = tuple[Any, ...]

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encoded(records: Iterable[Record]) -> bytes:
    return "".join([_encode(record) + "\n" for record in records]).encode()


def mount_store(store: Path, path: str) -> Path:
    """A writable mount has a store of its own, inside the kernel's."""
    return store / "mounts" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def mount_stores(store: Path) -> list[Path]:
    return sorted(each.parent for each in store.glob("mounts/*/journal"))


def positions(store: Path) -> dict[str, int]:
    """The length of each of a kernel's journals, by the path of its store within the kernel's."""
    stores = filter(exists, (store, *mount_stores(store)))
    return {str(each.relative_to(store)): (each / "journal").stat().st_size for each in stores}


def exists(store: Path) -> bool:
    """Whether anything was ever recorded. Raises if the store cannot be examined."""
    try:
        (store / "journal").stat()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise SandboxError(f"The undo store {store} cannot be opened: {error.strerror}.") from None
    return True


def read(store: Path, start: int = 0) -> Iterator[tuple[list[Any], int]]:
    """Each whole record from the offset ``start`` on, with the offset of its end."""
    path = store / "journal"
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise SandboxError(f"{path} belongs to another user. Run this as that user.")
        header = file.read(len(HEADER))
        if not any(known.startswith(header) for known in _HEADERS.values()):
            raise SandboxError(
                f"{path} is not an undo journal that this release can read. "
                "If a later release of jupyter-sandbox wrote it, upgrade."
            )
        offset = file.seek(max(start, len(HEADER)))
        for line in file:
            if not line.endswith(b"\n"):
                return
            try:
                record = json.loads(line.decode())
            except ValueError:
                record = None
            if not isinstance(record, list) or not record:
                raise SandboxError(f"{path} is damaged at byte {offset}, so nothing can be undone from it.")
            offset += len(line)
            yield record, offset


class Journal:
    """Appends to a journal. ``size``, ``kept`` and ``cell`` are up to date only while the lock is held."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._fd = os.open(store / "journal", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self.forks = Forks(store)
        self.size = 0
        self.kept = 0  # bytes of originals
        self.elsewhere = 0  # bytes in the kernel's other stores, which count towards the same limit
        self.cell = 1  # the last cell that changed anything
        # These two spare this process repeated work, and are not read back from the journal.
        self.copied: set[Inode] = set()  # the larger files that it has kept whole
        self.last_index: State | None = None  # of its last `index` record

    def close(self) -> None:
        os.close(self._fd)

    @property
    def is_current(self) -> bool:
        """Whether the header allows the records of this release."""
        return os.pread(self._fd, len(HEADER), 0) == HEADER

    def upgrade(self) -> None:
        if not self.is_current:
            with open(f"/proc/self/fd/{self._fd}", "r+b") as file:  # Our own descriptor can only append.
                file.write(HEADER)

    def lock(self, wait: float) -> bool:
        """Take the lock, or raise TimeoutError. Returns whether another process has written meanwhile."""
        if not locks.acquire(self._fd, timeout=wait):
            raise TimeoutError(errno.EBUSY, "an undo is still running")
        try:
            return self._catch_up()
        except BaseException:
            self.unlock()
            raise

    def is_unchanged(self) -> bool:
        """Whether no other process holds the lock or has written since we did. It does not wait."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(self._fd, fcntl.LOCK_UN)
            status = os.fstat(self._fd)
        except OSError:
            return False
        return status.st_size == self.size and status.st_nlink > 0

    def unlock(self) -> None:
        locks.release(self._fd)

    def _catch_up(self) -> bool:
        status = os.fstat(self._fd)
        if not status.st_nlink or status.st_size < self.size:
            raise OSError(errno.ESTALE, f"the journal in {self._store} was removed; restart the kernel")
        if status.st_size == self.size != 0:
            return False
        for record, end in read(self._store, self.size):
            self.size = end
            if record[0] == "kept":
                self.kept += record[3]
            elif record[0] == "range" and record[5] is not None:
                self.kept += record[4] - record[3]
            elif record[0] == "step" and record[1] == "cell":
                self.cell = record[2]
        os.ftruncate(self._fd, self.size)
        if not self.size:
            self.append(HEADER)
        return True

    def append(self, data: bytes) -> None:
        """Write all of ``data`` or none."""
        try:
            rest = data
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError:
            os.ftruncate(self._fd, self.size)
            raise
        self.size += len(data)
