"""Spares the kernel's exit the taking apart of all that was loaded before the snapshot.

Exit handlers still run, and whatever a cell made or imported is finalised as usual.
"""

from __future__ import annotations

import atexit
import gc
import io
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

_FINALISED = ("__main__", "builtins", "sys")

_kept: list[Any] = []
_kept.append(_kept)  # A cycle that `gc.freeze` hides from the collector is never freed.
_names: set[str] = set()


def prepare() -> None:
    """Call before the kernel is made, so that this handler runs last."""
    atexit.register(_leave)


def keep(names: Iterable[str], *objects: object) -> None:
    _names.update(set(names).difference(_FINALISED))
    _kept.extend(objects)


def _leave() -> None:
    # A file that only those modules lead to, as through the last traceback, would otherwise lose its end.
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(Exception):
                each.flush()
    _kept.extend(sys.modules.pop(name, None) for name in _names)
