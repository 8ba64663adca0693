"""``jupyter sandbox run``: any command, in a sandbox on this folder."""

import asyncio
import gc
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

from ..client.launch import working_folder
from ..client.settings import resolve
from ..errors import SandboxError
from ..policy import places
from ..policy.project import locate
from .foreground import FAILED, Foreground
from .one_cell import OneCell
from .options import checked_settings, interpreter, setting_options
from .standard_streams import find_terminal, open_missing
from .text import inert


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--python", help="Another environment, or its interpreter. It needs only ipykernel.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run_command(command: tuple[str, ...], python: str | None, **given: Any) -> None:
    """Run a command in a sandbox on this folder, with its terminal, streams and exit status.

    It may run for the sandbox's whole lifetime, unless cell_timeout or task_timeout is set. Ctrl-] three
    times ends an interactive command that will not stop, and Ctrl-C three times any other.

    Beside the command's own, the exit status is 124 at a time limit, 125 if the sandbox fails, 126 if the
    command cannot be run, and 127 if it is not found. Repeat an option to give a list.
    """
    open_missing()
    try:
        folder = working_folder(None)
        settings = _for_a_command(folder, checked_settings(given, "Cannot run"))
        box = OneCell(folder, settings | {"python": python and interpreter(python)})
        with find_terminal() or nullcontext() as terminal:
            status = asyncio.run(Foreground(box, list(command), terminal).run())
    except (SandboxError, OSError) as error:
        click.echo(f"Error: {inert(str(error), keep=os.linesep)}", err=True)
        status = FAILED
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    gc.freeze()  # Python then exits sooner.
    sys.exit(status)


def _for_a_command(folder: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The profile's limits for cells are lifted, but none that someone has set."""
    resolved = resolve(folder, kernelspec=given)
    policy = resolved.policy
    lifted = {
        name: resolved.ceilings.get(name) or "off"
        for name in ("cell_timeout", "task_timeout")
        if resolved.origins[name].layer == "profile"
    }
    project = locate(folder, policy.project, places.home_of(os.environ))
    if policy.project is None and not folder.is_relative_to(project):
        # A notebook in the home folder is moved aside. A command is refused instead.
        given = given | {"project": str(folder)}
    return given | lifted


run_command.params += setting_options()
