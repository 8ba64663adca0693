"""Pausing a sandbox, and finding and ending those that are paused and have no warden."""

import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from .. import records
from ..audit.store import is_live, log_path
from ..client import service
from ..client.state import state_home
from ..errors import SandboxError
from ..protocol.control import Status
from ..protocol.service import EndPaused
from ..storage import paused
from ..supervisor import cleanup
from . import checkpoints, sandboxes
from .sandboxes import RunningSandbox

_LEAVING = 60.0  # Seconds for the warden of a detached sandbox to leave after a pause.
_NO_USE = {
    "state": "paused",
    "pid": 0,
    "memory": 0,
    "cpu": 0.0,
    "processes": 0,
    "cell": None,
    "cell_left": None,
}


@dataclass(frozen=True)
class PausedSandbox:
    state: Path
    id: str
    status: Status
    user: str | None = None  # It is set only for the service's administrator.

    def kill(self) -> None:
        if not end(self.state, self.id, "killed"):
            sandboxes.get(self.id).kill()  # It has just been resumed.


def has_warden(state: Path, kernel_id: str) -> bool:
    return is_live(log_path(state, kernel_id))


def pause(sandbox: RunningSandbox, state: Path) -> None:
    """A detached sandbox has no process left when this returns."""
    if not service.is_administrator():
        records.sync(state, sandbox.id)
    checkpoints.pause(sandbox)
    if sandbox.status.detached:
        wait_until_left(sandbox)


def wait_until_left(sandbox: RunningSandbox) -> None:
    """The folder of a warden is the last thing that it removes."""
    deadline = time.monotonic() + _LEAVING
    while sandbox.address.parent.exists() and time.monotonic() < deadline:
        with suppress(SandboxError):
            if sandboxes.status_at(sandbox.address).state not in ("paused", "ended"):
                return  # Another caller has resumed it.
        time.sleep(0.01)


def end(state: Path, kernel_id: str, reason: Literal["shutdown", "killed", "lifetime"]) -> bool:
    """End a paused kernel that has no warden. Returns whether there was one."""
    if not paused.exists(state, kernel_id) or has_warden(state, kernel_id):
        return False
    if service.is_administrator():  # Root opens nothing of a user's. Their next supervisor removes the rest.
        return paused.remove(state, kernel_id)
    if service.socket_path():
        service.call(EndPaused(kernel_id, reason))
    else:
        cleanup.end_paused(state, kernel_id, reason)
    return records.forget(state, kernel_id, even_if_held=True) or not has_warden(state, kernel_id)


def listed(
    state: Path | None = None, apart_from: Container[tuple[str | None, str]] = ()
) -> list[PausedSandbox]:
    """Oldest first, without the (user, id) that are ``apart_from``. Those that have expired are ended."""
    found = []
    for each, user in service.visible_states(state or state_home()).items():
        for kernel_id, mark in paused.read_all(each).items():
            if mark.has_expired:
                if not service.is_administrator():
                    end(each, kernel_id, "lifetime")
            elif (user, kernel_id) not in apart_from:
                status = msgspec.structs.replace(
                    mark.status, **_NO_USE, time_left=mark.time_left, detached=True
                )
                found.append(PausedSandbox(each, kernel_id, status, user))
    return sorted(found, key=lambda each: each.status.started)


def with_paused(
    running: list[RunningSandbox], state: Path | None = None
) -> list[RunningSandbox | PausedSandbox]:
    """A warden that is leaving a paused kernel gives way to that kernel's mark."""
    staying = [each for each in running if each.status.reason != "paused"]
    found: list[RunningSandbox | PausedSandbox] = [
        *staying,
        *listed(state, {(each.user, each.id) for each in staying}),
    ]
    return sorted(found, key=lambda each: each.status.started)


def find(wanted: str) -> RunningSandbox | PausedSandbox:
    """As ``sandboxes.find``, with the paused ones too."""
    return sandboxes.choose(wanted, with_paused(sandboxes.candidates(wanted)), "kernel")
