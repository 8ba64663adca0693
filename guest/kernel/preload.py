"""Modules imported before the snapshot, and whether this kernel may use them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable


def _top_level() -> set[str]:
    return {name.partition(".")[0] for name in list(sys.modules)}


def loaded_files() -> list[str]:
    names = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [name for name in names if isinstance(name, str)]


class Warm:
    """What is loaded: ipykernel with all that it needs, and then the modules to preload."""

    def __init__(self, modules: Iterable[str]) -> None:
        own = _top_level()
        for name in modules:
            try:
                importlib.import_module(name)
            except Exception as error:
                raise ImportError(f"cannot preload {name}: {error}. Change the `preload` setting") from None
        self._loaded = _top_level()
        self._preloaded = self._loaded - own - set(getattr(sys, "stdlib_module_names", ()))

    def shadowed(self, installed: Iterable[str], beside: Iterable[str]) -> list[str]:
        """The loaded modules that a new process would find elsewhere.

        ``installed`` lists pip's layer, and ``beside`` the notebook's folder, which ipykernel puts on the
        path only after it has started.
        """
        found = {name.partition(".")[0] for name in installed} & self._loaded
        for name in beside:
            if name.removesuffix(".py") in self._preloaded:
                found.add(name)
            elif name == "matplotlibrc" and "matplotlib" in self._preloaded:
                found.add("matplotlib")
        return sorted(found)
