"""Listing a kernel's checkpoints, taking one, and rewinding to one."""

from pathlib import Path

from .. import undo
from ..checkpoints import Index, read_index, store_folder
from ..errors import SandboxError
from ..ipc import wardens
from ..protocol import control
from ..protocol.checkpoints import Checkpoint
from .sandboxes import RunningSandbox

_PATIENCE = 3600.0  # Seconds. A checkpoint may hold many gigabytes.


def index(state: Path, kernel_id: str) -> Index:
    """It needs no running sandbox."""
    return read_index(store_folder(state, kernel_id))


def take(sandbox: RunningSandbox, label: str | None = None, automatic: bool = False) -> Checkpoint:
    if label is not None and not (
        isinstance(label, str) and label.isprintable() and 0 < len(label) <= control.MAX_LABEL
    ):
        raise SandboxError(f"`label` must be one line of 1 to {control.MAX_LABEL} characters.")
    return wardens.call(sandbox.address, control.TakeCheckpoint(label, automatic), _PATIENCE).checkpoint


def remove(sandbox: RunningSandbox, wanted: str) -> None:
    wardens.call(sandbox.address, control.RemoveCheckpoint(wanted[: control.MAX_LABEL]), _PATIENCE)


def rewind(sandbox: RunningSandbox, to: str | int, force: bool = False) -> control.Rewound:
    """``to`` is a checkpoint's id or label, or the cell before which to go. Raises ``undo.Conflict``."""
    request = control.Rewind(to[: control.MAX_LABEL] if isinstance(to, str) else to, force)
    rewound = wardens.call(sandbox.address, request, _PATIENCE)
    if conflicts := rewound.files.conflicts:
        raise undo.Conflict([undo.Problem(path, reason) for path, reason in conflicts])
    return rewound


def pause(sandbox: RunningSandbox) -> Checkpoint:
    return wardens.call(sandbox.address, control.Pause(), _PATIENCE).checkpoint


def resume(sandbox: RunningSandbox) -> None:
    wardens.call(sandbox.address, control.Resume(), _PATIENCE)
