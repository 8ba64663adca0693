"""Stores files page by page, so that what two checkpoints have in common is on the disk once."""

import ctypes
import errno
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_128_digest

from ..errors import SandboxError
from ..system import linux

PAGE = 4096
_HASH = 16  # Bytes. A guest that finds a collision damages only its own checkpoint.
_CHUNK = 256 * PAGE
_ZEROS = xxh3_128_digest(bytes(PAGE))
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE with FALLOC_FL_KEEP_SIZE.
_HASHES = ".hashes"
_PAGE_BITS = 40  # A page's place is one integer: the pack's number above these bits, and the page in them.
_PAGE_MASK = (1 << _PAGE_BITS) - 1

Extent = tuple[int, int, int, int]  # The first page in the file, the pack, the first page there, the count.


class Blob(Struct, array_like=True, frozen=True):
    """A page that no extent covers holds zeros."""

    size: int
    extents: list[Extent]


class Damaged(SandboxError):
    pass


def _hashes(pages: memoryview) -> list[bytes]:
    return [xxh3_128_digest(pages[at : at + PAGE]) for at in range(0, len(pages), PAGE)]


def _data(fd: int, size: int, buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Each piece of a file that is no hole, with its first page. The last page is padded with zeros."""
    at = 0
    while at < size:
        try:
            at = os.lseek(fd, at, os.SEEK_DATA) // PAGE * PAGE
            end = min(size, os.lseek(fd, min(at + PAGE, size) - 1, os.SEEK_HOLE))
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = max(end, min(size, at + PAGE))
        while at < end:
            wanted = min(_CHUNK, size - at, -(-(end - at) // PAGE) * PAGE)
            count, whole = os.preadv(fd, [buffer[:wanted]], at), -(-wanted // PAGE) * PAGE
            buffer[count:whole] = bytes(whole - count)
            yield at // PAGE, buffer[:whole]
            at += whole


def _write_all(fd: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(fd, data, offset)
        data, offset = data[count:], offset + count


class PackWriter:
    """Adds files to the packs in ``folder``, without the pages that the ``known`` blobs have.

    ``room`` is the most bytes that it may add. Past that it raises OSError with EDQUOT.
    """

    def __init__(self, folder: Path, known: Iterable[Blob], room: int | None) -> None:
        self.added = 0
        self._folder, self._room = folder, room
        self._buffer = memoryview(bytearray(_CHUNK))
        self._places: dict[bytes, int] = {}
        self._new: list[bytes] = []
        self._pack = self._unused_number()
        self._fd = os.open(folder / str(self._pack), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        hashes: dict[int, bytes] = {}
        for _, pack, first, count in (extent for blob in known for extent in blob.extents):
            if pack not in hashes:
                hashes[pack] = (folder / f"{pack}{_HASHES}").read_bytes()
            own, base = hashes[pack], pack << _PAGE_BITS
            for page in range(first, first + count):
                self._places[own[page * _HASH : (page + 1) * _HASH]] = base | page

    def _unused_number(self) -> int:
        return 1 + max((int(each.stem) for each in self._folder.iterdir()), default=0)

    def _charge(self, size: int) -> None:
        self.added += size
        if self._room is not None and self.added > self._room:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    def add(self, fd: int) -> Blob:
        size, extents, places, base = os.fstat(fd).st_size, _Extents(), self._places, self._pack << _PAGE_BITS
        for first, piece in _data(fd, size, self._buffer):
            written, fresh = len(self._new), []
            for number, digest in enumerate(_hashes(piece)):
                if digest == _ZEROS:
                    continue
                if (place := places.get(digest)) is None:
                    places[digest] = place = base | len(self._new)
                    self._new.append(digest)
                    fresh.append(piece[number * PAGE : (number + 1) * PAGE])
                extents.add(first + number, place)
            self._charge(len(fresh) * PAGE)
            whole = len(fresh) * PAGE == len(piece)
            _write_all(self._fd, piece if whole else memoryview(b"".join(fresh)), written * PAGE)
        return Blob(size, extents.finish())

    def adopt(self, path: Path) -> Blob:
        """Make a file a pack of its own. That spares copying one whose pages are mostly new."""
        pack, extents = self._unused_number(), _Extents()
        with open(path, "r+b", buffering=0) as file, open(self._folder / f"{pack}{_HASHES}", "wb") as hashes:
            size = os.fstat(file.fileno()).st_size
            for first, piece in _data(file.fileno(), size, self._buffer):
                digests, place = _hashes(piece), pack << _PAGE_BITS | first
                hashes.seek(first * _HASH)
                hashes.write(b"".join(digests))
                if zeros := digests.count(_ZEROS):
                    for number in (number for number, digest in enumerate(digests) if digest != _ZEROS):
                        extents.add(first + number, place + number)
                else:
                    extents.add(first, place, len(digests))
                self._charge((len(digests) - zeros) * PAGE)
            file.truncate(-(-size // PAGE) * PAGE)
        path.chmod(0o600)
        blob = Blob(size, extents.finish())
        _punch_unused(path.rename(self._folder / str(pack)), _used([blob])[pack])
        return blob

    def finish(self) -> None:
        os.close(self._fd)
        (self._folder / f"{self._pack}{_HASHES}").write_bytes(b"".join(self._new))


class _Extents:
    """Joins pages that follow each other both in the file and in a pack."""

    def __init__(self) -> None:
        self._runs: list[list[int]] = []
        self._next = -1, -1

    def add(self, page: int, place: int, count: int = 1) -> None:
        if (page, place) == self._next:
            self._runs[-1][2] += count
        else:
            self._runs.append([page, place, count])
        self._next = page + count, place + count

    def finish(self) -> list[Extent]:
        return [(page, place >> _PAGE_BITS, place & _PAGE_MASK, count) for page, place, count in self._runs]


class PackReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buffer = memoryview(bytearray(_CHUNK))
        self._open: dict[int, tuple[int, bytes]] = {}

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1][0])

    def _pieces(self, blob: Blob) -> Iterator[tuple[int, memoryview]]:
        for page, pack, first, count in blob.extents:
            if pack not in self._open:
                try:
                    hashes = (self._folder / f"{pack}{_HASHES}").read_bytes()
                    self._open[pack] = os.open(self._folder / str(pack), os.O_RDONLY), hashes
                except FileNotFoundError as error:
                    raise Damaged(f"{error.filename} is missing") from None
            fd, hashes = self._open[pack]
            for done in range(0, count, _CHUNK // PAGE):
                start, pages = first + done, min(count - done, _CHUNK // PAGE)
                piece = self._buffer[: os.preadv(fd, [self._buffer[: pages * PAGE]], start * PAGE)]
                expected = hashes[start * _HASH : (start + pages) * _HASH]
                if len(piece) != pages * PAGE or b"".join(_hashes(piece)) != expected:
                    raise Damaged(f"{self._folder / str(pack)} has changed since it was written")
                yield (page + done) * PAGE, piece

    def check(self, blob: Blob) -> None:
        for _ in self._pieces(blob):
            pass

    def write(self, blob: Blob, fd: int) -> None:
        """Fill the empty file ``fd``."""
        for offset, piece in self._pieces(blob):
            _write_all(fd, piece, offset)
        os.ftruncate(fd, blob.size)


def _used(blobs: Iterable[Blob]) -> dict[int, list[list[int]]]:
    """For each pack, the start and end of each run of pages that is in use."""
    runs: defaultdict[int, list[list[int]]] = defaultdict(list)
    for pack, first, count in sorted({extent[1:] for blob in blobs for extent in blob.extents}):
        if (own := runs[pack]) and first <= own[-1][1]:
            own[-1][1] = max(own[-1][1], first + count)
        else:
            own.append([first, first + count])
    return runs


def size_of(folder: Path, blobs: Iterable[Blob]) -> int:
    used = _used(blobs)
    hashes = sum((folder / f"{pack}{_HASHES}").stat().st_size for pack in used)
    return hashes + sum(end - first for runs in used.values() for first, end in runs) * PAGE


def _punch_unused(pack: Path, runs: list[list[int]]) -> None:
    with suppress(OSError), open(pack, "r+b") as file:  # Not every file system can make holes.
        at = 0
        for first, end in [*runs, [pack.stat().st_size // PAGE, 0]]:
            if first > at:
                gap = ctypes.c_int64(at * PAGE), ctypes.c_int64((first - at) * PAGE)
                linux.checked(linux.libc.fallocate(file.fileno(), _PUNCH_HOLE, *gap), "fallocate")
            at = end


def sweep(folder: Path, live: Iterable[Blob]) -> None:
    """Free each page that no blob of ``live`` uses."""
    used = _used(live)
    for path in list(folder.iterdir()):
        if int(path.stem) not in used:
            path.unlink()
        elif not path.suffix:
            _punch_unused(path, used[int(path.stem)])
