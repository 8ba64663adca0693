"""Records in a kernel's audit log of what a person did to its files, while it runs or after it has ended."""

from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from ..audit import AuditLog, log_path
from ..audit.store import is_live
from ..client import service
from ..errors import SandboxError
from ..ipc import wardens
from ..protocol.control import FileAction, LogUndo
from . import sandboxes


def log_action(
    state: Path, kernel_id: str, action: FileAction, detail: str, warn: Callable[[str], object]
) -> None:
    try:
        _log(state, LogUndo(kernel_id, detail[:1000], action))
    except (SandboxError, OSError) as error:
        warn(f"This {action} is not in the audit log. {error}")


def _log(state: Path, request: LogUndo) -> None:
    """While the kernel runs, only its warden may write to its log."""
    if is_live(log_path(state, request.id)):
        with suppress(SandboxError):  # It may be ending.
            wardens.call(sandboxes.get(request.id, state).address, request)
            return
    if service.socket_path():
        service.call(request)
        return
    with closing(AuditLog.open(state, request.id, max_size=None)) as log:
        log.append("policy", {"action": request.action, "detail": request.detail}, cell=None)
