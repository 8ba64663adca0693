"""A staged kernel's changes: finding them, applying or discarding them, and undo within and after that."""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from .. import staged, undo
from ..audit import Filter, LogReader, log_path
from ..audit.store import is_live
from ..client.settings import restrictions
from ..errors import Code, SandboxError
from ..gates.files.staged import applying
from ..staged import Layer, StagedChange
from ..staged.rebasing import after_undo
from ..system.atomic import write_file
from ..system.symlinks import relative
from .logged import log_action

Warn = Callable[[str], object]  # It is told if an action could not be logged.

_PATHS_LOGGED = 10


@dataclass(frozen=True)
class Waiting:
    """A kernel that has staged changes. ``problem`` says why they cannot be counted."""

    id: str
    project: str | None
    changes: int | None
    conflicts: int | None
    running: bool
    last_used: float
    problem: str | None = None


def waiting(state: Path) -> list[Waiting]:
    """Oldest first."""
    found = []
    for layer in filter(Layer.exists, staged.layers(state)):
        log, project = log_path(state, layer.id), None
        times = is_live(log), (log if log.exists() else layer.folder).stat().st_mtime
        try:
            project = layer.about().project
            if listed := changes(layer):
                found.append(Waiting(layer.id, project, len(listed), sum(c.outside for c in listed), *times))
        except (SandboxError, OSError) as error:
            found.append(Waiting(layer.id, project, None, None, *times, str(error)))
    return sorted(found, key=lambda each: each.last_used)


def changes(layer: Layer) -> list[undo.Change]:
    return reviewed(layer)[0]


def reviewed(layer: Layer) -> tuple[list[undo.Change], str]:
    """The staged changes, and their *version*: a text that differs once they do."""
    with layer.locked():
        found = staged.changes(layer)
    return [each.shown for each in found], _version(found)


def _version(found: list[StagedChange]) -> str:
    """A file that its owner may not read gets a new ctime whenever we read it."""
    states = [(each.shown.path, each.after) for each in found]
    seen = [(path, s._replace(ctime=0) if s and not s.mode & stat.S_IRUSR else s) for path, s in states]
    return hashlib.sha256(ascii(seen).encode()).hexdigest()


def _as_reviewed(layer: Layer, version: str | None) -> list[StagedChange]:
    found = staged.changes(layer)
    if version not in (None, _version(found)):
        text = "Nothing was touched, because the sandbox has changed more since you looked. Review it again."
        raise SandboxError(text, code=Code.REFUSED)
    return found


def changes_by_cell(layer: Layer, cell: int, only: bool) -> list[undo.Change]:
    return _as_shown(layer, undo.changes(layer.cells(), cell, only))


def gaps_by_cell(layer: Layer, cell: int, only: bool) -> list[str]:
    return undo.gaps(layer.cells(), cell, only) + _untold(layer, cell, only)


def _untold(layer: Layer, cell: int, only: bool) -> list[str]:
    """A view that was put back from a checkpoint has begun its history again."""
    (start, end), log = layer.untold(), log_path(layer.state, layer.id)
    if start == end or not log.exists():
        return []
    for record in LogReader(log).backwards(where=Filter(("file",), verdict="allowed")):
        number, time = record["cell"], datetime.fromisoformat(record["time"]).timestamp()
        if time < start or (number and number < cell):
            break
        if number and record.get("staged") and time < end and (number == cell or not only):
            return [
                f"Since a rewind, what cell {number} and earlier cells staged cannot be shown or undone by "
                "cell. `diff` from the first cell shows all that is staged, and `discard` drops it."
            ]
    return []


def selected(changes: Sequence[undo.Change], paths: Sequence[str], project: str) -> list[undo.Change]:
    """The changes at or beneath these paths, with the new folders that they need."""
    wanted: set[str] = set()
    for path in paths:
        plain = os.path.normpath(path)
        inside = relative(plain, project) if os.path.isabs(plain) else "" if plain == "." else plain
        top = plain if inside is None else inside
        found = {
            each.path
            for each in changes
            if relative(each.path, top) is not None and os.path.isabs(each.path) == (inside is None)
        }
        if not found or not path:
            text = (
                f"Nothing has changed at {path!r}. Give paths from the project's root, as `diff` shows them."
            )
            raise SandboxError(text, code=Code.NOT_FOUND)
        wanted |= found
    above = {
        str(folder)
        for each in changes
        if each.path in wanted and each.after
        for folder in Path(each.path).parents
    }
    return [each for each in changes if each.path in wanted or (each.path in above and each.kind != "mode")]


def apply(
    state: Path,
    kernel_id: str,
    paths: Sequence[str] | None = None,
    *,
    without: Sequence[str] = (),
    version: str | None = None,
    force: bool = False,
    warn: Warn,
) -> undo.Result:
    """Put the staged changes, or those at ``paths``, into the project. ``restored`` lists them.

    Those at or beneath ``without`` stay staged. With a ``version``, they must be as ``reviewed`` gave them.
    """
    layer = Layer(state, kernel_id)
    about = layer.about()
    now = restrictions(Path(about.project))
    protect = [each for each in now["protect"] if each not in about.protect and each[0] != "!"]
    hide = [each for each in now["hide"] if each not in about.hide and each[0] != "!"]

    chosen: list[StagedChange] = []

    def log(outcome: str) -> None:
        named = ", ".join(repr(each.shown.path) for each in chosen[:_PATHS_LOGGED])
        more = f" and {len(chosen) - _PATHS_LOGGED} more" * (len(chosen) > _PATHS_LOGGED)
        log_action(state, kernel_id, "apply", f"{outcome}{', forced' * force}: {named}{more}", warn)

    try:
        with layer.locked():
            chosen = _without(_chosen(_as_reviewed(layer, version), paths, about.project), without)
            if not chosen:
                return undo.Result()
            result = applying.apply(layer, chosen, (protect, hide), last_cell(layer), force)
    except (undo.Stopped, KeyboardInterrupt):
        log("stopped halfway")
        raise
    if result.restored:
        log(f"{len(result.restored)} applied, {len(result.left)} left")
    return result


def _chosen(found: list[StagedChange], paths: Sequence[str] | None, project: str) -> list[StagedChange]:
    if paths is None:
        return found
    wanted = {each.path for each in selected([each.shown for each in found], paths, project)}
    return [each for each in found if each.shown.path in wanted]


def _without(found: list[StagedChange], paths: Sequence[str]) -> list[StagedChange]:
    """A folder cannot go while something in it stays."""

    def stays(each: StagedChange, path: str) -> bool:
        goes = each.before and each.before.is_folder and not (each.after and each.after.is_folder)
        return relative(each.shown.path, path) is not None or bool(goes and relative(path, each.shown.path))

    return [each for each in found if not any(stays(each, path) for path in paths)]


def last_cell(layer: Layer) -> int:
    """The cell under which undo files an apply that is made now."""
    log = log_path(layer.state, layer.id)
    records = LogReader(log).backwards(where=Filter(("cell",))) if log.exists() else ()
    return next((each["cell"] for each in records if each["cell"]), 1)


def discard(state: Path, kernel_id: str, *, version: str | None = None, warn: Warn) -> undo.Result:
    """Drop all staged changes for good. ``restored`` lists them."""
    layer, dropped = Layer(state, kernel_id), list[undo.Change]()
    with layer.locked():
        # A folder that is gone must not keep its changes here for ever.
        if is_counted := all(os.path.isdir(part.root) for part in layer.parts()):
            dropped = [each.shown for each in _as_reviewed(layer, version)]
        layer.discard()
        _save_undos(layer, [each for each in _undos(layer) if each == "apply"])
    if dropped or not is_counted:
        log_action(state, kernel_id, "discard", f"{len(dropped) or 'all'} discarded", warn)
    return undo.Result(dropped)


def takes_back_an_apply(layer: Layer, cell: int, redo: bool) -> bool:
    """Whether that undo or redo is one of the project. Any other stays within the layer."""
    return _undos(layer)[-1:] == ["apply"] if redo else bool(undo.changes(layer.applies(), cell))


def take_back(layer: Layer, cell: int, redo: bool, force: bool, is_apply: bool) -> undo.Result:
    with layer.locked():
        store = layer.applies() if is_apply else layer.cells()
        try:
            result = undo.redo(store, force) if redo else undo.undo(store, cell, force)
        except undo.Conflict as conflict:
            name = _namer(layer)
            raise undo.Conflict(
                [replace(each, path=name(each.path)) for each in conflict.conflicts]
            ) from None
        finally:
            if is_apply:
                after_undo(layer)
        if redo or result.restored:
            earlier = _undos(layer)
            _save_undos(layer, earlier[:-1] if redo else [*earlier, "apply" if is_apply else "cells"])
    gaps = result.gaps + ([] if redo or is_apply else _untold(layer, cell, only=False))
    return undo.Result(_as_shown(layer, result.restored), _as_shown(layer, result.left), gaps)


def _undos(layer: Layer) -> list[str]:
    """What each undo that has not been redone took back."""
    try:
        return list(json.loads((layer.folder / "undos.json").read_bytes()))
    except FileNotFoundError:
        return []


def _save_undos(layer: Layer, undos: list[str]) -> None:
    write_file(layer.folder / "undos.json", json.dumps(undos).encode())


def _namer(layer: Layer) -> Callable[[str], str]:
    """Undo names a mount's files by where the layer keeps them, and users by where the mount is."""
    places = {os.path.realpath(layer.part(root).files): root.path for root in layer.about().roots}
    return lambda path: next(
        (to + path[len(at) :] for at, to in places.items() if relative(path, at) is not None), path
    )


def _as_shown(layer: Layer, found: list[undo.Change]) -> list[undo.Change]:
    name = _namer(layer)
    return [
        replace(
            each,
            path=name(each.path),
            moved_from=each.moved_from and name(each.moved_from),
            moved_to=each.moved_to and name(each.moved_to),
        )
        for each in found
    ]
