"""What ``setup`` and ``doctor`` do about GPUs."""

import json
import os
import sys
from contextlib import closing
from pathlib import Path

import click
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.paths import jupyter_data_dir

from ..client.settings import resolve
from ..errors import SandboxError
from ..policy import Policy
from ..system.atomic import write_file
from .install import kernelspec
from .policy import kernel_config

KERNEL = "sandboxed-python-gpu"


def driver() -> str | None:
    """The version of NVIDIA's driver, for which ``setup`` chooses a runsc. ``set_up`` reports a fault."""
    from ..backends.gvisor.nvidia import find_driver

    try:
        found = find_driver()
    except (SandboxError, OSError):
        return None
    return found.version if found else None


def set_up(state: Path) -> None:
    """Where there is a GPU, install its kernel and build for it. A lack here does not fail ``setup``."""
    from ..backends.gvisor.nvidia import find_driver

    try:
        if find_driver():
            _install()
            click.echo(f"{KERNEL}: {_prepare(state)}")
    except (SandboxError, OSError) as error:
        click.secho(f"{KERNEL} will not start yet. {error}", fg="yellow", err=True)


def _is_installed() -> bool:
    return KERNEL in KernelSpecManager(ensure_native_kernel=False).find_kernel_specs()


def _settings(kernel: str) -> tuple[Policy, str]:
    """A kernelspec's policy in this folder, and its Python."""
    config = kernel_config(kernel)
    python = config.pop("python", sys.executable)
    return resolve(Path.cwd(), kernelspec=config).policy, python


def _install() -> None:
    if _is_installed():
        return  # It may hold the user's own settings.
    # It names no isolation, so that a policy which insists on a microVM refuses it and is not overruled.
    spec = kernelspec("Sandboxed Python (GPU)", {"gpus": "all"})
    folder = Path(jupyter_data_dir(), "kernels", KERNEL)
    folder.mkdir(parents=True, exist_ok=True)
    write_file(folder / "kernel.json", f"{json.dumps(spec, indent=2)}\n".encode())
    click.echo(f"Installed the kernel {KERNEL} in {folder}")


def _prepare(state: Path) -> str:
    from ..backends import snapshots
    from ..protocol.launch import Order
    from ..warden.worker import plan

    policy, python = _settings(KERNEL)
    image, shape, (backend, *_) = plan(Order.of(policy, python, os.environ), state)
    with closing(snapshots.ensure(backend, image, shape, state)) as snapshot:
        how = backend.why_cold(snapshot.folder) or "It is restored from a snapshot taken before CUDA starts."
    return f"{backend.describe()}. {how}"


def examine(state: Path, kernel: str = KERNEL) -> tuple[bool, str]:
    """Whether nothing is amiss with this machine's GPUs, if it has any, and a sentence that says so."""
    from ..backends.gvisor import drivers, nvidia

    try:
        if not (found := nvidia.find_driver()):
            return True, nvidia.why_none()
        match = drivers.match(state, found.version, _allows_unlisted(kernel))
        found.pick("all")
        found.files()
    except (SandboxError, OSError) as error:
        return False, str(error)
    text = f"{', '.join(map(str, found.gpus))}, with driver {found.version}, which {match.runsc}"
    text += f" does not list (weaker). {match.caveat}" if match.caveat else " supports."
    return not match.caveat, f"{text} `jupyter sandbox doctor --kernel {KERNEL}` starts a kernel there."


def _allows_unlisted(kernel: str) -> bool:
    """The setting of ``kernel`` if it has a GPU, else that of the kernel which ``setup`` installs."""
    policy = _settings(kernel)[0]
    if not policy.gpus and _is_installed():
        policy = _settings(KERNEL)[0]
    return policy.unlisted_gpu_driver == "allow"
