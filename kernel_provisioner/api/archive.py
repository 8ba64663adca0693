"""A file or a folder as a stream of frames. ``guest/kernel/transfer.py`` is the other side.

A frame is a kind, a four-byte length and a body of up to ``MAX_FRAME`` bytes. ``D`` (folder), ``F`` (file),
``X`` (executable file), ``L`` (link) and ``S`` (anything else) hold a path from the top, which is empty for
the first. A link adds a null byte and its target. ``B`` is a block of the last file, and ``E`` is the end.

The guest's frames are hostile. ``Unpacker`` makes only new names in a new folder, follows no link, and moves
the result into place when it is whole. Each function here blocks.
"""

import errno
import os
import stat
import struct
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from ..policy import show_size
from ..system.paths import remove_tree
from ..undo.tree import TEMPORARY
from .calls import BadAnswer
from .results import Transfer

HEAD = struct.Struct("!cI")
MAX_FRAME = 1 << 18
MAX_PATH = 4096  # Bytes of a path, or of a link's target.
MAX_DEPTH = 128
MAX_SKIPPED = 1000  # Names that are listed.
ENTRY = 4096  # What each name in a folder counts toward the size, so that empty files are bounded too.
RESERVE = 256 << 20  # Bytes of the host's disk that a download leaves free.

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_LOOK = 16 << 20  # Bytes between looks at the free space.
_TOP = b"top"

Frame = tuple[bytes, bytes]


class Tally:
    def __init__(self) -> None:
        self.files = self.size = 0
        self.skipped: list[str] = []

    def count(self, kind: bytes, body: bytes) -> None:
        self.files += kind in (b"F", b"X")
        self.size += len(body) if kind == b"B" else 0
        if kind == b"S" and len(self.skipped) < MAX_SKIPPED:
            self.skipped.append(os.fsdecode(body))

    def result(self, cell: int | None) -> Transfer:
        return Transfer(self.files, self.size, self.skipped, cell)


# From the host


def frames_of_file(file: IO[bytes], kind: bytes = b"F", name: str = "") -> Generator[Frame, None, None]:
    data = file.read(MAX_FRAME)  # A source that cannot be read must not empty the file in the sandbox.
    if not isinstance(data, bytes):
        raise TypeError("source must be open in binary mode.")
    yield kind, os.fsencode(name)
    while data:
        yield b"B", data
        data = file.read(MAX_FRAME)


def frames_of_path(path: str) -> Generator[Frame, None, None]:
    """No link but ``path`` itself is followed, even if the sandbox changes the folder meanwhile."""
    yield from _frames_of(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "", path)


def _frames_of(fd: int, name: str, top: str) -> Iterator[Frame]:
    try:
        mode = (status := os.fstat(fd)).st_mode
        if stat.S_ISREG(mode):
            with open(fd, "rb", buffering=0, closefd=False) as file:
                yield from frames_of_file(file, b"X" if mode & stat.S_IXUSR else b"F", name)
                if max(file.tell(), os.fstat(fd).st_size) < status.st_size:
                    where = os.path.join(top, name) if name else top
                    raise OSError(errno.ESTALE, "It was cut short while it was being read", where)
            return
        if not stat.S_ISDIR(mode):
            raise OSError(errno.EINVAL, "Not a regular file or a folder", os.path.join(top, name))
        if name.count("/") >= MAX_DEPTH:
            raise OSError(errno.ELOOP, f"Folders lie more than {MAX_DEPTH} deep", top)
        yield b"D", os.fsencode(name)
        for each in sorted(os.listdir(fd)):
            inner, mode = os.path.join(name, each), os.lstat(each, dir_fd=fd).st_mode
            if stat.S_ISLNK(mode):
                yield b"L", os.fsencode(f"{inner}\0{os.readlink(each, dir_fd=fd)}")
            elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
                flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
                yield from _frames_of(os.open(each, flags, dir_fd=fd), inner, top)
            else:
                yield b"S", os.fsencode(inner)
    finally:
        os.close(fd)


# From the guest


class Receiver:
    """Takes one file's frames into a file that is open."""

    def __init__(self, file: IO[bytes] | None, max_size: int, path: str) -> None:
        self.tally = Tally()
        self._file, self.max_size, self._path = file, max_size, path
        self._used = 0
        self._begun = False

    def take(self, kind: bytes, body: bytes) -> None:
        if kind == b"B" and self._begun and self._file is not None and body:
            self._charge(len(body))
            left = memoryview(body)
            while left:  # A file without a buffer may take only a part.
                written = self._file.write(left.tobytes())
                left = left[written if isinstance(written, int) else len(left) :]
        else:
            kind, body = self._entry(kind, body)
            self._begun = True
        self.tally.count(kind, body)

    def _entry(self, kind: bytes, body: bytes) -> Frame:
        if self._begun or kind not in (b"F", b"X") or body:
            raise BadAnswer
        return kind, body

    def _charge(self, size: int) -> None:
        self._used += size
        if self._used > self.max_size:
            text = f"It is larger than max_size, which is {show_size(self.max_size)}"
            raise OSError(errno.EFBIG, text, self._path)

    def finish(self) -> None:
        """The stream has ended as it should, and the cell has succeeded."""
        if not self._begun:
            raise BadAnswer

    def close(self) -> None:
        """Remove all that ``finish`` has not moved into place."""


class Unpacker(Receiver):
    """Takes a file or a folder. A file replaces a file, and a folder only an empty folder."""

    def __init__(self, destination: str, max_size: int, path: str) -> None:
        super().__init__(None, max_size, path)
        self._destination = Path(os.path.realpath(destination))
        if self._destination.is_dir() and any(self._destination.iterdir()):
            text = "destination is a folder with something in it. Name the file or the new folder to make"
            raise FileExistsError(errno.EEXIST, text, destination)
        if self._destination.exists() and not (self._destination.is_dir() or self._destination.is_file()):
            raise OSError(errno.EINVAL, "destination is not a regular file. Open it yourself", destination)
        self._destination.parent.mkdir(parents=True, exist_ok=True)
        self._looked = -_LOOK
        with ExitStack() as made:
            self._parent = os.open(self._destination.parent, _FOLDER)
            made.callback(os.close, self._parent)
            # The destination may be in a project. This prefix hides the folder from every sandbox there.
            folder = Path(tempfile.mkdtemp(prefix=TEMPORARY, dir=f"/proc/self/fd/{self._parent}"))
            made.callback(remove_tree, Path(f"/proc/{os.getpid()}/fd/{self._parent}", folder.name))
            self._staging = os.open(folder.name, _FOLDER, dir_fd=self._parent)
            made.callback(os.close, self._staging)
            made.callback(self._close_file)
            self._made = made.pop_all()

    def _entry(self, kind: bytes, body: bytes) -> Frame:
        self._close_file()
        path, _, target = body.partition(b"\0") if kind == b"L" else (body, b"", b"")
        names = path.split(b"/") if path else []
        if (
            kind not in ((b"D", b"F", b"X", b"L", b"S") if self._begun else (b"D", b"F", b"X"))
            or bool(names) != self._begun
            or any(name in (b"", b".", b"..") or b"\0" in name for name in names)
        ):
            raise BadAnswer
        if len(path) > MAX_PATH or len(names) > MAX_DEPTH:
            text = f"A path in it is over {MAX_PATH} bytes long or {MAX_DEPTH} folders deep"
            raise OSError(errno.ENAMETOOLONG, text, self._path)
        self._charge(ENTRY if names else 0)
        if kind == b"S" or (kind == b"L" and not _stays_inside(target, len(names) - 1)):
            return b"S", path
        *folders, name = _TOP, *names
        with self._beneath(folders) as parent:
            if kind == b"D":
                os.mkdir(name, dir_fd=parent)
            elif kind == b"L":
                os.symlink(target, name, dir_fd=parent)
            else:
                flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777 if kind == b"X" else 0o666
                self._file = os.fdopen(os.open(name, flags, mode, dir_fd=parent), "wb")
        return kind, body

    @contextmanager
    def _beneath(self, folders: list[bytes]) -> Iterator[int]:
        fd = os.dup(self._staging)
        try:
            for name in folders:
                outer, fd = fd, os.open(name, _FOLDER, dir_fd=fd)
                os.close(outer)
            yield fd
        finally:
            os.close(fd)

    def _charge(self, size: int) -> None:
        super()._charge(size)
        if self._used - self._looked >= _LOOK and self._used > _LOOK:
            self._looked, disk = self._used, os.fstatvfs(self._staging)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < RESERVE:
                text = f"A download leaves {show_size(RESERVE)} of the disk free"
                raise OSError(errno.ENOSPC, text, str(self._destination))

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def finish(self) -> None:
        super().finish()
        self._close_file()
        try:
            os.rename(_TOP, self._destination.name, src_dir_fd=self._staging, dst_dir_fd=self._parent)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._destination)) from None

    def close(self) -> None:
        self._made.close()


def _stays_inside(target: bytes, depth: int) -> bool:
    """A link may go up by real folders and then only down. After another link, ``..`` could lead anywhere."""
    names = [name for name in target.removesuffix(b"/").split(b"/") if name != b"."]
    up = names.count(b"..")
    is_relative = len(target) < MAX_PATH and all(names) and b"\0" not in target
    return is_relative and up <= depth and names[:up] == [b".."] * up
