"""Cleans up after wardens and supervisors that were killed."""

import logging
from contextlib import closing
from pathlib import Path

from .. import audit
from ..audit.store import is_live
from ..backends import cgroups
from ..errors import SandboxError
from ..ipc import addresses
from ..protocol.worker import Forget, Remove
from ..staged import Layer
from ..storage import paused
from ..system import locks
from ..system.logs import ignoring
from ..system.paths import remove_tree
from ..warden.worker import Workers

_ENDED = {
    "shutdown": "The sandbox was closed while it was paused.",
    "killed": "Someone stopped this sandbox while it was paused.",
    "lifetime": "The sandbox reached its lifetime while it was paused.",
}

_log = logging.getLogger(__name__)


def after_warden(state: Path, folder: Path, kernel_id: str | None) -> None:
    cgroups.destroy(folder.name)
    remove_tree(folder)
    if kernel_id:
        with ignoring(_log, "close an audit log", SandboxError):  # `audit verify` then calls it crashed.
            audit.close_abandoned(state, kernel_id, "lost")


def after_lease(workers: Workers, scratch: Path, kernel_id: str | None, even_if_held: bool) -> None:
    workers.run(Remove([str(scratch)]))
    if kernel_id:
        workers.run(Forget(kernel_id, even_if_held))


def end_paused(state: Path, kernel_id: str, reason: str) -> bool:
    """End a paused kernel that has no warden, and return whether there was one. ``Forget`` must follow."""
    if is_live(audit.log_path(state, kernel_id)) or not paused.remove(state, kernel_id):
        return False
    addresses.carried(state, kernel_id).unlink(missing_ok=True)
    with (
        ignoring(_log, "log the end", SandboxError),
        closing(audit.AuditLog.open(state, kernel_id, max_size=None)) as log,
    ):
        log.append("sandbox", {"event": "end", "reason": reason, "detail": _ENDED[reason]}, cell=None)
    return True


def expire_paused(state: Path, workers: Workers) -> list[str]:
    """End the paused kernels whose lifetime is over. Returns their ids."""
    due = [kernel_id for kernel_id, mark in paused.read_all(state).items() if mark.has_expired]
    ended = [kernel_id for kernel_id in due if end_paused(state, kernel_id, "lifetime")]
    for kernel_id in ended:
        workers.run(Forget(kernel_id, even_if_held=True))
    return ended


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
    ids = [] if retention is None else audit.expire(state, retention, spared=paused.read_all(state))
    for kernel_id in ids:
        remove_tree(state / "undo" / kernel_id)
        Layer(state, kernel_id).remove()
        addresses.carried(state, kernel_id).unlink(missing_ok=True)
    return ids
