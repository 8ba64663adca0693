"""The ``jupyter sandbox`` command. Each module holds one command or a family of them.

Exit status: 0 on success, 1 on failure, 2 on wrong usage. A user's mistake never gives a traceback.
"""

import os
import sys
from importlib import import_module
from typing import Any

import click

from ..errors import SandboxError
from ..system import apparmor, logs

# command -> module. A module is imported only when one of its commands is wanted, and defines each as
# `<command>_command`.
_COMMANDS = {
    "setup": "setup",
    "doctor": "doctor",
    "install": "install",
    "policy": "policy",
    "ps": "kernels",
    "kill": "kernels",
    "stop": "kernels",
    "gc": "gc",
    "allow": "egress",
    "revoke": "egress",
    "ports": "ports",
    "forward": "ports",
    "audit": "audit",
    "diff": "undo",
    "undo": "undo",
    "staged": "staged",
    "apply": "staged",
    "discard": "staged",
    "checkpoint": "checkpoints",
    "checkpoints": "checkpoints",
    "rewind": "checkpoints",
    "fork": "pausing",
    "pause": "pausing",
    "resume": "pausing",
    "persist": "persist",
    "notebooks": "notebooks",
    "serve": "serve",
    "mcp": "mcp",
    "run": "run",
}
_MAKE_NAMESPACES = ("setup", "doctor")  # The others leave that to the supervisor.


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if sys.platform != "linux" and cmd_name != "audit":
            return import_module(f"{__name__}.elsewhere").command(cmd_name)
        module = import_module(f"{__name__}.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def main(self, args: Any = None, *others: Any, **options: Any) -> Any:
        """``args`` is None when the command is this process's own, and no other program has called it."""
        command = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
        if args is None and sys.platform == "linux" and command in _MAKE_NAMESPACES:
            apparmor.restart_permitted()
        return super().main(args, *others, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (SandboxError, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group("jupyter sandbox", cls=_Commands)
@click.version_option(package_name="jupyter-sandbox")
@click.option(
    "--debug",
    is_flag=True,
    envvar=logs.DEBUG_VARIABLE,
    help="Log each step, here and in each sandbox's processes.",
)
def main(debug: bool) -> None:
    """Set up, inspect and control Sandboxed Python kernels."""
    logs.configure(debug)
    if debug:
        os.environ[logs.DEBUG_VARIABLE] = "1"
