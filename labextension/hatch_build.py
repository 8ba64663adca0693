"""Hatch's build hook: puts the panel in the wheel and the sdist, building it first if need be.

``JUPYTER_SANDBOX_PANEL`` is ``auto`` (without Node.js the package is built without the panel), ``require``
(that is an error; use it for a release) or ``skip``.
"""

import os
import shutil
import subprocess
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_INSTALLED = "share/jupyter/labextensions/jupyter-sandbox"
_SOURCES = ("src/**/*", "style/*", "schema/*", "package*.json", "tsconfig.json", "build-outputs.mjs")
_EXPORT = "share/jupyter/nbconvert/templates/{}/display_priority.j2"


class PanelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        mode = os.environ.get("JUPYTER_SANDBOX_PANEL") or "auto"
        if mode not in ("auto", "require", "skip"):
            raise ValueError(f"JUPYTER_SANDBOX_PANEL is {mode!r}. It must be auto, require or skip.")
        if mode == "skip":
            return
        folder = Path(self.root, "labextension")
        if problem := None if _is_built(folder) else _build(folder):
            if mode == "require":
                raise RuntimeError(f"The Sandbox panel cannot be built: {problem}.")
            self.app.display_warning(
                f"The Sandbox panel is missing from this build: {problem}. The kernel works without it."
            )
        elif self.target_name == "sdist":
            build_data["artifacts"].append("/labextension/dist")
        else:
            build_data["shared_data"][str(folder / "dist")] = _INSTALLED
            for template in ("lab", "classic"):
                source = folder / "nbconvert" / template / "display_priority.j2"
                build_data["shared_data"][str(source)] = _EXPORT.format(template)


def _is_built(folder):
    entry = next(folder.glob("dist/static/remoteEntry.*.js"), None)
    if entry is None or not (folder / "dist/static/outputs/LICENSES.txt").exists():
        return False
    if (folder.parent / "PKG-INFO").exists():  # An sdist, whose files' times mean nothing.
        return True
    sources = (path for pattern in _SOURCES for path in folder.glob(pattern))
    return all(path.stat().st_mtime <= entry.stat().st_mtime for path in sources)


def _build(folder):
    """Returns what went wrong, if anything did."""
    if not (npm := shutil.which("npm")):
        return "it needs Node.js 20.19 or later, and npm is not on PATH"
    installed = folder / "node_modules/.package-lock.json"
    current = (
        installed.exists() and installed.stat().st_mtime >= (folder / "package-lock.json").stat().st_mtime
    )
    for command in ([] if current else [["ci"]]) + [["run", "build"]]:
        if subprocess.run([npm, *command], cwd=folder, check=False).returncode:
            shutil.rmtree(folder / "dist", ignore_errors=True)
            return f"`npm {' '.join(command)}` failed in {folder}"
    return None
