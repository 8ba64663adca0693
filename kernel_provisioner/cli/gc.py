"""``gc``."""

from pathlib import Path

import click

from ..backends import snapshots
from ..images import catalog, disk
from ..policy import resolve
from ..state import state_home
from ..supervisor import leftovers


@click.command("gc")
@click.option(
    "--images", is_flag=True, help="Also drop recently used Docker images, unless a kernel runs on them."
)
def gc_command(images: bool) -> None:
    """Drop unused images and snapshots, expired audit logs with their undo data, and what a crash left."""
    state = state_home()
    retention = resolve(Path("/")).policy.audit_retention
    removed = [
        *leftovers.collect(state),
        # An image's going makes its snapshots stale, and theirs frees its disks.
        *(f"image {digest[:12]}" for digest in catalog.collect(state, images)),
        *(f"snapshot {folder.parent.name}" for folder in snapshots.collect(state)),
        *(f"disk layer {layer.stem}" for layer in disk.remove_unused(state)),
        *(f"audit log {kernel_id}" for kernel_id in leftovers.expire(state, retention)),
    ]
    click.echo("\n".join(f"Removed {each}" for each in removed) or "Nothing is stale.")
