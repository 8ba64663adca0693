"""A sandbox's scratch disk: a sparse file that holds an empty ext4 file system of the size of ``disk``."""

import errno
import os
import shutil
import subprocess
from pathlib import Path

from ..errors import SandboxError
from ..system.atomic import replacing
from ..system.locks import locked

NAME = "scratch.disk"

_FORMAT = 1
_MIB = 1 << 20
_UNLIMITED = 256 << 30  # The size when `disk` is off. Only what is written takes room.
_MAX_SIZE = 4 << 40
# These options keep the empty disk tiny: no space reserved for root or for resizing, no backup superblocks,
# and nothing zeroed in advance.
_OPTIONS = (
    *("-q", "-F", "-t", "ext4", "-b", "4096", "-i", "8192", "-I", "256", "-m", "0"),
    *("-O", "sparse_super2,^resize_inode"),
    *("-E", "lazy_itable_init,lazy_journal_init,nodiscard,num_backup_sb=0,root_owner=0:0"),
)


def find_mke2fs() -> str:
    if found := shutil.which("mke2fs", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"):
        return found
    raise SandboxError("A microVM's scratch disk is made by mke2fs. Install the package e2fsprogs.")


def _size(limit: int | None) -> int:
    return _UNLIMITED if limit is None else min(max(limit // _MIB, 1) * _MIB, _MAX_SIZE)


def fits(disk: Path, limit: int | None) -> bool:
    return limit is None or disk.stat().st_size <= _size(limit)


def provide(folder: Path, limit: int | None, state: Path) -> Path:
    """Return the scratch disk in ``folder``. It is created unless the kernel had one before a restart."""
    disk = folder / NAME
    if not disk.exists():
        with (
            replacing(disk, draft=folder / "draft") as draft,
            open(_empty_disk(_size(limit), state), "rb") as old,
            open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as new,
        ):
            copy_sparse(old.fileno(), new.fileno())
    elif not fits(disk, limit):
        raise SandboxError(
            "`disk` is now smaller than this kernel's scratch disk, which a restart keeps. "
            "Shut the kernel down and start it again."
        )
    return disk


def _empty_disk(size: int, state: Path) -> Path:
    """Return a cached, empty disk of this size. Copying it is faster than formatting a new one."""
    disk = state / "images" / f"scratch-{_FORMAT}-{size}.ext4"
    with locked(disk.with_name("scratch.lock")):
        if not disk.exists():
            with replacing(disk, draft=disk.with_name("scratch.draft")) as draft:
                with open(draft, "wb") as file:
                    file.truncate(size)
                made = subprocess.run([find_mke2fs(), *_OPTIONS, draft], capture_output=True, text=True)
                if made.returncode:
                    raise SandboxError(f"The scratch disk cannot be made: {made.stderr.strip()}")
    return disk


def copy_sparse(old: int, new: int) -> None:
    """Make the file ``new`` like ``old``, with holes for its zeros. It has its full size only at the end."""
    os.ftruncate(new, 0)
    position = 0
    try:
        while True:
            position = os.lseek(old, position, os.SEEK_DATA)
            data = os.pread(old, min(os.lseek(old, position, os.SEEK_HOLE) - position, _MIB), position)
            position += os.pwrite(new, data, position) if data != bytes(len(data)) else len(data)
    except OSError as error:
        if error.errno != errno.ENXIO:  # No more data.
            raise
    os.ftruncate(new, os.fstat(old).st_size)
