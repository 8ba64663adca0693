"""``persist list`` and ``persist clear``."""

import json
import time
from pathlib import Path

import click

from ..client.state import state_home
from ..control import persisted
from ..errors import SandboxError
from ..storage.persist import stores
from .text import inert


@click.group("persist")
def persist_command() -> None:
    """The packages and home folders that outlast kernels."""


def _mebibytes(size: int) -> str:
    return f"{size / (1 << 20):,.1f} MiB"


@persist_command.command("list")
@click.option("--json", "as_json", is_flag=True, help="One JSON object for each store.")
def list_command(as_json: bool) -> None:
    """Show what is kept for each project and environment, with its size."""
    found = stores(state_home())
    aside = persisted.set_aside(found)
    for store in found:
        about, sizes = store.about, store.sizes()
        if as_json:
            fields = {
                name: getattr(about, name) for name in ("project", "project_mode", "environment", "python")
            }
            fields |= {"size": sum(sizes.values()), "sizes": sizes, "last_used": store.last_used()}
            click.echo(json.dumps(fields | {"set_aside": store in aside, "path": str(store.path)}))
            continue
        remarks = ["set aside"] * (store in aside) + ["read-only kernels"] * (about.project_mode == "ro")
        remarks += ["the folder is gone"] * (not Path(about.project).is_dir())
        click.secho(inert(about.project + (f"  ({'; '.join(remarks)})" if remarks else "")), bold=True)
        click.echo("    " + ", ".join(f"{part} {_mebibytes(size)}" for part, size in sizes.items()))
        day = time.strftime("%Y-%m-%d", time.localtime(store.last_used()))
        click.echo(inert(f"    Python {about.python} of {about.environment}, last used {day}"))
    if not found and not as_json:
        click.echo("Nothing persists. The setting `persist = true` keeps packages and the home folder.")


@persist_command.command("clear")
@click.argument("project", type=click.Path(path_type=Path, resolve_path=True), default=".")
@click.option("--set-aside", is_flag=True, help="Only what an earlier Python, or an earlier folder, left.")
def clear_command(project: Path, set_aside: bool) -> None:
    """Remove what is kept for PROJECT, by default the one of this folder."""
    state = state_home()
    if not (found := persisted.of_folder(state, project)):
        raise SandboxError(
            inert(f"Nothing persists for {project}. `jupyter sandbox persist list` shows what does.")
        )
    chosen = persisted.set_aside(found) if set_aside else found
    size = sum(size for store in chosen for size in store.sizes().values())
    persisted.clear(state, chosen)
    click.echo(inert(f"Cleared {_mebibytes(size)} of {found[0].about.project}."))
