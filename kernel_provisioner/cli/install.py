"""``jupyter sandbox install``: a kernelspec with settings of its own, for this or another environment."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import click
from jupyter_core.paths import jupyter_data_dir

from ..errors import SandboxError
from ..images.oci.engine import NoEngine
from ..system.atomic import write_file
from . import images
from .options import checked_settings, interpreter, setting_options
from .policy import DEFAULT_KERNEL, PROVISIONER


def kernelspec(display_name: str, config: dict[str, Any]) -> dict[str, Any]:
    """``argv`` is never ipykernel, so that a client that ignores provisioners runs nothing unsandboxed."""
    return {
        "argv": [sys.executable, "-P", "-m", "kernel_provisioner.cli.launch", "{connection_file}"],
        "display_name": display_name,
        "language": "python",
        "interrupt_mode": "signal",
        "metadata": {
            "debugger": True,
            "supported_encryption": ["curve"],
            "kernel_provisioner": {"provisioner_name": PROVISIONER, "config": config},
        },
    }


@click.command("install")
@click.option("--name", default=DEFAULT_KERNEL, show_default=True, help="The name that `papermill -k` takes.")
@click.option("--display-name", help="The name in JupyterLab's launcher.")
@click.option("--python", help="Another environment, or its interpreter. It needs only ipykernel.")
@click.option("--user", is_flag=True, help="Install for this user: the default for a new name.")
@click.option("--sys-prefix", is_flag=True, help="Install into the environment that runs this command.")
@click.option("--prefix", type=click.Path(path_type=Path), help="Install under PREFIX/share/jupyter.")
@click.option("--force", is_flag=True, help="Replace a kernel of this name that is not sandboxed.")
def install_command(
    name: str,
    display_name: str | None,
    python: str | None,
    user: bool,
    sys_prefix: bool,
    prefix: Path | None,
    force: bool,
    **given: Any,
) -> None:
    """Write a kernelspec with the given settings.

    Repeat an option to give a list: --allow-hosts @pip --allow-hosts example.org
    """
    if user + sys_prefix + (prefix is not None) > 1:
        raise click.UsageError("Give only one of --user, --sys-prefix and --prefix.")
    name = name.lower()  # As Jupyter looks it up.
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,127}", name):
        raise click.BadParameter("use letters, digits, '.', '-' and '_'.", param_hint="--name")
    config = checked_settings(given, "Cannot install")
    if python is not None and config.get("image", "host") != "host":
        raise click.UsageError("Give only one of --python and --image: an image brings its own Python.")
    if python is not None:
        config["python"] = interpreter(python)
    # The wheel's own kernel is in this environment, where Jupyter may well look first.
    own = Path(sys.prefix, "share/jupyter/kernels", name)
    replaces_own = bool(config) and not user and prefix is None and _picked(name) == own.resolve()
    if sys_prefix or replaces_own:
        prefix = Path(sys.prefix)
    folder = (prefix / "share/jupyter" if prefix else Path(jupyter_data_dir())) / "kernels" / name
    target = folder / "kernel.json"
    if target.exists() and PROVISIONER.encode() not in target.read_bytes() and not force:
        raise SandboxError(f"{target} is a kernel that is not sandboxed. Choose another --name, or --force.")
    try:
        images.fetch(config.get("image", "host"))
    except NoEngine as error:
        click.secho(f"{error} The kernel will try again as it starts.", fg="yellow", err=True)
    default = "Sandboxed Python" if name == DEFAULT_KERNEL else f"Sandboxed Python ({name})"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(target, f"{json.dumps(kernelspec(display_name or default, config), indent=2)}\n".encode())
    except OSError as error:
        raise SandboxError(
            f"Cannot write {target}: {error.strerror}. Instead, give --user and a new --name."
        ) from None
    click.echo(f"Installed the kernel {name} in {folder}")
    if config and name == DEFAULT_KERNEL and folder == own:
        click.echo(
            "Upgrading jupyter-sandbox resets this kernel. One with another --name keeps its settings."
        )
    if config or name != DEFAULT_KERNEL:
        _warn_if_unreachable(name, folder)


def _picked(name: str) -> Path | None:
    """The folder in which Jupyter finds the kernel ``name``."""
    from jupyter_client.kernelspec import KernelSpecManager

    found = KernelSpecManager(ensure_native_kernel=False).find_kernel_specs().get(name)
    return Path(found).resolve() if found else None


def _warn_if_unreachable(name: str, folder: Path) -> None:
    """Settings in a kernelspec that Jupyter does not pick would only seem to hold."""
    picked = _picked(name)
    if picked is None:
        click.secho(f"Jupyter does not look there. Add {folder.parents[1]} to JUPYTER_PATH.", err=True)
    elif picked != folder.resolve():
        click.secho(
            f"Jupyter picks {picked} for this name, so these settings are NOT in force. "
            "Choose another --name, or replace that kernel with --sys-prefix or --prefix.",
            fg="yellow",
            err=True,
        )


install_command.params += setting_options()
