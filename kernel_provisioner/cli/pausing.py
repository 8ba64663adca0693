"""``fork``, ``pause`` and ``resume``."""

import asyncio
import os
from contextlib import ExitStack

import click

from .. import records
from ..api import forking
from ..api.kernel import Kernel
from ..client import service
from ..client.state import state_home
from ..control import checkpoints, pausing
from ..control.sandboxes import RunningSandbox
from ..errors import SandboxError
from ..system import locks

_BRIEF = 1.0  # Seconds that a pause waits for another caller's call.

_id_argument = click.argument("kernel", metavar="ID")


def _refuse_root() -> None:
    if service.is_administrator():
        raise SandboxError("The service's administrator has no sandboxes. Do this as the sandbox's user.")


@click.command("fork")
@_id_argument
@click.option(
    "--from", "point", metavar="CHECKPOINT", help="Start from the checkpoint with this id or label."
)
def fork_command(kernel: str, point: str | None) -> None:
    """Copy a sandbox with its variables and processes, and print the id of the copy.

    The copy is detached, and its changes to the project are staged. ID is a kernel's id, a unique prefix of
    it, or `last`.
    """

    async def start() -> None:
        await fork.start(forking.plan(state_home(), parent, point, {}), detached=True)
        await fork.close(for_good=False)

    _refuse_root()
    parent, fork = pausing.find(kernel).id, Kernel({}, {})
    asyncio.run(start())
    click.echo(fork.id)


@click.command("pause")
@_id_argument
def pause_command(kernel: str) -> None:
    """Save an idle sandbox to disk, and free its memory and processes. Its lifetime runs on."""
    sandbox, state = pausing.find(kernel), state_home()
    if isinstance(sandbox, RunningSandbox):
        with ExitStack() as opened:
            folder = records.folder_of(state, sandbox.id)
            if not service.is_administrator() and folder.exists():  # Root opens nothing of a user's.
                calls = os.open(folder / "calls", os.O_RDWR | os.O_CREAT, 0o600)
                opened.callback(os.close, calls)
                if not locks.acquire(calls, timeout=_BRIEF):
                    raise SandboxError("A cell is running. Wait for it, or interrupt it.")
            pausing.pause(sandbox, state)
    click.echo(f"Paused {sandbox.id}.")


@click.command("resume")
@_id_argument
def resume_command(kernel: str) -> None:
    """Start a paused sandbox again. One whose owner has gone is then detached."""

    async def launch() -> None:
        await (handle := Kernel({}, {})).connect(sandbox.id)
        await handle.close(for_good=False)

    sandbox = pausing.find(kernel)
    if isinstance(sandbox, RunningSandbox):
        checkpoints.resume(sandbox)
    else:
        _refuse_root()
        asyncio.run(launch())
    click.echo(f"{sandbox.id} is running.")
