"""Modules that are imported before the snapshot, and kept out of sight until a cell imports them.

They wait on the *shelf*, outside ``sys.modules``. An import *takes* a module from it, with all that the
module *needs*, only if importing those now would find the same files under the same conditions.
Otherwise the import goes ahead as if nothing had been preloaded.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from typing import Any, Callable

from . import native
from .recording import Record, Recorder

# The files, beside its own, that a module reads as it is imported. None of them exists before a claim.
_CONFIGURATION = {
    "matplotlib": ("matplotlibrc", "$MPLCONFIGDIR/matplotlibrc"),
    "matplotlib.style": ("$MPLCONFIGDIR/stylelib",),
}
# Read to run a helper, such as fc-list for a cache that a plain kernel would have on disk.
_HARMLESS_VARIABLES = {"PATH"}
_NOTHING = Record()


def _place(spec: ModuleSpec | None) -> object:
    return spec and (spec.origin, list(spec.submodule_search_locations or ()))


def _attributes(module: Any) -> dict[str, Any]:
    """Without waking a lazy module."""
    with suppress(AttributeError):
        attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
        return attributes
    return {}


def files_of(modules: Iterable[Any]) -> list[str]:
    return [name for each in modules if isinstance(name := _attributes(each).get("__file__"), str)]


class Shelf:
    """A finder for ``sys.meta_path``. ``layer`` is pip's folder, and ``folder`` one that we may write in."""

    def __init__(self, layer: str, folder: str) -> None:
        self.modules: dict[str, Any] = {}  # All that was preloaded, taken or not.
        self.watchers: list[Callable[[dict[str, Any]], None]] = []  # Told of modules as they are taken.
        self._folder = folder
        self._layer = layer
        self._waiting: set[str] = set()
        self._detached: set[str] = set()  # Those that were an attribute of their package.
        self._own = set(sys.modules)  # The kernel's, which a plain one has loaded too.
        self._recorder = Recorder()
        self._places: dict[str, object] = {}  # Where each top-level name was found, or None.
        self._libraries: set[str] = set()  # What the preloading mapped.
        self._environ: dict[str, str] = {}
        self._fixed: list[str] = []  # The entries of sys.path that lie in the read-only image.
        self._retired: set[str] = set()
        self._filling = self._asking = False
        self._lock = threading.RLock()

    # Before the snapshot

    def fill(self, names: Iterable[str]) -> None:
        sys.meta_path.insert(0, self)
        self._filling, mapped = True, native.libraries()
        for name in names:
            parts = name.split(".")
            if parts[0] not in sys.modules and importlib.util.find_spec(parts[0]) is None:
                raise ImportError(f"cannot preload {name}: it is not installed. Change the `preload` setting")
            # A broken package fails again where a cell imports it, with its own error.
            with suppress(Exception, SystemExit):
                for count in range(len(parts)):
                    self._preload(".".join(parts[: count + 1]))
        self._filling, self._libraries = False, native.libraries() - mapped
        asked = {name for record in self._recorder.records.values() for name in record.imports}
        tops = {name.partition(".")[0] for name in (*asked, *self.modules)} - self._own - {""}
        self._places = {name: _place(self._ask_others(name)) for name in tops}
        self._environ = dict(os.environ)
        # A share may yet be mounted on an entry that is missing, or that the user chose.
        loose = {self._layer, *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
        self._fixed = [entry for entry in sys.path if entry not in loose and os.path.exists(entry)]

    def _preload(self, name: str) -> None:
        """One at a time, each with the others out of sight, so that what it needs of them shows."""
        if name in self.modules or name in self._own:
            return
        try:
            self._recorder.run(name)
        finally:
            loaded = {each: sys.modules[each] for each in sys.modules.keys() - self._own}
            for each, module in loaded.items():
                package, _, member = each.rpartition(".")
                attributes = _attributes(sys.modules.get(package))
                if member in attributes and attributes[member] is module:
                    del attributes[member]
                    self._detached.add(each)
            for each in loaded:
                del sys.modules[each]
            self.modules.update(loaded)
            self._waiting.update(loaded)

    def names(self) -> set[str]:
        """The top-level names that were imported or looked for, by the kernel or by what it preloaded."""
        return {name.partition(".")[0] for name in (*self._own, *self._places)}

    # An import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Python holds its import lock. Nothing is taken yet: the caller may only be looking."""
        if name not in self._waiting or self._asking or target is not None:
            return None
        if not self._is_as_it_was(name, path):
            return self._afresh(name, path)
        original = _attributes(self.modules[name]).get("__spec__") or ModuleSpec(name, None)
        spec = ModuleSpec(name, None)
        vars(spec).update(vars(original), name=name, _uninitialized_submodules=[])
        loader: Any = _Taker(self.modules[name], original.loader, lambda: self._take(name))
        spec.loader = loader
        return spec

    def _needs(self, name: str) -> Iterator[str]:
        """The module, its packages and all that it imported, as far as those are still on the shelf."""
        seen, ahead = {name, ""}, [name]
        while ahead:
            yield (each := ahead.pop())
            if each in self._waiting:
                # Its package comes next: where that was imported afresh, nothing more need be looked at.
                for other in (*self._record(each).imports, each.rpartition(".")[0]):
                    if other not in seen and other not in self._own:
                        seen.add(other)
                        ahead.append(other)

    def _record(self, name: str) -> Record:
        return self._recorder.records.get(name, _NOTHING)

    def _is_as_it_was(self, name: str, path: Any) -> bool:
        package = name.rpartition(".")[0]
        if package and package not in self.modules and package not in self._own:
            return False  # All that is left of an import that failed.
        if self._filling:
            return True
        sought = []
        for each in self._needs(name):
            if each in sys.modules:
                if sys.modules[each] is not self.modules.get(each):
                    return False
                continue
            if each in self.modules and each not in self._waiting:
                return False  # It was taken, and then removed from sys.modules.
            variables = self._record(each).variables - _HARMLESS_VARIABLES
            if any(os.environ.get(key) != self._environ.get(key) for key in variables):
                return False
            if any(os.path.exists(os.path.expandvars(file)) for file in _CONFIGURATION.get(each, ())):
                return False
            if "." not in each:
                sought.append(each)
        return self._are_in_place(sought)

    def _are_in_place(self, names: list[str]) -> bool:
        newcomers = self._newcomers() if names else None
        for name in names:
            spec = self._ask_others(name, skip_path=newcomers is not None and name not in newcomers)
            if spec is not _UNASKED and _place(spec) != self._places[name]:
                return False
        return True

    def _newcomers(self) -> set[str] | None:
        """The only names that a search of sys.path could find anew, or None if any could be."""
        if [entry for entry in sys.path if entry in self._fixed] != self._fixed:
            return None
        found: set[str] = set()
        for entry in sys.path:
            if isinstance(entry, str) and entry not in self._fixed:
                try:
                    found.update(name.partition(".")[0] for name in os.listdir(entry or "."))
                except FileNotFoundError:
                    continue
                except OSError:  # An archive, say.
                    return None
        return found

    def _ask_others(self, name: str, path: Any = None, skip_path: bool = False) -> ModuleSpec | None:
        asking, self._asking = self._asking, True
        try:
            for finder in list(sys.meta_path):
                if finder is PathFinder and skip_path:
                    return _UNASKED
                if (
                    finder is not self
                    and hasattr(finder, "find_spec")
                    and (spec := finder.find_spec(name, path))
                ):
                    return spec
            return None
        finally:
            self._asking = asking

    def _take(self, name: str) -> None:
        with self._lock:
            taken = {each: self.modules[each] for each in self._needs(name) if each in self._waiting}
            self._waiting -= taken.keys()
            for each in taken.keys() & self._detached:
                package, _, member = each.rpartition(".")
                holder = self.modules.get(package) or sys.modules.get(package)
                _attributes(holder).setdefault(member, taken[each])
            sys.modules.update(taken)
        if self._filling:
            return
        added = sorted((each for name in taken for each in self._record(name).filters), key=lambda f: f[0])
        for turn, (action, message, category, module, line) in added:
            message, module = (getattr(each, "pattern", each) or "" for each in (message, module))
            warnings.filterwarnings(action, message, category, module, line, append=turn < 0)
        for watcher in self.watchers:
            watcher(taken)

    def _afresh(self, name: str, path: Any) -> ModuleSpec | None:
        spec = self._ask_others(name, path)
        old = _attributes(self.modules[name]).get("__spec__")
        if not (spec and spec.origin and old and old.origin):
            return spec
        top = name.partition(".")[0]
        if name == top and spec.submodule_search_locations and old.submodule_search_locations:
            folders = (os.path.dirname(os.path.realpath(each)) for each in (old.origin, spec.origin))
            loaded = self._libraries - {*map(os.path.realpath, self._extensions(top))}
            if library := native.clash(next(folders), next(folders), loaded):
                raise ImportError(f"Another version of {name} was preloaded, with {library}. {native.REMEDY}")
        if type(spec.loader) is ExtensionFileLoader:
            if top not in self._retired:
                self._retired.add(top)
                if any(map(native.uses_pybind11, self._extensions(top))):
                    native.retire_pybind11()
            spec.loader = native.SecondLoader(name, spec.origin, self.modules[name], self._folder)
        return spec

    def _extensions(self, top: str) -> list[str]:
        files = files_of(module for name, module in self.modules.items() if name.partition(".")[0] == top)
        return [file for file in files if file.endswith(".so")]


_UNASKED = ModuleSpec("", None)


class _Taker:
    """The loader of a module that has run already. For all else it stands in for the module's own."""

    def __init__(self, module: Any, loader: Any, take: Callable[[], None]) -> None:
        self._module = module
        self._loader = loader
        self._take = take
        self._own = {key: _attributes(module).get(key) for key in ("__spec__", "__loader__")}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._module

    def exec_module(self, module: Any) -> None:
        _attributes(self._module).update(self._own)
        self._take()
