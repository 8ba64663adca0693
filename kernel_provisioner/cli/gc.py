"""``gc``."""

from pathlib import Path

import click

from ..backends import snapshots
from ..images import disk
from ..policy import resolve
from ..state import state_home
from ..supervisor import leftovers


@click.command("gc")
def gc_command() -> None:
    """Drop stale snapshots, expired audit logs with their undo data, and what a crash left behind."""
    state = state_home()
    retention = resolve(Path("/")).policy.audit_retention
    removed = [
        *leftovers.collect(state),
        *(f"snapshot {folder.parent.name}" for folder in snapshots.collect(state)),
        *(f"disk layer {layer.stem}" for layer in disk.remove_unused(state)),
        *(f"audit log {kernel_id}" for kernel_id in leftovers.expire(state, retention)),
    ]
    click.echo("\n".join(f"Removed {each}" for each in removed) or "Nothing is stale.")
