"""Tries each backend, in temporary folders and with none of the user's own settings."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...backends.container import find_runc
from ...backends.firecracker import run_trial
from ...client import service
from ...client.settings import temporary_parent
from ...client.state import state_home
from ...control import sandboxes
from ...errors import Code, SandboxError
from ...runtimes.runsc import find_runsc
from ...system.paths import private_directory, remove_tree
from ..policy import kernel_config
from . import essentials, starts
from .public_text import explain
from .steps import Step

_BACKENDS = ("gvisor", "microvm", "container")


def try_each(kernel: str) -> Iterator[Step]:
    if service.is_administrator():
        yield Step("doctor", "backends", "warn", "To try them in the service, run this as an ordinary user.")
        return
    python = sys.executable
    with suppress(SandboxError):  # One of doctor's own checks has said why.
        python = kernel_config(kernel).get("python") or python
    has_started = False
    with _workplace() as folder:
        for backend in _BACKENDS:
            if obstacle := _obstacle(backend):
                yield Step(backend, "start", "warn", obstacle)
                continue
            try:
                yield from essentials.run(backend, python, private_directory(folder / backend))
            except essentials.NotStarted as error:
                # Only the service knows which backends it should have.
                may_be_so = service.socket_path() or error.code is Code.REFUSED
                yield Step(backend, "start", "warn" if may_be_so else "fail", str(error))
                continue
            has_started = True
            yield from starts.of_backend(backend, python, private_directory(folder / f"{backend}-starts"))
        if has_started:
            yield starts.of_plain_kernel(python, private_directory(folder / "plain"))
        else:
            yield Step("doctor", "backends", "fail", "No sandbox started.")


def _obstacle(backend: str) -> str | None:
    if service.socket_path():
        return None
    try:
        if backend == "microvm":
            return run_trial(state_home())
        find_runsc(state_home()) if backend == "gvisor" else find_runc()
    except (SandboxError, OSError) as error:
        return explain(error)
    return None


@contextmanager
def _workplace() -> Iterator[Path]:
    """A folder for projects. Until the block ends, the state directory is a temporary one too."""
    with ExitStack() as stack:
        parent = temporary_parent()
        if service.socket_path() and not parent:  # It may have a /tmp of its own.
            parent = os.getcwd()
        folder = _temporary(stack, parent)
        (folder / "sandbox.toml").touch(0o600)
        variables = {"JUPYTER_SANDBOX_POLICY": str(folder / "sandbox.toml")}
        variables[essentials.VARIABLE] = os.urandom(16).hex()
        if not service.socket_path():
            state = _temporary(stack, private_directory(state_home()))
            _lend(state_home(), state)
            stack.callback(sandboxes.stop_all, state)
            variables["JUPYTER_SANDBOX_HOME"] = str(state)
        for name, value in variables.items():
            stack.callback(_set, name, os.environ.get(name))
            _set(name, value)
        yield folder


def _temporary(stack: ExitStack, parent: Path | str | None) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="jupyter-sandbox-report-", dir=parent)).resolve()
    stack.callback(remove_tree, folder)
    return folder


def _set(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _lend(real: Path, temporary: Path) -> None:
    """Share what is slow to get. A hard link would change a layer's time, and make its snapshots stale."""
    (temporary / "runtimes").symlink_to(real / "runtimes")
    layers = private_directory(temporary / "images" / "layers")
    for layer in real.glob("images/layers/*.squashfs"):
        with suppress(FileNotFoundError):
            shutil.copy(layer.with_suffix(".checksums"), layers)
            (layers / layer.name).symlink_to(layer)
