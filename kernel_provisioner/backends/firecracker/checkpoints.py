"""Saves a microVM that goes on running.

A full snapshot writes all of the guest's memory, which by default is half of the machine's. So a sandbox
has a *working copy* of the memory file that it was restored from, made at its first save, and Firecracker
writes into that only the pages that have changed since the last one. If such a write fails, Firecracker
keeps those pages marked for the next.
"""

import errno
import mmap
import os
from pathlib import Path

from ...errors import SandboxError
from ...storage.scratch_disk import copy_sparse
from ...system.paths import private_directory, remove_tree
from .vmm import SAVED, Vmm

_STATE, _MEMORY = SAVED


class Saver:
    """``base`` is the memory file that the guest has mapped, which is never written to."""

    def __init__(self, vmm: Vmm, base: Path, folder: Path) -> None:
        self._vmm = vmm
        self._folder = folder
        remove_tree(folder)
        private_directory(folder)
        self._base = open(base, "rb", buffering=0)  # noqa: SIM115
        self._copy = open(folder / _MEMORY, "xb", buffering=0)  # noqa: SIM115
        self._is_damaged = mmap.mmap(-1, 1)  # It is shared with the forked children that save.

    def descriptors(self) -> list[int]:
        return [self._base.fileno(), self._copy.fileno()]

    def save(self, target: Path) -> None:
        """The files in ``target`` are further names of the working ones, and change at the next save."""
        if self._is_damaged[0]:
            raise SandboxError("the disk lost part of an earlier save. Restart the kernel to save it again")
        base, copy = self.descriptors()
        if os.fstat(copy).st_size != os.fstat(base).st_size:
            copy_sparse(base, copy)
        (self._folder / _STATE).touch(0o600)
        self._vmm.save_running(*(self._vmm.lend(self._folder / name, name) for name in SAVED))
        for name in SAVED:
            try:
                os.link(self._folder / name, target / name)
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EPERM):
                    raise
                with open(self._folder / name, "rb") as old, open(target / name, "xb") as new:
                    copy_sparse(old.fileno(), new.fileno())

    def check(self) -> None:
        """Call after each save, even one that failed. Pages that the disk has lost are not written again."""
        try:
            os.fsync(self._copy.fileno())
        except OSError:
            self._is_damaged[0] = 1
