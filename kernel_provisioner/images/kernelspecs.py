"""The sandboxed kernels as a program inside a sandbox finds them: each starts an ipykernel right there."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..policy import places
from .host import LAYER, TOOLS

FOLDER = f"{TOOLS}/jupyter"  # First on the guest's JUPYTER_PATH.

_MAX_KERNELS = 64
_MAX_FILE = 64 << 10
_MAX_TITLE = 200  # Characters.


def for_guest(python: str, image: str, prefix: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Each kernelspec's path and text. Only names and titles come from the host's, which may hold secrets."""
    files = {}
    for name, (title, config) in (
        {"sandboxed-python": ("Sandboxed Python", {})} | _installed(prefix, environ)
    ).items():
        argv = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]
        if config.get("python", python) != python or config.get("image", image) != image:
            refusal = f"The kernel {name} has another Python than this sandbox. Start it outside the sandbox."
            argv = ["-c", "import sys; sys.exit(sys.argv[1])", refusal]
        spec = {"argv": [f"{LAYER}/bin/python", *argv], "display_name": title, "language": "python"}
        files[f"{FOLDER}/kernels/{name}/kernel.json"] = json.dumps(spec)
    return files


def _installed(prefix: str, environ: Mapping[str, str]) -> dict[str, tuple[str, dict[str, Any]]]:
    found: dict[str, tuple[str, dict[str, Any]]] = {}
    for file in _files(prefix, environ):
        with (
            suppress(OSError, ValueError, LookupError, TypeError, RecursionError),
            open(file, "rb") as stream,
        ):
            spec = json.loads(stream.read(_MAX_FILE))
            provisioner = spec["metadata"]["kernel_provisioner"]
            if provisioner["provisioner_name"] == "sandbox-provisioner" and len(found) < _MAX_KERNELS:
                config = dict(provisioner.get("config") or {})
                found.setdefault(file.parent.name.lower(), (str(spec["display_name"])[:_MAX_TITLE], config))
    return found


def _files(prefix: str, environ: Mapping[str, str]) -> Iterator[Path]:
    chosen = filter(os.path.isabs, environ.get("JUPYTER_PATH", "").split(os.pathsep))
    shared = (f"{each}/share/jupyter" for each in (prefix, "/usr/local", "/usr"))
    for folder in (*chosen, str(places.jupyter_data(environ)), *shared):
        with suppress(OSError):
            names = [name for name in sorted(os.listdir(f"{folder}/kernels")) if name.isascii()]
            yield from filter(
                os.path.isfile, (Path(folder, "kernels", name, "kernel.json") for name in names)
            )
