"""Run by the interpreter that a sandbox will mirror: prints where its environment lives, as JSON."""

from __future__ import annotations

import glob
import importlib.metadata
import importlib.util
import json
import os
import site
import sys
import sysconfig
import urllib.parse


def locations(name: str) -> list[str]:
    """Where a top-level module or package would be imported from."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return list(spec.submodule_search_locations or [spec.origin or ""])


def editable_sources() -> list[str]:
    """The sources of editable installs that use an import hook, and so are not on sys.path."""
    sources = []
    for distribution in importlib.metadata.distributions():
        try:
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        except ValueError:
            continue
        if not origin.get("dir_info", {}).get("editable"):
            continue
        checkout = urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path)
        if any((entry + "/").startswith(checkout + "/") for entry in sys.path if entry not in sites()):
            continue
        names = (distribution.read_text("top_level.txt") or "").split()
        names = names or [distribution.metadata["Name"].lower().replace("-", "_")]
        found = [path for name in names for path in locations(name) if os.path.exists(path)]
        sources += found or [checkout]
    return sources


def sites() -> list[str]:
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [entry for entry in sys.path if entry in known]


def bundled_pip() -> list[str]:
    """The standard library's own copy of pip, for an environment that has none."""
    if locations("pip"):
        return []
    folders = [os.path.join(folder, "_bundled") for folder in locations("ensurepip")]
    folders.append(sysconfig.get_config_var("WHEEL_PKG_DIR") or "/nonexistent")
    return [wheel for folder in folders for wheel in glob.glob(os.path.join(folder, "pip-*.whl"))][:1]


def main() -> None:
    del sys.path[0]  # This script's folder.
    scheme = "venv" if "venv" in sysconfig.get_scheme_names() else "posix_prefix"
    facts = {
        "version": list(sys.version_info[:3]),
        "executable": sys.executable,
        "base_executable": os.path.realpath(getattr(sys, "_base_executable", sys.executable)),
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "path": [entry for entry in sys.path if os.path.exists(entry)],
        "sites": sites(),
        "possible_sites": [*site.getsitepackages(), *([site.USER_SITE] if site.ENABLE_USER_SITE else [])],
        "editable": editable_sources(),
        "pip": bundled_pip(),
        "purelib": os.path.relpath(sysconfig.get_path("purelib", scheme, {"base": "/x"}), "/x"),
        "installed": {name: locations(name)[0] for name in sys.argv[1:] if locations(name)},
    }
    print("\n" + json.dumps(facts))  # On a line of its own: a .pth file may print too.


if __name__ == "__main__":
    main()
