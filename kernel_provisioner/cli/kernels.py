"""``ps``, ``kill`` and ``stop``."""

import json
from collections.abc import Callable
from typing import Any

import click

from ..client import service
from ..control import pausing, sandboxes
from ..policy import show_duration, show_isolation, show_size
from ..protocol.control import Status
from .text import inert

_HEADINGS = ("ID", "STATE", "ISOLATION", "MEMORY", "CPUS", "PROCESSES", "DISK", "TIME LEFT", "PROJECT")


@click.command("ps")
@click.option("--json", "as_json", is_flag=True, help="One JSON object a line.")
@click.option("--pool", is_flag=True, help="With --json, also list the sandboxes that wait in the pool.")
def ps_command(as_json: bool, pool: bool) -> None:
    """List the running and paused kernels, with their use of each limit."""
    found = pausing.with_paused(
        sandboxes.running(on_silent=lambda error: click.echo(f"Warning: one is left out. {error}", err=True))
    )
    kernels = [each for each in found if each.id]
    if as_json:
        for each in found if pool else kernels:
            fields = {name: value for name, value in each.status.to_json().items() if name != "ceilings"}
            click.echo(json.dumps(fields | ({"user": each.user} if each.user else {})))
        return
    rows: list[tuple[str, ...]] = [_HEADINGS, *(_row(each.status) for each in kernels)]
    if service.is_administrator():
        users = ["USER", *(str(each.user) for each in kernels)]
        rows = [(user, *row) for user, row in zip(users, rows, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if kernels else ():
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    if not kernels:
        click.echo("No kernel is running.")
    if waiting := [each.status.memory for each in found if not each.id]:
        click.echo(f"Pool: {len(waiting)} waiting, using {_size(sum(waiting))}.")


def _row(status: Status) -> tuple[str, ...]:
    def against(used: float | None, limit: float | None, show: Callable[[Any], str]) -> str:
        shown = "?" if used is None else show(used)
        return shown if limit is None else f"{shown}/{show(limit)}"

    return (
        str(status.id)[:8],
        ("expired" if status.reason == "lifetime" else status.state) + ", detached" * status.detached,
        show_isolation(status.isolation)
        + (", unlisted driver (weaker)" if status.unlisted_driver else "")
        + (", unfiltered (weaker)" if status.outputs == "unfiltered" else ""),
        against(status.memory, status.memory_limit, _size),
        against(status.cpu, status.cpu_limit, lambda cores: f"{round(cores, 2):g}"),
        against(status.processes, status.processes_limit, str),
        against(status.disk, status.disk_limit, _size),
        "unlimited" if status.time_left is None else _duration(status.time_left),
        inert(status.project or "none"),
    )


def _size(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{round(count / size, 1 if count < 100 * size else None):g}{unit}"
    return show_size(count) if count else "0"


def _duration(seconds: float) -> str:
    hours, minutes = divmod(int(seconds // 60), 60)
    return f"{hours}h{minutes:02}m" if hours else show_duration(minutes * 60 or int(seconds))


@click.command("kill")
@click.argument("kernel_id", metavar="ID")
def kill_command(kernel_id: str) -> None:
    """End one kernel's sandbox, running or paused. ID is a kernel id, a unique prefix of one, or `last`."""
    sandbox = pausing.find(kernel_id)
    sandbox.kill()
    click.echo(f"Ended the sandbox of {sandbox.id}.")


@click.command("stop")
def stop_command() -> None:
    """Stop the supervisor, with its pool and every running sandbox."""
    click.echo("Stopped." if sandboxes.stop_all() else "No supervisor is running.")
