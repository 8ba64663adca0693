"""An exit that does not take apart all that was loaded before the snapshot, which is most of its time.

Threads are still waited for, exit handlers run, and whatever a cell made or imported is finalised.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import os
import re
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from . import native
from .preload import files_of

# Packages whose compiled code is known to have nothing to save as a process exits.
_CAREFREE = re.compile(r"/lib-dynload/|-packages/(numpy|pandas|matplotlib|PIL|kiwisolver|contourpy|psutil)/")


class Exit:
    """Make it last before the snapshot."""

    def __init__(self, preloaded: Mapping[str, Any]) -> None:
        self._threads = threading.enumerate()
        self._libc = ctypes.CDLL(None)
        self._libraries = native.libraries()
        self._older = {*sys.modules, *preloaded} - {"__main__"}
        self._doubtful = {
            name for name, each in preloaded.items() if any(map(_is_doubtful, files_of([each])))
        }

    def take(self) -> None:
        """Returns if anything may rely on Python's own exit: compiled code, a thread or an object."""
        if self._doubtful & set(sys.modules) or any(map(_is_doubtful, native.libraries() - self._libraries)):
            return
        me = threading.get_ident()
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _flush_files()
        # Only Python's own exit can stop a daemon thread, which must not see its modules emptied.
        if sys._current_frames().keys() - {each.ident for each in self._threads if each.is_alive()} - {me}:
            return
        _finalise([name for name in list(sys.modules) if name not in self._older])
        if not any(map(self._is_unfinished, gc.get_objects())):
            self._libc.fflush(None)
            os._exit(0)

    def _is_unfinished(self, thing: Any) -> bool:
        """Of something made since the snapshot, which only older modules lead to."""
        kind = type(thing)
        if issubclass(kind, io.IOBase) and not issubclass(kind, (io.StringIO, io.BytesIO)):
            with suppress(Exception):
                return not thing.closed
        return hasattr(kind, "__del__") and kind.__module__ not in self._older


def _is_doubtful(path: str) -> bool:
    return ".so" in os.path.basename(path) and not _CAREFREE.search(path)


def _finalise(names: list[str]) -> None:
    """As Python does: first all that dies with these modules, and then the contents of those that live on."""
    modules = [weakref.ref(each) for name in names if type(each := sys.modules.pop(name, None)) is type(sys)]
    each = None
    gc.collect()
    for module in filter(None, (reference() for reference in reversed(modules))):
        for name in sorted(vars(module), key=lambda name: not str(name).startswith("_")):
            if name != "__builtins__":
                vars(module)[name] = None
    gc.collect()


def _flush_files() -> None:
    """Also those that no exit would finalise, since only the kernel leads to them, as by a traceback."""
    for each in [sys.stdout, sys.stderr, *gc.get_objects()]:
        if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(Exception):
                each.flush()
