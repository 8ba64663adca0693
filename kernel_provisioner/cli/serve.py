"""``jupyter sandbox serve``: the machine's service."""

import os
import sys
from pathlib import Path

import click

from ..client import service
from ..errors import SandboxError
from ..policy.places import ADMIN_FILE
from ..system import apparmor
from ..system.logs import DEBUG_VARIABLE

# All that the service inherits. Its users' processes are forked from it.
_INHERITED = ("LANG", "LC_ALL", "LD_LIBRARY_PATH", "NOTIFY_SOCKET", DEBUG_VARIABLE)
_PATH = click.Path(path_type=Path)


@click.command("serve", context_settings={"show_default": True})
@click.option("--config", type=_PATH, default=ADMIN_FILE, help="The administrator's file.")
@click.option(
    "--socket", type=_PATH, default=service.SOCKET, envvar=service.VARIABLE, help="Where to listen."
)
@click.option(
    "--state",
    type=_PATH,
    default=service.STATE,
    envvar="JUPYTER_SANDBOX_HOME",
    help="Runtimes, the signing key, and each user's logs and snapshots.",
)
@click.option(
    "--user", default="jupyter-sandbox", help="The service's own account, or a uid that nobody has."
)
def serve_command(config: Path, socket: Path, state: Path, user: str) -> None:
    """Run sandboxes for all the users of this machine, until SIGTERM. Needs root."""
    if sys.platform != "linux" or os.geteuid() != 0:
        raise SandboxError(
            "The service must be started by root, on Linux. It acts for each user as that user."
        )
    environ = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environ["PATH"] = ":".join(filter(os.path.isabs, os.get_exec_path()))
    arguments = map(str, (config.absolute(), socket.absolute(), state.resolve(), user))
    os.chdir("/")
    argv = apparmor.permitted([sys.executable, "-P", "-s", "-m", "kernel_provisioner.service", *arguments])
    os.execve(argv[0], argv, environ)
