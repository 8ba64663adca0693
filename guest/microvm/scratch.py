"""The scratch disk: /tmp, the home and pip's layer. After a restart the new sandbox gets the same disk."""

from __future__ import annotations

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .. import linux
from ..machine import IMAGE, PRIVATE, UID
from .system import MS_NOSUID_NODEV

_DISK = "vdb"
_DISK_TIMEOUT = 60.0  # Seconds for Linux to notice that the host has put a disk in the empty drive.
_FULL = 1 << 18  # Free bytes below which ext4 may refuse a write.
_MS_NOATIME = 0x400
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878


class Scratch:
    root = f"{PRIVATE}/scratch"

    def __init__(self, size: int, folders: list[str], seeded: list[str]) -> None:
        """Each folder lies on the disk at its own path. The ``seeded`` ones start as the image has them."""
        _wait_for_size(size)
        self.size = size
        os.mkdir(self.root)
        # Zeroing the inode tables would only fill the holes of the host's file.
        linux.mount(f"/dev/{_DISK}", self.root, "ext4", MS_NOSUID_NODEV | _MS_NOATIME, "noinit_itable")
        self._descriptor = os.open(self.root, os.O_RDONLY)
        self.binds = [(self.root + folder, folder) for folder in folders]
        for source, folder in self.binds:
            if not os.path.lexists(source):
                _make(source, folder if folder in seeded else None)
        self._unsaved = threading.Event()
        threading.Thread(target=self._keep_saving, daemon=True).start()

    def is_full(self) -> bool:
        status = os.fstatvfs(self._descriptor)
        return status.f_bavail * status.f_frsize < _FULL or not status.f_favail

    def used(self) -> int:
        """The bytes that files take, in whole MiB."""
        status = os.fstatvfs(self._descriptor)
        return (status.f_blocks - status.f_bfree) * status.f_frsize >> 20 << 20

    def save(self) -> None:
        linux.libc.syncfs(self._descriptor)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Write everything out, and then nothing, so that the host's copy of the disk matches the memory."""
        fcntl.ioctl(self._descriptor, _FIFREEZE, 0)
        try:
            yield
        finally:
            fcntl.ioctl(self._descriptor, _FITHAW, 0)

    def save_soon(self) -> None:
        """Sync in the background, so that what earlier cells wrote survives if the sandbox is killed."""
        self._unsaved.set()

    def _keep_saving(self) -> None:
        while self._unsaved.wait():
            self._unsaved.clear()
            self.save()


def _wait_for_size(size: int) -> None:
    deadline = time.monotonic() + _DISK_TIMEOUT
    while time.monotonic() < deadline:
        with open(f"/sys/block/{_DISK}/size") as file:
            if int(file.read()) * 512 == size:
                return
        time.sleep(0.001)
    raise TimeoutError("the scratch disk did not appear")


def _make(folder: str, seed: str | None) -> None:
    if seed:
        shutil.copytree(IMAGE + seed, folder, symlinks=True, copy_function=shutil.copy)
    else:
        os.makedirs(folder)
    for parent, folders, names in os.walk(folder):
        for name in (".", *folders, *names):
            os.lchown(f"{parent}/{name}", UID, UID)
