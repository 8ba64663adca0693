"""``gc``."""

import click

from ..control.maintenance import collect_garbage


@click.command("gc")
@click.option(
    "--images", is_flag=True, help="Also drop recently used Docker images, unless a kernel runs on them."
)
def gc_command(images: bool) -> None:
    """Drop unused images and snapshots, expired audit logs with all they keep, and what a crash left."""
    click.echo("\n".join(f"Removed {each}" for each in collect_garbage(images)) or "Nothing is stale.")
