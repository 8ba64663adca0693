"""Has malloc keep freed memory for reuse. Under gVisor, a first touch of a page costs half as much again."""

from __future__ import annotations

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# As far as glibc raises them by itself, once it has seen a block of that size freed.
_LARGEST_REUSED = 32 << 20
_MOST_KEPT = 2 * _LARGEST_REUSED


def keep_freed() -> None:
    """Unless the user has tuned malloc, or it is not glibc's."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
