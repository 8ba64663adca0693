"""Imports modules before the snapshot, and hides them until a cell imports them.

A preloaded module is kept outside ``sys.modules``. An import reveals it, together with its dependencies, only
if importing them now would find the same files under the same conditions. Otherwise the import goes ahead as
if nothing had been preloaded. An extension module cannot be unloaded. Except for pandas, an import that would
load one for a second time fails with an error that says what to do.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec, PathFinder
from typing import Any, Callable

from .recording import Record, Recorder

# The configuration files that a module reads as it is imported. None of them exists before a claim.
_CONFIGURATION = {
    "matplotlib": ("matplotlibrc", "$MPLCONFIGDIR/matplotlibrc"),
    "matplotlib.style": ("$MPLCONFIGDIR/stylelib",),
}
# Modules read these only to run a program, such as fc-list for a cache that a plain kernel has on disk.
_HARMLESS_VARIABLES = {"PATH"}
# The extension modules of these packages keep no reference to the package's Python modules. The Python code
# can therefore run again on top of the extension modules that are already loaded.
_REIMPORTABLE = {"matplotlib"}
# The extension modules of these packages register nothing outside their package. So a second copy of the
# whole package can be loaded beside the preloaded one, which stays unused.
_COPYABLE = {"pandas"}
_REMEDY = (
    "If you have installed a package, restart the kernel. If a cell sets a variable, move it to the `env` "
    'setting. Otherwise, set preload = "off" in ~/.jupyter/sandbox.toml.'
)
_EMPTY_RECORD = Record()
_PATH_NOT_SEARCHED = ModuleSpec("", None)


def _location(spec: ModuleSpec | None) -> object:
    return spec and (spec.origin, list(spec.submodule_search_locations or ()))


def _top_level(name: str) -> str:
    return name.partition(".")[0]


def _attributes(module: Any) -> dict[str, Any]:
    """Return a module's namespace without making a lazy module load."""
    with suppress(AttributeError):
        attributes: dict[str, Any] = object.__getattribute__(module, "__dict__")
        return attributes
    return {}


def files_of(modules: Iterable[Any]) -> list[str]:
    return [name for each in modules if isinstance(name := _attributes(each).get("__file__"), str)]


class Preloader:
    """A finder for ``sys.meta_path`` that serves preloaded modules. pip installs into ``layer``."""

    def __init__(self, layer: str) -> None:
        self.modules: dict[str, Any] = {}  # Every preloaded module, hidden or not.
        self.on_reveal: list[Callable[[dict[str, Any]], None]] = []  # Each gets the modules just revealed.
        self._layer = layer
        self._hidden: set[str] = set()
        self._detached: set[str] = set()  # Modules that were removed from their package's attributes.
        self._kernel_modules = set(sys.modules)  # A plain kernel has loaded these too.
        self._recorder = Recorder()
        self._locations: dict[str, object] = {}  # Where each top-level name was found, or None.
        self._extensions: dict[str, str] = {}  # The file of each preloaded extension module.
        self._environ: dict[str, str] = {}
        self._binding_variables: set[str] = set()  # Read by packages that cannot be imported again.
        self._image_path: list[str] = []  # The entries of sys.path that lie in the read-only image.
        self._loading = self._delegating = False
        self._lock = threading.RLock()

    # Before the snapshot

    def load(self, names: Iterable[str]) -> None:
        sys.meta_path.insert(0, self)
        self._loading = True
        for name in names:
            parts = name.split(".")
            if parts[0] not in sys.modules and importlib.util.find_spec(parts[0]) is None:
                raise ImportError(f"cannot preload {name}: it is not installed. Change the `preload` setting")
            # A broken package fails again, with its own error, in the cell that imports it.
            with suppress(Exception, SystemExit):
                for count in range(len(parts)):
                    self._load_one(".".join(parts[: count + 1]))
        self._loading = False
        self._record_conditions()

    def _load_one(self, name: str) -> None:
        """Import one module while the others are hidden, so that the recorder sees which of them it needs."""
        if name in self.modules or name in self._kernel_modules:
            return
        try:
            self._recorder.run(name)
        finally:
            loaded = {each: sys.modules[each] for each in sys.modules.keys() - self._kernel_modules}
            for each, module in loaded.items():
                package, _, member = each.rpartition(".")
                attributes = _attributes(sys.modules.get(package))
                if member in attributes and attributes[member] is module:
                    del attributes[member]
                    self._detached.add(each)
            for each in loaded:
                del sys.modules[each]
            self.modules.update(loaded)
            self._hidden.update(loaded)

    def _record_conditions(self) -> None:
        imported = {name for record in self._recorder.records.values() for name in record.imports}
        tops = set(map(_top_level, (*imported, *self.modules))) - self._kernel_modules - {""}
        self._locations = {name: _location(self._delegate(name)) for name in tops}
        self._environ = dict(os.environ)
        for name, module in self.modules.items():
            spec = _attributes(module).get("__spec__")
            if spec and isinstance(spec.loader, ExtensionFileLoader) and spec.name == name:
                self._extensions[name] = spec.origin
        for top in set(map(_top_level, self._extensions)) - _REIMPORTABLE:
            for each in self._dependencies(top):
                self._binding_variables |= self._record(each).variables
        # A share may yet be mounted on an entry that is missing, or that the user chose.
        mutable = {self._layer, *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
        self._image_path = [entry for entry in sys.path if entry not in mutable and os.path.exists(entry)]

    def names(self) -> set[str]:
        """Return the top-level names that the kernel or a preloaded module has imported or looked for."""
        return set(map(_top_level, (*self._kernel_modules, *self._locations)))

    # After the restore

    def conflicting_variables(self) -> list[str]:
        """Return the changed environment variables that would make the import of a package fail."""
        return self._changed(self._binding_variables)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find a hidden module. Only its loader reveals it, because the caller may not mean to import it."""
        if name not in self._hidden or self._delegating or target is not None:
            return None
        if reason := self._why_stale(name):
            return self._find_again(name, path, reason)
        return self._preloaded_spec(name, partial(self._reveal, name))

    def _preloaded_spec(self, name: str, on_import: Callable[[], None]) -> ModuleSpec:
        original = _attributes(self.modules[name]).get("__spec__") or ModuleSpec(name, None)
        spec = ModuleSpec(name, None)
        vars(spec).update(vars(original), name=name, _uninitialized_submodules=[])
        loader: Any = _PreloadedLoader(self.modules[name], original.loader, on_import)
        spec.loader = loader
        return spec

    def _dependencies(self, name: str) -> Iterator[str]:
        """Yield the module, its packages and all that it imported. Only hidden modules are followed."""
        seen, pending = {name, ""}, [name]
        while pending:
            yield (each := pending.pop())
            if each in self._hidden:
                # The package is visited next, because the search can stop there if it was imported again.
                for other in (*self._record(each).imports, each.rpartition(".")[0]):
                    if other not in seen and other not in self._kernel_modules:
                        seen.add(other)
                        pending.append(other)

    def _record(self, name: str) -> Record:
        return self._recorder.records.get(name, _EMPTY_RECORD)

    def _changed(self, variables: set[str]) -> list[str]:
        return [
            key for key in variables - _HARMLESS_VARIABLES if os.environ.get(key) != self._environ.get(key)
        ]

    def _why_stale(self, name: str) -> str | None:
        """Say what has changed that an import of ``name`` would notice, or return None if nothing has."""
        package = name.rpartition(".")[0]
        if package and package not in self.modules and package not in self._kernel_modules:
            return f"the import of {package} failed"
        if self._loading:
            return None
        tops = []
        for each in self._dependencies(name):
            if each in sys.modules:
                if sys.modules[each] is not self.modules.get(each):
                    return f"another {each} has been imported"
                continue
            if each in self.modules and each not in self._hidden:
                return f"{each} has been removed from sys.modules"
            if changed := self._changed(self._record(each).variables):
                return f"the variable {changed[0]} has changed"
            for file in map(os.path.expandvars, _CONFIGURATION.get(each, ())):
                if os.path.exists(file):
                    return f"{file} has appeared"
            if "." not in each:
                tops.append(each)
        return self._why_moved(tops)

    def _why_moved(self, names: list[str]) -> str | None:
        candidates = self._names_outside_image() if names else None
        for name in names:
            spec = self._delegate(name, skip_path=candidates is not None and name not in candidates)
            if spec is not _PATH_NOT_SEARCHED and _location(spec) != self._locations[name]:
                return (
                    f"{name} has appeared at {spec.origin or 'another path'}" if spec else f"{name} has gone"
                )
        return None

    def _names_outside_image(self) -> set[str] | None:
        """Return the only names that a search of sys.path could find in a new place, or None if any could."""
        if [entry for entry in sys.path if entry in self._image_path] != self._image_path:
            return None
        found: set[str] = set()
        for entry in sys.path:
            if isinstance(entry, str) and entry not in self._image_path:
                try:
                    found.update(map(_top_level, os.listdir(entry or ".")))
                except FileNotFoundError:
                    continue
                except OSError:  # The entry may be an archive.
                    return None
        return found

    def _delegate(self, name: str, path: Any = None, skip_path: bool = False) -> ModuleSpec | None:
        """Ask the other finders. Python's import lock protects ``_delegating``."""
        was_delegating, self._delegating = self._delegating, True
        try:
            for finder in list(sys.meta_path):
                if finder is PathFinder and skip_path:
                    return _PATH_NOT_SEARCHED
                if (
                    finder is not self
                    and hasattr(finder, "find_spec")
                    and (spec := finder.find_spec(name, path))
                ):
                    return spec
            return None
        finally:
            self._delegating = was_delegating

    def _reveal(self, name: str) -> None:
        with self._lock:
            revealed = {each: self.modules[each] for each in self._dependencies(name) if each in self._hidden}
            self._hidden -= revealed.keys()
            for each in revealed.keys() & self._detached:
                package, _, member = each.rpartition(".")
                parent = self.modules.get(package) or sys.modules.get(package)
                _attributes(parent).setdefault(member, revealed[each])
            sys.modules.update(revealed)
        if self._loading:
            return
        added = sorted((each for name in revealed for each in self._record(name).filters), key=lambda f: f[0])
        for order, (action, message, category, module, line) in added:
            message, module = (getattr(each, "pattern", each) or "" for each in (message, module))
            warnings.filterwarnings(action, message, category, module, line, append=order < 0)
        for callback in self.on_reveal:
            callback(revealed)

    def _find_again(self, name: str, path: Any, reason: str) -> ModuleSpec | None:
        """Find a stale module in the usual way, but never let an extension module load for a second time."""
        spec = self._delegate(name, path)
        if spec is None:
            return None
        if _top_level(name) in _COPYABLE:
            if name in self._extensions and isinstance(spec.loader, ExtensionFileLoader):
                spec.loader = _CopyLoader(name, spec.loader.path)
            return spec
        loaded = self._loaded_extensions(name, spec)
        if _top_level(name) in _REIMPORTABLE and all(
            self._extensions[each] == loaded[each] for each in loaded
        ):
            return self._preloaded_spec(name, lambda: None) if name in loaded else spec
        if loaded:
            text = f"{name} was preloaded, and since then {reason}. Its compiled code cannot be loaded twice."
            loader: Any = _FailingLoader(spec.loader, f"{text} {_REMEDY}")
            spec.loader = loader
        return spec

    def _loaded_extensions(self, name: str, spec: ModuleSpec) -> dict[str, str | None]:
        """Return the files of the extension modules in ``spec`` whose names are already loaded.

        The whole package is searched before it runs, because it might catch the error or reword it.
        """
        if name in self._extensions and isinstance(spec.loader, ExtensionFileLoader):
            return {name: spec.origin}
        return {
            each: file
            for each in self._extensions
            if each.startswith(f"{name}.")
            for folder in spec.submodule_search_locations or ()
            for suffix in EXTENSION_SUFFIXES
            if os.path.isfile(file := os.path.join(folder, *each[len(name) + 1 :].split(".")) + suffix)
        }


class _LoaderProxy:
    """Passes all that it does not define, such as ``get_data``, to a module's real loader."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)


class _PreloadedLoader(_LoaderProxy):
    """Hands Python a module that has already run."""

    def __init__(self, module: Any, loader: Any, on_import: Callable[[], None]) -> None:
        super().__init__(loader)
        self._module = module
        self._on_import = on_import
        # The import system overwrites these two attributes between create_module and exec_module.
        self._original = {key: _attributes(module).get(key) for key in ("__spec__", "__loader__")}

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._module

    def exec_module(self, module: Any) -> None:
        _attributes(self._module).update(self._original)
        self._on_import()


class _CopyLoader(ExtensionFileLoader):
    """Loads an extension module from a copy in memory, because Linux and Python load each file only once."""

    def create_module(self, spec: ModuleSpec) -> Any:
        # The descriptor stays open, so that no later copy gets the same name.
        copy = f"/proc/self/fd/{os.memfd_create(spec.name)}"
        with open(self.path, "rb") as original, open(copy, "wb") as file:
            file.write(original.read())
        module = super().create_module(ModuleSpec(spec.name, self, origin=copy))
        module.__file__, module.__spec__ = self.path, spec
        return module


class _FailingLoader(_LoaderProxy):
    """Fails the import. ``importlib.util.find_spec`` still succeeds, as it does on a plain kernel."""

    def __init__(self, loader: Any, message: str) -> None:
        super().__init__(loader)
        self._message = message

    def create_module(self, spec: ModuleSpec) -> Any:
        raise ImportError(self._message, name=spec.name)

    def exec_module(self, module: Any) -> None:
        raise ImportError(self._message)
