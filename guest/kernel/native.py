"""Compiled code cannot be unloaded. This is what it takes to import a package beside its preloaded self."""

from __future__ import annotations

import importlib
import os
import re
import uuid
from collections.abc import Iterable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any

REMEDY = (
    "Restart the kernel if you have installed a package since it started. "
    'Otherwise, set preload = "off" in ~/.jupyter/sandbox.toml.'
)


def libraries() -> set[str]:
    with open("/proc/self/maps") as maps:
        return set(re.findall(r"/.*\.so[.\d]*$", maps.read(), re.MULTILINE))


def _interpreter_state() -> list[dict[str, Any]]:
    """Where pybind11 keeps its registry of types: in one place or the other, by version."""
    ctypes = importlib.import_module("ctypes")
    interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyInterpreterState_Get", ctypes.pythonapi))()
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        ("PyInterpreterState_GetDict", ctypes.pythonapi)
    )
    return [ctypes.cast(get(interpreter), ctypes.py_object).value, vars(importlib.import_module("builtins"))]


_retired: list[object] = []  # Loaded modules still point into these.


def retire_pybind11() -> None:
    """Have pybind11 forget its types and modules: it would refuse the ones, and hand back the others."""
    for state in _interpreter_state():
        _retired.extend(state.pop(key) for key in list(state) if str(key).startswith("__pybind11_"))


def uses_pybind11(path: str) -> bool:
    with open(path, "rb") as file:
        return b"__pybind11_internals" in file.read()


def clash(old: str, new: str, loaded: Iterable[str]) -> str | None:
    """A library of the package in the folder ``new`` for which the linker would take that of ``old``."""
    for path in loaded:
        other = new + path[len(old) :]
        if path.startswith((f"{old}/", f"{old}.libs/")) and os.path.isfile(other):
            with open(path, "rb") as ours, open(other, "rb") as theirs:
                if ours.read() != theirs.read():
                    return os.path.basename(path)
    return None


class SecondLoader(ExtensionFileLoader):
    """Loads an extension module whose name is loaded already, and gives the remedy if it objects.

    The same file would come back with its old state, so a copy of it is loaded. The link that names the
    copy is made in ``folder``.
    """

    def __init__(self, name: str, path: str, old: Any, folder: str) -> None:
        super().__init__(name, path)
        self._old = old
        self._folder = folder

    def _refusal(self, error: Exception) -> ImportError:
        return ImportError(f"{self.name} was preloaded, and cannot be loaded again: {error}. {REMEDY}")

    def create_module(self, spec: ModuleSpec) -> Any:
        try:
            same_file = os.path.samefile(self.path, self._old.__spec__.origin)
            module = self._create_from_copy(spec) if same_file else super().create_module(spec)
            if module is self._old:
                raise RuntimeError("it hands back its old self")
            return module
        except Exception as error:
            raise self._refusal(error) from error

    def _create_from_copy(self, spec: ModuleSpec) -> Any:
        link = f"{self._folder}/{uuid.uuid4().hex}.so"  # The linker knows a library by its path, too.
        with open(os.memfd_create(self.name), "wb") as copy, open(self.path, "rb") as file:
            copy.write(file.read())
            copy.flush()
            os.symlink(f"/proc/self/fd/{copy.fileno()}", link)
            spec.origin = link
            try:
                module = super().create_module(spec)
            finally:
                spec.origin = self.path
                os.unlink(link)
        module.__file__ = self.path
        return module

    def exec_module(self, module: Any) -> None:
        try:
            super().exec_module(module)
        except Exception as error:
            raise self._refusal(error) from error
