"""Puts off importing debugpy until somebody debugs. It is a fifth of an idle kernel's memory."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import types
from typing import Any

_DEBUGGER = "ipykernel.debugger"
# What that module imports, all of it for its VariableExplorer. debugpy must come first.
_IMPORTS = {
    "debugpy": (),
    "debugpy.server": ("api",),
    "_pydevd_bundle": ("pydevd_frame_utils",),
    "_pydevd_bundle.pydevd_suspended_frames": ("SuspendedFramesManager", "_FramesTracker"),
}


def defer() -> None:
    """Call before the kernel is made. An ipykernel that imports anything else of debugpy is left as it is."""
    if any(name in sys.modules for name in (_DEBUGGER, *_IMPORTS)) or not importlib.util.find_spec("debugpy"):
        return
    for name, members in _IMPORTS.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(members))
    try:
        debugger: Any = importlib.import_module(_DEBUGGER)
        fits = debugger._is_debugpy_available and debugger.VariableExplorer
    except (ImportError, AttributeError):
        fits = False
    finally:
        for name in _IMPORTS:
            del sys.modules[name]
    if fits:
        debugger.VariableExplorer = _deferred(debugger, debugger.VariableExplorer)
        _defer_breakpoints(debugger)
    else:
        sys.modules.pop(_DEBUGGER, None)


def _load(debugger: Any) -> None:
    for name, members in _IMPORTS.items():
        module = __import__(name, fromlist=members)
        vars(debugger).update({member: getattr(module, member) for member in members})


def _defer_breakpoints(debugger: Any) -> None:
    """debugpy's import takes over ``breakpoint()``, which then does nothing unless a debugger is attached."""
    before = sys.breakpointhook

    def hook(*arguments: Any, **options: Any) -> Any:
        if sys.breakpointhook is not hook:  # Whoever replaced it is passing the call on.
            return before(*arguments, **options)
        sys.breakpointhook = before
        _load(debugger)
        return sys.breakpointhook(*arguments, **options)

    sys.breakpointhook = hook


def _deferred(debugger: Any, explorer: Any) -> type:
    class VariableExplorer:
        _real: Any = None

        def __getattr__(self, attribute: str) -> Any:
            if self._real is None:
                _load(debugger)
                self._real = explorer()
            return getattr(self._real, attribute)

    return VariableExplorer
