"""Reads the state of names in the project, and opens them without following symbolic links."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ..system.symlinks import relative

ROOT = "."
# The prefix of undo's temporary files in the project. The files gate hides them from the guest.
TEMPORARY = ".jupyter-sandbox-undo-"

_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
# With O_NONBLOCK, a FIFO that took a file's place cannot stall us.
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)

Inode = tuple[int, int]
Identity = tuple[Inode, int, int, int]
Stamp = tuple[int, int]  # a file's size and modification time


class State(NamedTuple):
    """The metadata of a name, without a file's contents. A name that does not exist has ``None``."""

    mode: int
    device: int  # 0 on the project's own filesystem, whose number may change with a reboot
    number: int
    links: int
    size: int
    mtime: int
    ctime: int
    uid: int  # -1 for our own user, so that it is the same inside and outside a user namespace
    gid: int
    target: str  # of a symbolic link

    @property
    def inode(self) -> Inode:
        return self.device, self.number

    @property
    def identity(self) -> Identity:
        """Equal for two hard links to one file. The inode number alone is not enough, as it can be reused."""
        return self.inode, self.mode, self.size, self.mtime

    @property
    def stamp(self) -> Stamp:
        return self.size, self.mtime

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


def alike(one: State | None, other: State | None) -> bool:
    """Whether two states agree in all that undo restores, contents aside."""
    if one is None or other is None:
        return one is other
    if one.is_file:
        return (one.mode, one.size, one.mtime) == (other.mode, other.size, other.mtime)
    return (one.mode, one.target) == (other.mode, other.target)


def untouched(one: State | None, other: State | None) -> bool:
    """Whether nobody has changed a name between two looks at it."""
    if one is None or other is None or not one.is_file:
        return alike(one, other)
    # ctime cannot be set back, but it also changes when a hard link to the file is added or removed, and when
    # we make an unreadable file readable for a moment. It is not compared in those cases.
    by_ctime = one.links == other.links == 1 and one.mode & stat.S_IRUSR
    return alike(one, other) and one.inode == other.inode and (not by_ctime or one.ctime == other.ctime)


def checked_path(path: str | os.PathLike[str]) -> str:
    """Return ``path`` as text. Raises ValueError unless it is a normalised path inside the project."""
    text = os.fspath(path) or ROOT
    if text != ROOT and ("\0" in text or not {"", ".", ".."}.isdisjoint(text.split("/"))):
        raise ValueError(f"{text!r} is not a plain path inside the project")
    return text


def parent(path: str) -> str:
    return path.rpartition("/")[0] or ROOT


def child(folder: str, name: str) -> str:
    return name if folder == ROOT else f"{folder}/{name}"


def ancestors(path: str) -> Iterator[str]:
    """The folders above ``path``, nearest first, ending with the root."""
    while path != ROOT:
        path = parent(path)
        yield path


def by_descriptor(fd: int) -> str:
    """A path to the file that ``fd`` has open, for system calls that do not accept an O_PATH descriptor."""
    return f"/proc/self/fd/{fd}"


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def with_permissions(fd: int, bits: int) -> Iterator[None]:
    """Add permission bits to a file or folder of ours for a moment, so that `chmod 0` cannot block undo."""
    status = os.fstat(fd)
    if status.st_uid != os.geteuid() or status.st_mode & bits == bits:
        yield
        return
    os.chmod(by_descriptor(fd), stat.S_IMODE(status.st_mode) | bits)
    try:
        yield
    finally:
        os.chmod(by_descriptor(fd), stat.S_IMODE(status.st_mode))


def reopen(fd: int, writing: bool = False) -> int:
    """Open the regular file that ``fd`` holds."""
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise OSError(errno.ESTALE, "it is no longer a file")
    flags = _READ & ~os.O_NOFOLLOW | os.O_RDWR * writing
    try:
        return os.open(by_descriptor(fd), flags)
    except PermissionError:
        with with_permissions(fd, stat.S_IRUSR | stat.S_IWUSR * writing):
            return os.open(by_descriptor(fd), flags)


def _enter(folder: int, name: str, flags: int) -> int:
    try:
        return os.open(name, flags, dir_fd=folder)
    except PermissionError:
        with with_permissions(folder, stat.S_IXUSR):
            return os.open(name, flags, dir_fd=folder)


class Tree:
    """A folder, reached one component at a time with O_NOFOLLOW. Paths must have passed ``checked_path``."""

    def __init__(self, real_path: str, root: int | None = None) -> None:
        """If ``root`` is given, the folder is the one that it holds, wherever that is now."""
        self.path = real_path
        if root is None:
            self._root = os.open("/", _FOLDER)
            with closing(self._root):
                self._root = self._open(real_path.strip("/") or ROOT, _FOLDER)
        else:
            self._root = os.dup(root)
        status = os.fstat(self._root)
        self._device, self.number = status.st_dev, status.st_ino
        self._owner = os.geteuid(), os.getegid()

    @classmethod
    def own(cls, folder: Path) -> "Tree":
        """A folder in the state directory, which the service's client may reach only by a descriptor."""
        with closing(os.open(folder, os.O_PATH | os.O_DIRECTORY)) as fd:
            return cls(os.readlink(by_descriptor(fd)), fd)

    @classmethod
    def of_store(cls, store: Path, real_path: str) -> "Tree":
        """The folder that a store's journal names. For a staged kernel's cells, it lies beside the store."""
        layer = next((each for each in store.parents if each.parent.name == "staged"), None)
        if layer and (inside := relative(real_path, os.path.realpath(layer / "view"))):
            return cls.own(layer / "view" / inside)
        return cls(real_path)

    def whereabouts(self) -> str:
        """The folder's path now, which differs from ``path`` once it has been renamed."""
        return os.readlink(by_descriptor(self._root))

    def close(self) -> None:
        os.close(self._root)

    def _open(self, path: str, flags: int) -> int:
        if path == ROOT:
            return os.dup(self._root)
        *folders, name = path.split("/")
        fd = self._root
        try:
            for folder in folders:
                above, fd = fd, _enter(fd, folder, _FOLDER)
                if above != self._root:
                    os.close(above)
            return _enter(fd, name, flags)
        finally:
            if fd != self._root:
                os.close(fd)

    def state(self, path: str) -> State | None:
        try:
            fd = self._open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        try:
            return self.state_of(fd)
        finally:
            os.close(fd)

    def real_inode(self, state: State | None) -> Inode | None:
        """The device and the number, as ``os.stat`` gives them."""
        return state and (state.device or self._device, state.number)

    def state_of(self, fd: int) -> State:
        return self.state_from(os.fstat(fd), fd)

    def state_from(self, status: os.stat_result, fd: int | None = None) -> State:
        """``fd`` is needed only to read the target of a symbolic link."""
        return State(
            status.st_mode,
            0 if status.st_dev == self._device else status.st_dev,
            status.st_ino,
            status.st_nlink,
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
            -1 if status.st_uid == self._owner[0] else status.st_uid,
            -1 if status.st_gid == self._owner[1] else status.st_gid,
            os.readlink("", dir_fd=fd) if fd is not None and stat.S_ISLNK(status.st_mode) else "",
        )

    @contextmanager
    def held(self, path: str, expected: State) -> Iterator[int]:
        """An O_PATH descriptor of ``path``, which must still be the inode that was seen there."""
        with closing(self._open(path, os.O_PATH | os.O_NOFOLLOW)) as fd:
            found = self.state_of(fd)
            if (found.inode, stat.S_IFMT(found.mode)) != (expected.inode, stat.S_IFMT(expected.mode)):
                raise OSError(errno.ESTALE, "it was replaced meanwhile")
            yield fd

    @contextmanager
    def reading(self, path: str, expected: State) -> Iterator[int]:
        with self.held(path, expected) as held, closing(reopen(held)) as fd:
            yield fd

    @contextmanager
    def at(self, path: str) -> Iterator[tuple[int, str]]:
        """The folder that holds ``path``, and its name there."""
        with closing(self._open(parent(path), _FOLDER)) as fd:
            yield fd, path.rpartition("/")[2]

    def names(self, folder: str) -> list[str]:
        with ExitStack() as stack:
            fd = stack.enter_context(closing(self._open(folder, _FOLDER)))
            try:
                return os.listdir(by_descriptor(fd))
            except PermissionError:
                stack.enter_context(with_permissions(fd, stat.S_IRUSR))
                return os.listdir(by_descriptor(fd))

    def walk(self, top: str, *, strict: bool = True) -> Iterator[tuple[str, State]]:
        """Yield every name beneath ``top``. Unless ``strict``, folders that we may not read are skipped."""
        folders = [top]
        while folders:
            folder = folders.pop()
            try:
                for name in self.names(folder):
                    path = child(folder, name)
                    if state := self.state(path):
                        yield path, state
                        if state.is_folder:
                            folders.append(path)
            except OSError as error:
                if error.errno not in _ABSENT and (strict or error.errno != errno.EACCES):
                    raise
