"""Adds checkpoints to a store, reads them back, and keeps the store within its size."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ..protocol.checkpoints import Checkpoint, GateTables
from ..system import locks
from ..system.atomic import write_file
from ..system.paths import private_directory
from . import pages
from .index import INDEX, Index, Listed, read_index
from .pages import Blob, Damaged
from .trees import Entry

MAX_AUTOMATIC = 50
SPARE_DISK = 512 << 20  # Bytes that checkpoints leave free on their disk.


class Manifest(Struct):
    image: dict[str, Blob]  # The backend's files.
    trees: dict[str, list[Entry]]
    environment: bytes  # A checksums file: what the guest has loaded of the host's files.
    key: str  # It covers the runtime, the processor, the image and the sandbox's shape.
    shares: list[bytes]  # Where the guest has the shares, in their order.
    tables: bytes  # ``GateTables``, as JSON.
    opened: list[bytes] = []  # The project's files that the guest has open. A restore needs them.

    def blobs(self) -> Iterator[Blob]:
        yield from self.image.values()
        yield from (each.blob for entries in self.trees.values() for each in entries if each.blob)

    @property
    def gate_tables(self) -> GateTables:
        return msgspec.json.decode(self.tables, type=GateTables)


class Store:
    """Only a kernel's own warden changes its store, one job at a time. Others may read it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.packs = folder, folder / "packs"
        self._manifests = folder / "manifests"

    def create(self) -> None:
        for each in (self.packs, self._manifests):
            private_directory(each)

    @contextmanager
    def reading(self) -> Iterator[Index]:
        """Nothing is removed while this lasts."""
        with self._locked(shared=True):
            yield read_index(self.folder)

    @contextmanager
    def changing(self) -> Iterator[Index]:
        """The index is saved if the block succeeds. Then what it no longer names is removed."""
        with self._locked(shared=False):
            index = read_index(self.folder)
            yield index
            self._write(index)
            if self.has_leftovers():
                self._sweep(index)

    def has_leftovers(self) -> bool:
        """Whether a checkpoint that was dropped, or never finished, may still take space."""
        listed = {each.id for each in read_index(self.folder).checkpoints}
        return any(each.name not in listed for each in self._manifests.iterdir())

    @contextmanager
    def _locked(self, shared: bool) -> Iterator[None]:
        if shared and not self.folder.exists():
            yield
            return
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            locks.acquire(folder, shared=shared)
            yield
        finally:
            os.close(folder)

    def _write(self, index: Index) -> None:
        draft = self.folder / f"{INDEX}.draft"
        write_file(self.folder / INDEX, msgspec.json.encode(index), mode=0o600, draft=draft)

    def manifest(self, listed: Listed) -> Manifest:
        path = self._manifests / listed.checkpoint.id
        data = path.read_bytes() if path.exists() else b""
        if hashlib.sha256(data).hexdigest() != listed.digest:
            raise Damaged(f"{path} has changed since it was written")
        return msgspec.msgpack.decode(data, type=Manifest)

    def size(self) -> int:
        return sum(each.stat().st_blocks * 512 for each in self.folder.glob("[mp]*/*"))

    def free_space(self) -> int:
        return shutil.disk_usage(self.folder).free - SPARE_DISK

    def reserve(self, id: str) -> None:
        """Mark a save as begun. If it is killed, the next change finds this mark and frees its pages."""
        (self._manifests / id).touch(0o600)

    def add(self, index: Index, checkpoint: Checkpoint, manifest: Manifest) -> None:
        data = msgspec.msgpack.encode(manifest)
        (self._manifests / checkpoint.id).write_bytes(data)
        index.listed.append(Listed(checkpoint, hashlib.sha256(data).hexdigest(), index.taken_back))

    def thin(self, index: Index, limit: int | None, spared: set[str | None], needed: int = 0) -> bool:
        """Drop automatic checkpoints until the store fits ``limit`` and the disk has ``needed`` bytes free.

        Returns whether that succeeded. If it cannot, none is dropped. Call it within ``changing``.
        """

        def fits(freed: int = 0) -> bool:
            return (limit is None or self.size() - freed <= limit) and self.free_space() + freed >= needed

        spared = spared | {index.paused}
        kept = [
            each for each in index.listed if not each.checkpoint.automatic or each.checkpoint.id in spared
        ]
        if not fits() and not fits(self.size() - self._size_of(kept)):
            return False
        while not fits() or sum(each.automatic for each in index.checkpoints) > MAX_AUTOMATIC:
            if (dropped := index.least_missed(time.time(), spared)) is None:
                break
            index.remove(dropped)
            self._write(index)
            self._sweep(index)
        return fits()

    def _blobs(self, checkpoints: list[Listed]) -> Iterator[Blob]:
        for listed in checkpoints:
            with suppress(Damaged):  # It can never be restored, so it needs no pages.
                yield from self.manifest(listed).blobs()

    def _size_of(self, checkpoints: list[Listed]) -> int:
        """What the store would take with only these."""
        manifests = sum((self._manifests / each.checkpoint.id).stat().st_size for each in checkpoints)
        return manifests + pages.size_of(self.packs, self._blobs(checkpoints))

    def _sweep(self, index: Index) -> None:
        pages.sweep(self.packs, self._blobs(index.listed))
        for path in self._manifests.iterdir():
            if not index.get(path.name):
                path.unlink()

    def sync(self) -> None:
        """Have the store outlast a power cut."""
        for path in (*self.folder.glob("[mp]*/*"), self.folder / INDEX, *self.folder.glob("*/"), self.folder):
            fd = os.open(path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
