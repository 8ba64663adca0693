"""What an init does for Linux: mounts, loopback, the clock and the random seed."""

from __future__ import annotations

import fcntl
import os
import resource
import socket
import struct
import time
from contextlib import suppress
from typing import Callable

from .. import linux
from ..machine import PRIVATE, UID

MS_NOSUID_NODEV = 0x2 | 0x4

_HOME = "/home/sandbox"
_PATIENCE = 30.0  # Seconds for Linux to finish something that takes a moment as a rule.
_OPEN_FILES = 1 << 16
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207

_MOUNTS = (
    ("proc", "/proc", MS_NOSUID_NODEV, ""),
    ("sysfs", "/sys", MS_NOSUID_NODEV, ""),
    ("cgroup2", "/sys/fs/cgroup", MS_NOSUID_NODEV, ""),
    ("devpts", "/dev/pts", 0, "ptmxmode=666"),
    ("tmpfs", "/dev/shm", MS_NOSUID_NODEV, "mode=1777"),
    ("tmpfs", "/run", MS_NOSUID_NODEV, "mode=755"),
)
# These settings close the usual ways for an ordinary user to become root, or to mount what the agent does
# not watch. A Linux that lacks one of them lacks the feature, or cannot turn it off.
_HARDENING = {
    "user/max_user_namespaces": 0,
    "kernel/unprivileged_bpf_disabled": 1,
    "kernel/io_uring_disabled": 2,
    "kernel/dmesg_restrict": 1,
    "fs/protected_hardlinks": 1,
    "fs/protected_symlinks": 1,
}


def write(path: str, value: object) -> None:
    with open(path, "w") as file:
        file.write(str(value))


def read(path: str) -> str:
    with open(path) as file:
        return file.read().strip()


def wait_until(is_done: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not is_done():
        if time.monotonic() > deadline:
            raise TimeoutError(failure)
        time.sleep(0.001)


def prepare() -> None:
    os.umask(0o022)
    for kind, target, flags, data in _MOUNTS:
        os.makedirs(target, exist_ok=True)
        linux.mount(kind, target, kind, flags, data)
    for name, target in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    os.makedirs(PRIVATE, mode=0o700)
    for folder in ("/tmp", _HOME):
        os.makedirs(folder, exist_ok=True)
        os.chown(folder, UID, UID)
    for name, value in _HARDENING.items():
        with suppress(FileNotFoundError):
            write(f"/proc/sys/{name}", value)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
    socket.sethostname("sandbox")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def set_clock(now: float) -> None:
    time.clock_settime(time.CLOCK_REALTIME, now)


def reseed(seed: bytes) -> None:
    """Reseed Linux's generator at once. VMGenID does so too, but only a moment after the restore."""
    with open("/dev/urandom", "wb") as device:
        fcntl.ioctl(device, _RNDADDENTROPY, struct.pack("=2i", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(device, _RNDRESEEDCRNG)
