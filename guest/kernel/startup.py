"""Fits a few libraries to the sandbox as they are imported, in the kernel and in each Python that it starts.

For those others the agent installs a copy of this file as ``sitecustomize``. So it imports nothing that
Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container
    from typing import Any

_TOOLS = "/run/sandbox-tools"
_FONTS = (".ttf", ".otf", ".ttc", ".afm")


def _polling() -> "Any":
    from importlib.machinery import SourceFileLoader

    module = type(sys)("_sandbox_polling")
    SourceFileLoader(module.__name__, f"{_TOOLS}/lib/polling.py").exec_module(module)
    return module


def _watchdog(module: "Any") -> None:
    module.Observer = _polling().observer_class()


def _watchfiles(module: "Any") -> None:
    module.RustNotify = _polling().notifier(module.RustNotify)


def _fonts(module: "Any") -> None:
    """matplotlib's list of fonts comes from the snapshot, which has none of the user's own."""
    if not os.path.exists(f"{_TOOLS}/font-folders"):
        return
    with open(f"{_TOOLS}/font-folders", encoding="utf-8") as file:
        folders = file.read().splitlines()
    manager = module.fontManager
    known = {font.fname for font in (*manager.ttflist, *manager.afmlist)}
    for folder, _, names in (each for top in folders for each in os.walk(top)):
        for path in (f"{folder}/{name}" for name in sorted(names) if name.lower().endswith(_FONTS)):
            try:
                if path not in known:
                    manager.addfont(path)
            except Exception:  # matplotlib also passes over a font that it cannot read.
                continue


def _nltk(module: "Any") -> None:
    """nltk downloads to the first folder of its path that exists, and the host's folders are read-only."""
    own = os.path.expanduser("~/nltk_data")
    if own in module.path and any(map(os.path.isdir, module.path)):
        os.makedirs(own, exist_ok=True)


def _uv(module: "Any") -> None:
    """`python -m uv`, which `%uv` runs, goes through the launcher too."""
    find = module.find_uv_bin

    def find_uv_bin() -> str:
        os.environ["JUPYTER_SANDBOX_UV"] = find()
        return f"{_TOOLS}/lib/uv"

    module.find_uv_bin = find_uv_bin


_ADAPTERS = {
    "watchdog.observers": _watchdog,
    "watchfiles.main": _watchfiles,
    "matplotlib.font_manager": _fonts,
    "nltk.data": _nltk,
    "uv": _uv,
}


def _adapt(name: str, module: "Any") -> None:
    try:
        _ADAPTERS[name](module)
    except AttributeError:  # It is a module of the user's that only has the same name.
        pass
    except Exception as error:  # The import must succeed even if the library has changed.
        print(f"The sandbox cannot set {name} up: {error!r}", file=sys.stderr)


class _Finder:
    """Leaves the search to the finders after it, and adapts each of these modules once it has run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _ADAPTERS:
            return None
        later: Any = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            run = spec.loader.exec_module

            def run_and_adapt(module: "Any") -> None:
                run(module)
                if module.__name__ == name:  # A zip file has one loader for all of its modules.
                    _adapt(name, module)

            spec.loader.exec_module = run_and_adapt
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())


def on_reveal(revealed: "Container[str]") -> None:
    """These two depend on the claim, and so were not adapted when they were preloaded."""
    for name in ("matplotlib.font_manager", "nltk.data"):
        if name in revealed:
            _adapt(name, sys.modules[name])


def drop_stale_stubs(site: str, names: "list[str]") -> None:
    """A killed uv leaves its stubs (see tools/uv.py). One that outlasts its package would hide the next."""
    for folder in (f"{site}/{name}" for name in names if name.endswith(".dist-info")):
        if not os.path.exists(f"{folder}/METADATA") and os.path.exists(f"{folder}/SANDBOX_STUB"):
            import shutil

            shutil.rmtree(folder, ignore_errors=True)


def customize(prefix: str, site: str) -> None:
    """Run as ``sitecustomize``. ``prefix`` is the host's environment, and pip installs into ``site``."""
    install()
    sys.path[:] = [entry for entry in sys.path if entry != f"{_TOOLS}/python"]
    if sys.prefix == prefix and site not in sys.path and os.path.isdir(site):
        # This is a script of the host's environment. It should see what the sandbox has installed.
        sites = [index for index, entry in enumerate(sys.path) if entry.endswith("-packages")]
        sys.path.insert(min(sites, default=len(sys.path)), site)
        for name in sorted(os.listdir(site)):
            if name.endswith(".pth") and not name.startswith("~"):
                sys.modules["site"].addpackage(site, name, None)
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # The one that this file stands in front of.
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
