"""``checkpoint``, ``checkpoints`` and ``rewind``: saving a kernel between cells, and going back there."""

import json
import time

import click
import msgspec

from .. import undo
from ..audit import resolve_id
from ..client.state import state_home
from ..control import checkpoints, sandboxes
from ..errors import SandboxError
from ..policy import show_size
from .text import inert

_id_argument = click.argument("kernel", metavar="ID")


@click.command("checkpoint")
@_id_argument
@click.option("--label", metavar="TEXT", help="A name for it, which `rewind --to` also takes.")
def checkpoint_command(kernel: str, label: str | None) -> None:
    """Save an idle kernel's variables, processes and files, and print the checkpoint's id.

    ID is a running kernel's id, a unique prefix of it, or `last`.
    """
    click.echo(checkpoints.take(sandboxes.find(kernel), label).id)


@click.command("checkpoints")
@_id_argument
@click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")
@click.option("--remove", metavar="CHECKPOINT", help="Remove the checkpoint with this id or label.")
def checkpoints_command(kernel: str, as_json: bool, remove: str | None) -> None:
    """List a kernel's checkpoints, oldest first. CELL is the last cell that had run."""
    if remove is not None:
        return checkpoints.remove(sandboxes.find(kernel), remove)
    state = state_home()
    found = checkpoints.index(state, resolve_id(state, kernel)).checkpoints
    if as_json:
        for each in found:
            click.echo(json.dumps(msgspec.to_builtins(each)))
        return
    click.echo(
        "ID        CELL  TIME                 SIZE       LABEL" if found else "There are no checkpoints."
    )
    for each in found:
        taken = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.time))
        size, label = (
            show_size(max(1, each.size >> 20) << 20),
            inert(each.label or "(automatic)" * each.automatic),
        )
        click.echo(f"{each.id:<10}{each.cell:<6}{taken:<21}{size:<11}{label}".rstrip())


@click.command("rewind")
@_id_argument
@click.option("--cell", type=click.IntRange(1, 1 << 53), metavar="N", help="Go back to before this cell.")
@click.option("--to", metavar="CHECKPOINT", help="Go to the checkpoint with this id or label.")
@click.option("--force", is_flag=True, help="Go ahead despite conflicts, or if the present cannot be saved.")
def rewind_command(kernel: str, cell: int | None, to: str | None, force: bool) -> None:
    """Put a kernel's variables and files back as they were at a checkpoint, by default the latest.

    ID is a running kernel's id, a unique prefix of it, or `last`. Cells are numbered as in `audit show`.
    """
    if cell is not None and to is not None:
        raise click.UsageError("Give --cell or --to, and not both.")
    sandbox = sandboxes.find(kernel)
    wanted = cell or to or checkpoints.index(state_home(), sandbox.id).latest
    if not wanted:
        raise SandboxError("This kernel has no checkpoint. `jupyter sandbox checkpoint` takes one.")
    try:
        rewound = checkpoints.rewind(sandbox, wanted, force)
    except undo.Conflict as conflict:
        advice = "Add --force to go ahead. What it overwrites is kept in the undo store."
        raise click.ClickException(inert(f"{conflict}\n{advice}", keep="\n")) from None
    except SandboxError as error:  # Its text may hold a name that the guest chose.
        raise click.ClickException(inert(str(error))) from None
    files, point = rewound.files, rewound.checkpoint
    for change in files.restored:
        click.echo(inert(f"{'restored' if change['before'] else 'removed':<9}{change['path']}"))
    if more := files.count - len(files.restored):
        click.echo(f"and {more:,} more")
    for change in files.left:
        click.echo(inert(f"{'left':<9}{change['path']}  ({change['unrestorable']})"))
    click.echo(f"Rewound to checkpoint {point.id}, from after cell {point.cell}.")
    if rewound.previous:
        click.echo(f"To take that back: jupyter sandbox rewind {sandbox.id[:8]} --to {rewound.previous.id}")
    for warning in files.warnings:
        click.echo(f"Warning: {inert(warning)}", err=True)
    if files.left:
        raise click.ClickException("Some files could not be put back.")
