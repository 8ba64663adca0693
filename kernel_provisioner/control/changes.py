"""What a kernel changed in the project, and taking that back with a record in the audit log."""

import re
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from .. import undo
from ..audit import AuditLog, Filter, LogReader, log_path
from ..audit.store import is_live
from ..client import service
from ..errors import SandboxError
from ..ipc import wardens
from ..protocol.control import LogUndo
from ..system.paths import checked_name
from ..undo import journal
from . import sandboxes


def store_of(state: Path, kernel_id: str) -> Path:
    """A kernel's store. One that is missing must not pass for that of a kernel which changed nothing."""
    store = state / "undo" / checked_name(kernel_id)
    lost = not journal.exists(store) and _changed(state, kernel_id, "project")
    if lost or (not store.exists() and _changed(state, kernel_id, "mount")):
        raise SandboxError(
            f"This kernel changed the project, but its undo store {store} was removed or could not be "
            f"written. `jupyter sandbox audit show {kernel_id} --type file` lists the changes."
        )
    return store


def _changed(state: Path, kernel_id: str, area: str) -> bool:
    wanted = Filter(("file",), verdict="allowed", text=area)
    records = LogReader(log_path(state, kernel_id)).records(where=wanted)
    return any(record.get("area") == area for record in records)


def diff_text(change: undo.Change) -> str:
    """A file that was only moved has no diff of its own."""
    moved = (change.moved_to and not change.after) or (change.moved_from and not change.before)
    return "" if moved else undo.text_diff(change)


def take_back(
    state: Path,
    kernel_id: str,
    cell: int = 1,
    *,
    redo: bool = False,
    force: bool = False,
    warn: Callable[[str], object],
) -> undo.Result:
    """Go back to before ``cell``, or before the last undo. ``warn`` is told if that could not be logged."""
    what = ("to before the last undo" if redo else f"to before cell {cell}") + ", forced" * force

    def log(outcome: str) -> None:
        try:
            _log(state, kernel_id, f"{what}: {outcome}")
        except (SandboxError, OSError) as error:
            warn(f"This undo is not in the audit log. {error}")

    store = store_of(state, kernel_id)
    try:
        result = undo.redo(store, force) if redo else undo.undo(store, cell, force)
    except (undo.Stopped, KeyboardInterrupt):
        log("stopped halfway")
        raise
    if result.restored:
        log(f"{len(result.restored)} taken back, {len(result.left)} left")
    return result


def logged_undo(detail: str) -> int | Literal["redo"] | None:
    """Read the ``detail`` that ``take_back`` logs: the cell that it went back before. None if it stopped."""
    found = re.match(
        r"to before (?:the last undo|cell ([0-9]{1,15}))(?:, forced)?: [0-9]+ taken back", detail
    )
    return found and (int(found[1]) if found[1] else "redo")


def _log(state: Path, kernel_id: str, detail: str) -> None:
    """While the kernel runs, only its warden may write to its log."""
    if is_live(log_path(state, kernel_id)):
        with suppress(SandboxError):  # It may be ending.
            wardens.call(sandboxes.get(kernel_id, state).address, LogUndo(kernel_id, detail))
            return
    if service.socket_path():
        service.call(LogUndo(kernel_id, detail))
        return
    with closing(AuditLog.open(state, kernel_id, max_size=None)) as log:
        log.append("policy", {"action": "undo", "detail": detail}, cell=None)
