"""``jupyter sandbox staged``, ``apply`` and ``discard``: changes that wait outside the project."""

import json
import time
from dataclasses import asdict

import click

from ..client.state import state_home
from ..control import staging
from .text import inert
from .undo import change_line, counted, id_argument, inert_errors, json_option, kernel_id, warn


@click.command("staged")
@click.option("--json", "as_json", is_flag=True, help="One JSON object for each kernel.")
def staged_command(as_json: bool) -> None:
    """List the kernels, running or ended, that have staged changes."""
    found = staging.waiting(state_home())
    for each in found:
        if as_json:
            click.echo(json.dumps(asdict(each)))
            continue
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.last_used))
        what = each.problem or f"{each.changes:,} staged" + f", {each.conflicts} in conflict" * bool(
            each.conflicts
        )
        click.echo(inert(f"{each.id}  {'running' if each.running else when:<16}  {each.project}  {what}"))
    if not found and not as_json:
        click.echo("No kernel has staged changes.", err=True)


@click.command("apply")
@id_argument
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--force", is_flag=True, help="Also overwrite changes from outside. Undo brings them back.")
@json_option
def apply_command(kernel: str, paths: tuple[str, ...], force: bool, as_json: bool) -> None:
    """Put a kernel's staged changes into the project: all of them, or those at or beneath each PATH.

    ID is a kernel's id, a unique prefix of it, or `last`. A PATH is written as `diff` shows it.
    """
    found = kernel_id(kernel)
    with inert_errors():
        result = staging.apply(state_home(), found, paths or None, force=force, warn=warn)
    for change in result.restored + result.left:
        if as_json:
            click.echo(json.dumps(change.to_json() | {"applied": not change.unrestorable}))
        elif change.unrestorable:
            click.echo(inert(f"{'left':<9}{change.path}  ({change.unrestorable})"))
        else:
            click.echo(change_line(change))
    if result.restored and not as_json:
        click.echo(f"Applied {counted(result.restored)}. To take that back: jupyter sandbox undo {found}")
    if result.left:
        raise click.ClickException(f"Could not apply {counted(result.left)}.")
    if not result.restored and not as_json:
        click.echo("There was nothing to apply.")


@click.command("discard")
@id_argument
@json_option
def discard_command(kernel: str, as_json: bool) -> None:
    """Drop all of a kernel's staged changes. This cannot be undone.

    ID is a kernel's id, a unique prefix of it, or `last`.
    """
    found = kernel_id(kernel)
    with inert_errors():
        dropped = staging.discard(state_home(), found, warn=warn).restored
    for change in dropped if as_json else ():
        click.echo(json.dumps(change.to_json()))
    if not as_json:
        click.echo(f"Discarded {counted(dropped)}." if dropped else "There was nothing to discard.")
