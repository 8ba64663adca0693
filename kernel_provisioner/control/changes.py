"""What a kernel changed in the project, and taking that back with a record in the audit log."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from .. import undo
from ..audit import Filter, LogReader, log_path
from ..errors import SandboxError
from ..staged import Layer
from ..system.paths import checked_name
from ..undo import journal
from ..undo.git_patch import git_patch
from ..undo.history import History
from . import staging
from .logged import log_action


def store_of(state: Path, kernel_id: str) -> Path:
    """A kernel's store. One that is missing must not pass for that of a kernel which changed nothing."""
    store = state / "undo" / checked_name(kernel_id)
    if Layer(state, kernel_id).exists():  # The store then has only what was applied.
        return store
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


def changes_of(
    state: Path, kernel_id: str, cell: int = 1, only: bool = False
) -> tuple[list[undo.Change], list[str]]:
    """The changes since before ``cell``, or with ``only`` that cell's, and a warning for each gap in them.

    From the first cell on, a staged kernel's are those that wait to be applied.
    """
    if not (layer := Layer(state, kernel_id)).exists():
        store = store_of(state, kernel_id)
        return undo.changes(store, cell, only), undo.gaps(store, cell, only)
    if cell == 1 and not only:
        changes, gaps = staging.changes(layer), list[str]()
    else:
        changes, gaps = staging.changes_by_cell(layer, cell, only), staging.gaps_by_cell(layer, cell, only)
    if layer.is_mixed() and (direct := undo.changes(layer.applies(), cell, only)):
        both = ["This kernel ran both staged and not. Its changes to the project itself are listed first."]
        return direct + changes, undo.gaps(layer.applies(), cell, only) + gaps + both * bool(changes)
    return changes, gaps


def changes_at(
    state: Path, kernel_id: str, cell: int, only: bool, paths: Sequence[str] | None
) -> tuple[list[undo.Change], list[str]]:
    changes, gaps = changes_of(state, kernel_id, cell, only)
    return changes if paths is None else staging.selected(changes, paths, _project(state, kernel_id)), gaps


def patch_of(
    state: Path,
    kernel_id: str,
    cell: int = 1,
    only: bool = False,
    paths: Sequence[str] | None = None,
    *,
    warn: Callable[[str], object],
) -> str:
    """Those changes, for `git apply`. ``warn`` is told of each that it lacks, by-products aside."""
    changes, gaps = changes_at(state, kernel_id, cell, only, paths)
    if len({each.path for each in changes}) < len(changes):
        raise SandboxError("This kernel changed some files both staged and not. Name other paths, or a cell.")
    inside = [each for each in changes if not each.path.startswith("/")]
    patch = git_patch(inside, _project(state, kernel_id)) if inside else ""
    for gap in gaps:
        warn(gap)
    if len(inside) < len(changes):
        warn("The patch lacks the changes to writable mounts, which lie outside the project.")
    return patch


def _project(state: Path, kernel_id: str) -> str:
    if (layer := Layer(state, kernel_id)).exists():
        return layer.about().project
    store = store_of(state, kernel_id)
    return next((step.project.path for step in reversed(History(store).steps)), str(store))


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
    """Go back to before ``cell``, or before the last undo. ``warn`` is told if that could not be logged.

    If staged changes were applied since that cell began, this takes back the applies and nothing else.
    """
    store, layer = store_of(state, kernel_id), Layer(state, kernel_id)
    is_apply = layer.exists() and staging.takes_back_an_apply(layer, cell, redo)
    what = "to before the last undo" if redo else f"to before cell {cell}"
    what = "of what was applied, " * is_apply + what + ", forced" * force

    def log(outcome: str) -> None:
        log_action(state, kernel_id, "undo", f"{what}: {outcome}", warn)

    try:
        if layer.exists():
            result = staging.take_back(layer, cell, redo, force, is_apply)
        else:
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
