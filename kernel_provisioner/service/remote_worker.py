"""The service's side of its workers, each of which is another process with the caller's rights."""

import asyncio
import logging
import signal
import socket
import uuid
from contextlib import closing, suppress
from pathlib import Path

from ..backends.cgroups import Cgroup
from ..errors import Code, SandboxError
from ..ipc.link import Link
from ..protocol import worker as messages
from ..protocol.base import R, Request
from ..protocol.launch import Order
from ..protocol.service import StartWorker
from ..system.logs import ignoring
from .user_worker import WORK

_STEP = 120.0  # Seconds for a request that is not listed below.
_BRIEF = 5.0
_TIMEOUTS: dict[type, float] = {
    messages.Prepare: 3600.0,  # It may build an image and a snapshot.
    messages.PrepareMicrovm: 3600.0,
    messages.Restore: 1200.0,
    messages.Diagnose: _BRIEF,
    messages.DiscardSnapshot: _BRIEF,
}
# These limits hold until the claim sets the policy's. A build holds the guest and its saved copy.
_BUILD_MEMORY, _BUILD_TASKS = 512 << 20, 2048
_BEAT, _STALL = 5.0, 120  # Seconds.

_log = logging.getLogger(__name__)


class RemoteWorkers:
    def __init__(self, state: Path, spawner: socket.socket) -> None:
        self._state = state
        self._spawner: Link[None] = Link(spawner, "service")

    def start(self, order: Order, folder: Path, cgroup: Cgroup) -> "RemoteWorker":
        folder.chmod(0o755)  # The caller must reach the warden's control socket.
        return self._spawn(_limited(cgroup, order), self.folder(folder))

    def run(self, request: Request[R]) -> R:
        order = request.order if isinstance(request, messages.PrepareMicrovm) else None
        cgroup = Cgroup.create(uuid.uuid4().hex[:16]) if order else Cgroup("")
        try:
            with closing(self._spawn(_limited(cgroup, order) if order else cgroup)) as worker:
                return worker.call(request)
        finally:
            cgroup.destroy()

    def folder(self, folder: Path) -> Path:
        return self._state / WORK / folder.relative_to(self._state / "run")

    def _spawn(self, cgroup: Cgroup, folder: Path | None = None) -> "RemoteWorker":
        ours, theirs = socket.socketpair()
        with theirs:
            self._spawner.tell(StartWorker(cgroup.name, [theirs.fileno()]))
        return RemoteWorker(Link(ours, "worker"), self, cgroup, folder)


def _limited(cgroup: Cgroup, order: Order) -> Cgroup:
    """No estimate can stand in for a cgroup here, because a worker is not its warden's descendant."""
    if lacks := cgroup.unenforced:
        raise SandboxError(f"The service starts no sandbox without its limits. {' '.join(lacks)}")
    cgroup.limit(memory=order.memory and order.memory + _BUILD_MEMORY, cpus=order.cpus, tasks=_BUILD_TASKS)
    return cgroup


class RemoteWorker:
    """When its link is shut down, root kills the worker with all that it runs, and then closes the link."""

    def __init__(self, link: Link[None], workers: RemoteWorkers, cgroup: Cgroup, folder: Path | None) -> None:
        self._link, self._workers, self._cgroup, self._folder = link, workers, cgroup, folder
        self._beats = False

    def call(self, request: Request[R]) -> R:
        timeout = _TIMEOUTS.get(type(request), _STEP)
        self._link.socket.settimeout(timeout)
        try:
            reply = self._link.call(request, timeout)
        except SandboxError as error:
            if error.code not in (Code.GONE, Code.TIMEOUT, Code.PROTOCOL):
                raise
            self.kill()
            raise SandboxError(
                "The process that acts for you in the service has ended, or stalled."
            ) from error
        if isinstance(request, messages.LayOut) and not self._beats:  # Each rewind lays it out again.
            self._beats = True
            _beat()
        return reply

    def kill_guest(self) -> None:
        self._link.socket.setblocking(False)
        self._link.tell(messages.KillGuest())

    def kill(self) -> None:
        with suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.kill()
        with suppress(OSError):
            self._link.socket.settimeout(_BRIEF)
            while self._link.socket.recv(1 << 16):
                pass
        self._link.close()
        if self._cgroup.destroy() and self._folder:  # Destroying the cgroup waits until it is empty.
            with ignoring(_log, f"remove {self._folder}", SandboxError):
                self._workers.run(messages.Remove([str(self._folder)]))


def _beat() -> None:
    """The client shares the kernel's sockets, and could make a call on them block.

    This alarm then kills the warden and its sandbox, so a client can stop the clocks only for ``_STALL``.
    """
    signal.alarm(_STALL)
    asyncio.get_running_loop().call_later(_BEAT, _beat)
