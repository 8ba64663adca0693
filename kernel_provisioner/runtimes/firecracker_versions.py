"""Which versions of Firecracker, its jailer and a guest kernel may be used together.

A version is refused for a fault that reaches our use of it, as Firecracker's changelog describes that fault.
An advisory about a part that we leave unused only gives a warning.
"""

import mmap
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ..errors import SandboxError

Version = tuple[int, ...]

_PATIENCE = 60.0  # Seconds for a program to print its version, on a loaded machine.
_OLDEST_KERNEL = (5, 17)


class BadRuntime(SandboxError):
    """These files must not be used, whether or not a guest would boot."""


class Versions(Struct, frozen=True):
    firecracker: Version
    jailer: Version | None  # None where none is used.
    kernel: Version | None  # None for a compressed one, which does not show its version.

    @property
    def reports_free_pages(self) -> bool:
        return self.firecracker >= (1, 14)


def show(version: Version) -> str:
    return ".".join(map(str, version))


def read(firecracker: Path, jailer: Path | None, kernel: Path) -> Versions:
    version = _ask(firecracker, "Firecracker")
    return Versions(version, _ask(jailer, "Jailer") if jailer else None, _of_kernel(kernel))


def _ask(program: Path, name: str) -> Version:
    what = f"The file given as {'Firecracker' if name == 'Firecracker' else 'the jailer'}"
    try:
        said = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, env={}, timeout=_PATIENCE
        ).stdout
    except OSError as error:
        raise BadRuntime(f"{what} does not run on this machine ({error.strerror}).") from None
    except subprocess.TimeoutExpired:
        raise BadRuntime(f"{what} did not print its version in {_PATIENCE:g} s.") from None
    if not (found := re.match(rb"%b v(\d+)\.(\d+)\.(\d+)" % name.encode(), said)):
        raise BadRuntime(f"{what} is another program: `--version` does not print `{name} v...`.")
    return tuple(map(int, found.groups()))


def _of_kernel(kernel: Path) -> Version | None:
    with (
        suppress(ValueError),  # An empty file cannot be mapped.
        open(kernel, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        at = -1
        while (at := image.find(b"Linux version ", at + 1)) >= 0:
            if found := re.match(rb"Linux version (\d+)\.(\d+)", image[at : at + 32]):
                return tuple(map(int, found.groups()))
    return None


def check(versions: Versions) -> None:
    if fault := _fault(versions):
        raise BadRuntime(fault)


def _fault(versions: Versions) -> str | None:
    version, jailer, kernel = versions.firecracker, versions.jailer, versions.kernel
    name = f"Firecracker {show(version)}"
    if version < (1, 10):
        return f"{name} is too old: before 1.10 a restored guest is not told that its connections have ended."
    if (1, 14) <= version < (1, 14, 2):
        return f"{name} corrupts the saved memory of a guest with over 3 GiB, which 1.14.2 mends."
    if (1, 16) <= version < (1, 16, 2):
        return f"{name} can cut a guest off for good when it is resumed after a checkpoint, which 1.17 mends."
    if version < (1, 14) and os.uname().machine == "aarch64":
        return f"{name} can give a guest stale data from its disks on some arm64 CPUs, which 1.14 mends."
    if version < (1, 14) and kernel and kernel >= (6, 17):
        return (
            f"{name} corrupts the data that it exchanges with a guest kernel of 6.17 or later, and this one "
            f"is {show(kernel)}. 1.14 mends that."
        )
    if jailer and jailer != version:
        return f"The jailer is of release {show(jailer)}, and {name} needs that of its own."
    if kernel and kernel < _OLDEST_KERNEL:
        return f"The guest kernel is Linux {show(kernel)}, and must be {show(_OLDEST_KERNEL)} or later."
    return None


def advisories(versions: Versions) -> list[str]:
    """The published flaws of these versions. We turn on no PCI, and only root can write in a jail's root."""
    version, found = versions.firecracker, []
    if (1, 13) <= version < (1, 14, 4) or version == (1, 15, 0):
        found.append("CVE-2026-5747")
    if versions.jailer and (versions.jailer < (1, 13, 2) or versions.jailer == (1, 14, 0)):
        found.append("CVE-2026-1386")
    return found
