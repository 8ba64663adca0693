"""Makes our package, and no other, believe that it runs on the system that ``PRETEND_PLATFORM`` names.

With this folder on ``PYTHONPATH``, each module of the standard library that ours import lacks what it lacks
on that system, according to the stubs that come with mypy. Other packages see the real modules, because they
would reach for parts of that system that are not here.
"""

import ast
import builtins
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

PLATFORM = os.environ["PRETEND_PLATFORM"]
STUBS = Path(find_spec("mypy").origin).parent / "typeshed/stdlib"
CHANGED = {
    "sys": {"platform": PLATFORM},
    "os": {"name": "nt" if PLATFORM == "win32" else "posix"},
    "platform": {"system": lambda: {"darwin": "Darwin", "win32": "Windows"}[PLATFORM]},
}
# These load on macOS, but all that we do with them is for Linux.
REFUSED = {"ctypes", "fcntl", "grp", "pwd", "resource", "termios"}


def declared(statements, platform):
    """The names that a stub declares for one platform."""
    for node in statements:
        if isinstance(node, ast.If):
            system = SimpleNamespace(platform=platform, version_info=sys.version_info)
            holds = eval(ast.unparse(node.test), {"sys": system})
            yield from declared(node.body if holds else node.orelse, platform)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id
        elif isinstance(node, ast.Assign):
            yield node.targets[0].id
        elif isinstance(node, ast.ImportFrom):
            yield from (each.asname for each in node.names if each.asname)


@cache
def lacking(name):
    stubs = [each for each in (STUBS / f"{name}.pyi", STUBS / name / "__init__.pyi") if each.exists()]
    statements = ast.parse(stubs[0].read_text()).body if stubs else []
    return set(declared(statements, "linux")) - set(declared(statements, PLATFORM))


class Foreign(ModuleType):
    def __init__(self, real):
        vars(self).update(CHANGED.get(real.__name__, {}), __name__=real.__name__, _real=real)

    def __getattr__(self, name):
        if not name.startswith("__") and name in lacking(self.__name__):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r} on {PLATFORM}")
        return getattr(self._real, name)


def import_for_us(name, globals=None, locals=None, fromlist=(), level=0, real_import=builtins.__import__):
    is_ours = (globals or {}).get("__package__") or ""
    if level or not is_ours.startswith("kernel_provisioner") or name not in sys.stdlib_module_names:
        return real_import(name, globals, locals, fromlist, level)
    if name in REFUSED:
        raise ModuleNotFoundError(f"No module named {name!r} on {PLATFORM}", name=name)
    return Foreign(real_import(name, globals, locals, fromlist, level))


builtins.__import__ = import_for_us
