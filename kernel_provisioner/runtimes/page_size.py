"""The one size of memory page that gVisor and Firecracker support. An arm64 Linux may be built with others.

gVisor's releases are compiled for it, and crash on any other. Firecracker's makers support no other.
"""

import mmap

from ..errors import SandboxError

_SUPPORTED = 4096


def obstacle() -> str | None:
    """Why neither gVisor nor a microVM can run on this machine, if its page size is why."""
    if mmap.PAGESIZE == _SUPPORTED:
        return None
    return (
        f"This machine's Linux has {mmap.PAGESIZE >> 10} KiB pages, and gVisor and Firecracker support only "
        "4 KiB pages. Boot your distribution's Linux with 4 KiB pages, or use a virtual machine that has "
        'one. For code that you trust, isolation = "container" works here, and is weaker.'
    )


def check(isolation: str) -> None:
    if isolation != "container" and (why := obstacle()):
        raise SandboxError(why)
