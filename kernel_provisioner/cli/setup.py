"""``jupyter sandbox setup``: get the runtimes, and build what the first kernel would otherwise wait for."""

import os
import sys
import time
from pathlib import Path

import click

from ..backends import obstacles
from ..client import service
from ..client.settings import resolve
from ..client.state import state_home
from ..control.maintenance import prepare
from ..errors import SandboxError
from ..policy import Policy, show_isolation
from ..runtimes import page_size, runsc
from . import gpu, images, microvm
from .policy import DEFAULT_KERNEL, kernel_config

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("setup")
@click.option(
    "--runsc-source",
    type=click.Choice(["auto", *runsc.SOURCES], case_sensitive=False),
    default="auto",
    show_default=True,
    help="Where gVisor comes from. auto keeps the last choice, else takes the first that works.",
)
@click.option("--kernel", default=DEFAULT_KERNEL, show_default=True, help="The kernelspec to build for.")
@click.option("--runtimes-only", is_flag=True, help="Start nothing, as when building a container image.")
@click.option("--no-microvm", is_flag=True, help="Do not download Firecracker and a guest kernel.")
@click.option("--firecracker", type=_FILE, help="Your own Firecracker, in place of the pinned release.")
@click.option("--jailer", type=_FILE, help="The jailer of that Firecracker. Only root needs it.")
@click.option("--guest-kernel", type=_FILE, help="Your own uncompressed Linux, in place of the pinned one.")
@click.option("--guest-initrd", type=_FILE, help="An initrd that loads that Linux's modules.")
def setup_command(
    runsc_source: str, kernel: str, runtimes_only: bool, no_microvm: bool, **files: Path | None
) -> None:
    """Get the runtimes, and build the image and snapshot. Needs no root, and is safe to repeat."""
    if service.socket_path() and not service.is_administrator():
        from .doctor import try_kernel

        click.echo(
            "The machine's service has the runtimes. Starting a kernel there, which builds its snapshot."
        )
        status, text = try_kernel(kernel)
        if status == "fail":
            raise SandboxError(text)
        return click.echo(text)
    config = kernel_config(kernel)
    python = config.pop("python", sys.executable)
    checks_service = service.is_administrator() and not runtimes_only
    if service.is_administrator():  # The service need not be running, and builds for each user by itself.
        state = Path(os.environ.get("JUPYTER_SANDBOX_HOME") or service.STATE).resolve()
        policy, runtimes_only, memory_is_default = Policy(), True, True
    else:
        resolved = resolve(Path.cwd(), kernelspec=config)
        policy, state, memory_is_default = resolved.policy, state_home(), resolved.memory_is_default

    page_size.check(policy.isolation)
    required = policy.isolation == "microvm"
    try:
        path = runsc.install_runsc(state, runsc_source, click.echo, images.progress(), gpu.driver())
        click.echo(f"gVisor: {path} ({runsc.runsc_release(path) or 'no release date'})")
    except SandboxError as error:
        if policy.isolation in ("auto", "gvisor"):
            raise
        click.echo(f"No gVisor: {error}")
    own = {name.removeprefix("guest_"): path for name, path in files.items() if path}
    if own or not (no_microvm or policy.isolation in ("gvisor", "container") or policy.gpus):
        microvm.get_runtime(state, own, required, images.progress())
    if checks_service and (obstacle := obstacles.explain_to_administrator()):
        raise SandboxError(f"No sandbox can start in the service yet.\n{obstacle}")
    if runtimes_only:
        return
    if found := obstacles.explain():
        raise SandboxError("\n".join(["No sandbox can start on this machine yet.", *found]))

    if policy.isolation == "auto" and not policy.gpus:
        microvm.try_boot(state)
    images.fetch(policy.image)
    click.echo(f"Building the image and snapshot for {python if policy.image == 'host' else policy.image}")
    started = time.monotonic()
    isolation = show_isolation(prepare(policy, python, state, images.progress(), memory_is_default))
    click.echo(f"Ready after {time.monotonic() - started:.1f} s: {kernel} runs with {isolation} isolation.")
    gpu.set_up(state)
