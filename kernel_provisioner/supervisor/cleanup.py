"""Cleans up after wardens and supervisors that were killed."""

import logging
from pathlib import Path

from .. import audit
from ..backends import cgroups
from ..errors import SandboxError
from ..ipc import addresses
from ..staged import Layer
from ..system import locks
from ..system.logs import ignoring
from ..system.paths import remove_tree

_log = logging.getLogger(__name__)


def after_warden(state: Path, folder: Path, kernel_id: str | None) -> None:
    cgroups.destroy(folder.name)
    remove_tree(folder)
    if kernel_id:
        with ignoring(_log, "close an audit log", SandboxError):  # `audit verify` then calls it crashed.
            audit.close_abandoned(state, kernel_id, "lost")


def empty(home: Path) -> None:
    """Empty the folder of a supervisor whose lock the caller holds."""
    (home / "socket").unlink(missing_ok=True)
    for name in ("sandboxes", "scratch"):
        remove_tree(home / name)


def collect(state: Path) -> list[str]:
    """Remove what belongs to no living supervisor. Returns a line for each thing removed."""
    removed = [f"cgroup {name}" for name in cgroups.remove_stale()]
    with locks.locked(state / "run" / "starting"):
        for home in addresses.supervisors(state):
            with ignoring(_log, f"clean {home}", OSError), open(home / "lock") as lock:
                if locks.acquire(lock, timeout=0):
                    remove_tree(home)
                    removed.append(str(home))
    return removed


def expire(state: Path, retention: float | None) -> list[str]:
    """Drop the audit logs past their retention, with undo data and staged changes. Returns their ids."""
    ids = [] if retention is None else audit.expire(state, retention)
    for kernel_id in ids:
        remove_tree(state / "undo" / kernel_id)
        Layer(state, kernel_id).remove()
        addresses.carried(state, kernel_id).unlink(missing_ok=True)
    return ids
