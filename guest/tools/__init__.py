"""Fills the folder through which everyday tools are fitted to the sandbox.

It lies in the guest's memory, so it is this kernel's own, and outlasts a reinstall on the host. The agent
writes it before any of the user's code runs. This is a convenience, and no guarantee rests on it.

    bin/          launchers, first on PATH
    python/       on PYTHONPATH, so that each Python gets the hooks of kernel/startup.py
    environment/  what uv takes for a project's environment: see uv.py
    programs/     the user's own programs, bound from the files gate
"""

from __future__ import annotations

import os
import py_compile
import shlex
import shutil
import sys

from ..machine import Message

FOLDER = "/run/sandbox-tools"

_GUEST = os.path.dirname(os.path.dirname(__file__))
_MODULES = {
    "python/sitecustomize.py": "kernel/startup.py",
    "lib/polling.py": "tools/polling.py",
    "lib/uv_launcher.py": "tools/uv.py",
}


class Tools:
    """Created before the snapshot, with the request that starts the kernel."""

    def __init__(self, config: Message, owner: int) -> None:
        self._owner = owner
        self._layer = layer = os.path.dirname(os.path.dirname(config["python"]))
        self._path = config["env"]["PATH"]
        for name, source in _MODULES.items():
            with open(f"{_GUEST}/{source}") as file:
                text = file.read()
            if source == "kernel/startup.py":
                version = "python{}.{}".format(*sys.version_info)
                site = f"{layer}/lib/{version}/site-packages"
                text += f"\ncustomize({config['prefix']!a}, {site!a})\n"
            _write(f"{FOLDER}/{name}", text)
            py_compile.compile(f"{FOLDER}/{name}")
        python = shlex.quote(config["python"])
        _script("lib/uv", f"exec {python} -I {FOLDER}/lib/uv_launcher.py")
        _script("lib/uvx", f"exec {FOLDER}/lib/uv tool uvx")
        _script("environment/bin/python", f"exec {python}")
        _script("environment/bin/python3", f"exec {python}")
        with open(f"{layer}/pyvenv.cfg") as file:
            _write(f"{FOLDER}/environment/pyvenv.cfg", file.read())
        for folder in ("environment/bin", "environment"):
            os.chmod(f"{FOLDER}/{folder}", 0o555)
        _make_folder(f"{FOLDER}/bin")
        self._has_uv = bool(shutil.which("uv", path=self._path))
        if self._has_uv:
            _offer_uv()

    def claim(self, request: Message, env: dict[str, str]) -> None:
        """Write what the host has sent for this kernel. The shares are bound already."""
        for path, text in request["files"].items():
            _write(path, text, self._owner if not path.startswith(FOLDER) else 0)
        if not self._has_uv and any(map(os.path.exists, (f"{FOLDER}/programs/uv", f"{self._layer}/bin/uv"))):
            _offer_uv()
        for name, arguments in request["arguments"].items():
            if program := shutil.which(name, path=env.get("PATH", self._path)):
                _script(f"bin/{name}", f"exec {shlex.join([program, *arguments])}")


def _offer_uv() -> None:
    """Only where there is a uv, because programs choose their installer by what they find on PATH."""
    for name in ("uv", "uvx"):
        os.symlink(f"../lib/{name}", f"{FOLDER}/bin/{name}")


def _script(name: str, command: str) -> None:
    _write(f"{FOLDER}/{name}", f'#!/bin/sh\n{command} "$@"\n', mode=0o755)


def _write(path: str, text: str, owner: int = 0, mode: int = 0o644) -> None:
    _make_folder(os.path.dirname(path), owner)
    with open(path, "wb") as file:
        file.write(text.encode("utf-8", "surrogateescape"))
        os.fchmod(file.fileno(), mode)
        if owner:
            os.fchown(file.fileno(), owner, owner)


def _make_folder(path: str, owner: int = 0) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path), owner)
        os.mkdir(path)
        os.chown(path, owner, owner)
        os.chmod(path, 0o755)
