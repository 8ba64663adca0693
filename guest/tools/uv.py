"""Runs uv so that it installs where pip does: in the layer, the virtual environment on top of the host's.

uv deletes a project's environment when it wants another Python. So it is not given the layer itself, but a
read-only folder whose ``bin/python`` starts the layer's. uv asks that Python where to install.

uv takes no notice of the host's packages, which reach the layer by a .pth file. It would download them again,
and the copies would shadow modules that the kernel has loaded. So while it runs, each of them has a *stub* in
the layer: a .dist-info folder that links to the host's metadata, and lists no file but its own. Between runs
the stubs are kept aside, because a rename costs much less than making one.

This file runs as a script, with the layer's Python.
"""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

_TOOLS = Path(__file__).parents[1]
_SITE = Path(sysconfig.get_path("purelib"))
_ASIDE = Path(sys.prefix, ".stubs")
_MARK = "SANDBOX_STUB"  # kernel/startup.py looks for these two as well.
_LINKED = ("METADATA", "WHEEL", "entry_points.txt", "direct_url.json", "uv_cache.json", "uv_build.json")

_INSTALLING = {"add", "remove", "run", "sync"}
_ON_A_PROJECT = {*_INSTALLING, "export", "lock", "tree", "version"}
# Those of uv's options that can come before its command, and take a value.
_WITH_A_VALUE = {
    *("--allow-insecure-host", "--cache-dir", "--color", "--config-file", "--directory", "--project"),
    *("--preview-features", "--python-preference"),
}


def _command_index(arguments: list[str]) -> int:
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in _WITH_A_VALUE else 1
    return index


def _find_uv() -> str:
    folders = [each for each in os.get_exec_path() if each != str(_TOOLS / "bin")]
    found = os.environ.pop("JUPYTER_SANDBOX_UV", None) or shutil.which("uv", path=os.pathsep.join(folders))
    return found or sys.exit("uv is not on PATH. Run `%pip install uv`.")


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _packages(folder: Path) -> dict[str, Path]:
    return {_normal(each.name.partition("-")[0]): each for each in folder.glob("*.dist-info")}


def _locked_names() -> set[str]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        with suppress(OSError):
            return set(re.findall(r'(?m)^name = "(.+)"', (folder / "uv.lock").read_text(errors="replace")))
    return set()


def _place_stubs(only: set[str] | None) -> None:
    seen = set(_packages(_SITE))
    for folder in map(Path, sys.path):
        for name, source in _packages(folder).items():
            if name not in seen and (only is None or name in only):
                with suppress(OSError):  # Another uv has just placed it, or uv will install the package.
                    _stub(source).rename(_SITE / source.name)
            seen.add(name)


def _stub(source: Path) -> Path:
    stub = _ASIDE / source.name
    linked = sorted(set(_LINKED).intersection(os.listdir(source)))
    if not (stub / "RECORD").exists() or set(os.listdir(stub)) != {*linked, _MARK, "RECORD"}:
        shutil.rmtree(stub, ignore_errors=True)
        stub.mkdir(parents=True)
        for name in linked:
            (stub / name).symlink_to(source / name)
        (stub / _MARK).touch()
        (stub / "RECORD").write_text(
            "".join(f"{stub.name}/{name},,\n" for name in (*linked, _MARK, "RECORD"))
        )
    return stub


def _remove_stubs() -> None:
    for mark in list(_SITE.glob(f"*.dist-info/{_MARK}")):
        try:
            mark.parent.rename(_ASIDE / mark.parent.name)
        except OSError:
            shutil.rmtree(mark.parent, ignore_errors=True)


def _run(argv: list[str]) -> int:
    """uv gets an interrupt from the process group itself. Other signals are passed on."""
    signal.signal(signal.SIGINT, lambda *_: None)
    process = subprocess.Popen(argv, close_fds=False)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: process.send_signal(received))
    status = process.wait()
    return status if status >= 0 else 128 - status


def main(arguments: list[str]) -> int:
    uv, environ = _find_uv(), os.environ
    index = _command_index(arguments)
    command, rest = "".join(arguments[index : index + 1]), arguments[index + 1 :]
    is_active = environ.get("VIRTUAL_ENV", sys.prefix) == sys.prefix
    is_for_projects = environ.get("UV_PROJECT_ENVIRONMENT") == str(_TOOLS / "environment")
    if command == "venv" and is_for_projects:
        if not rest:
            print(f"The sandbox's environment, {sys.prefix}, is ready and active.", file=sys.stderr)
            return 0
        del environ["UV_PROJECT_ENVIRONMENT"]
    if command in _ON_A_PROJECT and is_for_projects:
        environ.setdefault("UV_PYTHON", sys.executable)  # Packages for another Python could not be imported.
        if is_active:
            environ.pop("VIRTUAL_ENV", None)  # Or uv warns that it differs, and `--active` could delete it.
        if command == "sync" and not {"--exact", "--inexact"} & set(rest):
            rest = ["--inexact", *rest]  # The kernel may be using what pip has installed.
    if command == "pip" and is_active:
        rest = [each for each in rest if each != "--system"]  # The system's Python is read-only.
        environ.pop("UV_SYSTEM_PYTHON", None)
        environ["VIRTUAL_ENV"] = sys.prefix
    argv = [uv, *arguments[: index + 1], *rest]
    if not (is_active if command == "pip" else command in _INSTALLING and is_for_projects):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(uv, argv)

    with open(__file__) as lock:  # The last of several runs at once takes the stubs away.
        fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            # `uv remove` would report that it has removed every stub that the project does not need.
            _place_stubs(_locked_names() if command == "remove" else None)
            status = _run(argv)
        finally:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_stubs()
    if (
        status == 2
        and command != "pip"
        and any(each.partition("=")[0] in ("-p", "--python") for each in rest)
    ):
        print(
            "The sandbox's environment keeps the kernel's Python. For another Python, begin the command with "
            "UV_PROJECT_ENVIRONMENT=/tmp/environment.",
            file=sys.stderr,
        )
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
