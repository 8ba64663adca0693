"""Checksums: they tell whether a file whose change time has moved is still the same file.

Adding or removing a hard link moves a file's change time, and uv and conda link the same files into many
environments. Only the contents can tell that from a write whose modification time was put back. They are read
once for each such change: a file that turns out to be the same gets a new stamp.
"""

import hashlib
import logging
import os
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ..system.atomic import write_file
from ..system.logs import ignoring
from . import stamps

_log = logging.getLogger(__name__)

_FORMAT = 1
_UNSETTLED = -1  # In place of a change time that the next write might leave as it is. It matches no file.

_Stored = tuple[int, list[tuple[bytes, stamps.Stamp, str | None]]]  # Bytes, as a path may not be UTF-8.


@dataclass
class Watched:
    """Paths as they once were. Each has a stamp, and each regular file that can be read has a checksum."""

    stamps: "stamps.Stamps" = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)

    @classmethod
    def take(cls, paths: Iterable[str], known: "Watched | None" = None) -> "Watched":
        """Read each file, unless ``known`` has its checksum under the stamp that it has now."""
        watched, known = cls(), known or cls()
        for path in dict.fromkeys(paths):
            # The stamp comes first, so that a write during the reading makes it out of date.
            stamp = stamps.of(path)
            settled = _settled(stamp)
            checksum = known.checksums.get(path) if known.stamps.get(path) == stamp else None
            if checksum := checksum or _checksum(path):
                watched.stamps[path], watched.checksums[path] = settled, checksum
            else:
                watched.stamps[path] = stamp
        return watched

    @classmethod
    def load(cls, file: Path) -> "Watched | None":
        """None if the file is missing or damaged."""
        try:
            return cls.decode(file.read_bytes())
        except OSError:
            return None

    @classmethod
    def decode(cls, data: bytes) -> "Watched | None":
        try:
            version, rows = msgspec.msgpack.decode(data, type=_Stored)
        except msgspec.DecodeError:
            return None
        watched = cls()
        for name, stamp, checksum in rows:
            watched.stamps[path := os.fsdecode(name)] = stamp
            if checksum:
                watched.checksums[path] = checksum
        return watched if version == _FORMAT else None

    def save(self, file: Path) -> None:
        write_file(file, self.encode())

    def encode(self) -> bytes:
        rows = [(os.fsencode(path), stamp, self.checksums.get(path)) for path, stamp in self.stamps.items()]
        return msgspec.msgpack.encode((_FORMAT, rows))

    def __or__(self, other: "Watched") -> "Watched":
        ours = {path: checksum for path, checksum in self.checksums.items() if path not in other.stamps}
        return Watched(self.stamps | other.stamps, ours | other.checksums)

    def first_change(self, save_to: Path | None = None) -> str | None:
        """A path that is no longer as it was, if there is one. New stamps are kept, also in ``save_to``."""
        renewed: stamps.Stamps = {}
        for path, old in self.stamps.items():
            if (new := stamps.of(path)) == old:
                continue
            if not (old and new and old[:2] == new[:2] and path in self.checksums):
                return path
            renewed[path] = _settled(new)
        if changed := next((path for path in renewed if _checksum(path) != self.checksums[path]), None):
            return changed
        self.stamps = self.stamps | renewed
        if renewed and save_to:
            with ignoring(_log, "save the renewed stamps", OSError):  # The next check reads the files again.
                self.save(save_to)
        return None


def _settled(stamp: stamps.Stamp) -> stamps.Stamp:
    """Two changes within one tick of the file system's clock get the same time, so a recent one is unsafe."""
    if not stamp:
        return None
    inode, size, changed = stamp
    return (inode, size, _UNSETTLED) if abs(time.time_ns() - changed) <= stamps.tick_of(changed) else stamp


def _checksum(path: str) -> str | None:
    """It covers the contents, and all of the status that a new hard link leaves as it is."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            digest = hashlib.blake2b(digest_size=16)
            while data := os.read(file.fileno(), 1 << 16):
                digest.update(data)
            status = os.fstat(file.fileno())
    except OSError:
        return None
    facts = status.st_ino, status.st_mtime_ns, status.st_mode, status.st_uid, status.st_gid
    digest.update(repr(facts).encode())
    return digest.hexdigest()
