"""The supervisor: which warden a launch gets, when the pool is refilled, and when a warden must go."""

import logging
import math
import os
import signal
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import assert_never

import msgspec

from ..errors import Code, SandboxError
from ..ipc import addresses
from ..ipc.framing import BadMessage
from ..ipc.link import UPGRADED, Link, LinkClosed, M
from ..policy.bounds import check_detach
from ..protocol import launch
from ..protocol.base import Failed
from ..protocol.worker import PrepareMicrovm, Remove
from ..storage import paused
from ..system import logs
from ..system.processes import Process
from ..system.users import peer_of
from ..warden import process as warden_process
from ..warden.lifecycle import GRACE
from ..warden.worker import Workers
from . import cleanup
from .admission import Admission
from .leases import Client, Lease, Warden
from .loop import Loop
from .pool import IDLE, Pool

_RELEASE_PATIENCE = GRACE + 10  # Seconds that a warden and its kernel have to exit, before they are killed.
_KILL_PATIENCE = 2.5  # The same when Jupyter has asked for a kill, and waits for it.
_ATTEMPTS = 4  # Wardens tried for one launch: those of the pool may be stale, or have died.
_HOUSEKEEPING = 3600.0  # Seconds between looks for expired logs and stale snapshots.
_EXPIRING = 5.0  # Seconds for the chore that removes an expired kernel, before it is looked at again.
_FINAL = (
    "lifetime",
    "killed",
    "paused",
)  # The endings after which a detached lease is not kept for a restart.

_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, loop: Loop, state: Path, home: Path, workers: Workers, admission: Admission) -> None:
        self.clients: set[Client] = set()
        self._leases: set[Lease] = set()
        self._loop, self._state, self._home = loop, state, home
        self._workers, self._admission = workers, admission
        self._wardens: set[Warden] = set()
        self._pool: Pool[launch.Order, Warden] = Pool()
        self._preparing: Process | None = None  # The chore that builds a microVM.
        self._stopping = False
        self._expiry = 0.0  # When to look next for paused kernels whose lifetime is over.
        self._lock = os.open(home / "lock", os.O_PATH)
        self._used, self._kept_house = time.monotonic(), -_HOUSEKEEPING

    @property
    def has_home(self) -> bool:
        """This is false once its folder has been deleted, even if another supervisor has made it again."""
        return os.fstat(self._lock).st_nlink > 0

    def run(self, listener: socket.socket, accept: Callable[[], None]) -> None:
        self._listener = listener
        self._loop.start(self.stop)
        self._loop.watch(listener, accept)
        while not self._stopping or self._loop.children:
            self._loop.step(self._tend())

    def stop(self) -> None:
        if self._stopping:
            return
        _log.debug("Stopping.")
        self._stopping = True
        self._loop.forget(self._listener)
        self._listener.close()
        if self.has_home:
            (self._home / "socket").unlink(missing_ok=True)
        self._release(*self._wardens, why="The supervisor was stopped.")
        if self._preparing:
            self._preparing.signal(signal.SIGKILL)

    def _tend(self) -> float:
        """Do what has become due. Returns the seconds until something next may be."""
        now, wait = time.monotonic(), 5.0
        if self._leases:
            self._used = now
        if (now - self._used > IDLE or not self.has_home) and not self._stopping:
            self.stop()
            return 0
        if now >= self._expiry and not self._stopping:
            self._expire_paused(now)
        wait = min(wait, max(0.05, self._expiry - now))
        self._release(*self._pool.surplus(now), why="It is no longer wanted.")
        for warden in self._wardens:
            if warden.deadline is not None:
                wait = min(wait, max(0.05, warden.deadline - now))
                if now >= warden.deadline:
                    warden.process.signal(signal.SIGKILL)
        # The pool restores one sandbox at a time, and none while somebody waits for theirs.
        busy = any(lease.launching for lease in self._leases) or not all(each.ready for each in self._pool)
        if not busy and not self._stopping and (lacking := self._pool.lacking(now)):
            order, due = lacking
            if due:
                return min(wait, due)
            with logs.ignoring(_log, "refill the pool", SandboxError):
                self._pool.add(order, self._start_warden(order, pooled=True))
        return wait

    def _expire_paused(self, now: float) -> None:
        left = [
            each for mark in paused.read_all(self._state).values() if (each := mark.time_left) is not None
        ]
        self._expiry = now + min([_HOUSEKEEPING, *(each or _EXPIRING for each in left)])
        if 0 in left:
            self._loop.chore(partial(cleanup.expire_paused, self._state, self._workers))

    # Leases

    def open_lease(self, link: Link[M], handle: Callable[[Client, M], None]) -> Client:
        lease = Lease(self._workers.folder(self._home) / "scratch" / uuid.uuid4().hex[:16])
        client = Client(link, lease)
        self.clients.add(client)
        self._leases.add(lease)
        lease.clients.add(client)
        self._loop.listen(link, partial(handle, client), partial(self._on_left, client))
        with suppress(OSError):  # A client in another pid namespace has no pid here.
            client.process = Process(peer_of(link.socket).pid)
            self._loop.watch(client.process, partial(self._on_left, client))
        return client

    def handle(self, client: Client, command: launch.ToSupervisor) -> None:
        lease = client.lease
        match command:
            case launch.Launch():
                self._begin_launch(lease, command)
            case launch.Signal(number):
                if lease.warden:
                    lease.warden.link.tell(command)
                    if number == signal.SIGKILL:
                        lease.warden.deadline = time.monotonic() + _KILL_PATIENCE
            case launch.Shutdown() | launch.Close():
                if lease.warden:
                    lease.warden.link.tell(launch.Shutdown())
                if isinstance(command, launch.Close):
                    self._end(lease)
            case launch.Join() | launch.Detach():
                try:
                    self._join(client, command.id) if isinstance(command, launch.Join) else _detach(lease)
                except SandboxError as error:
                    client.link.tell(Failed.of(error))
            case launch.Stop():
                self.stop()
            case _:
                assert_never(command)

    def _join(self, client: Client, kernel_id: str) -> None:
        found = [each for each in self._leases if each.kernel_id == kernel_id and not each.over]
        if not found or client.lease.attempts:
            raise SandboxError("This supervisor does not have that kernel.", code=Code.NOT_FOUND)
        client.lease.clients.discard(client)
        self._settle(client.lease)
        client.lease = lease = max(found, key=lambda each: each.asked)
        client.owns = False
        lease.clients.add(client)
        if lease.warden:
            lease.warden.link.tell(launch.Connected(client.process.pid if client.process else None))
        client.link.tell(launch.Joined(lease.detached, lease.warden is not None, client.refusal))

    def _begin_launch(self, lease: Lease, command: launch.Launch) -> None:
        self._end_launch(lease)
        lease.launching, lease.asked, lease.attempts = command, time.monotonic(), 0
        detached = lease.detached if lease.kernel_id else command.claim.detached
        try:
            if command.version != launch.VERSION:
                raise SandboxError(f"Its supervisor has another version. {UPGRADED}", code=Code.PROTOCOL)
            if lease.over:
                raise SandboxError("The sandbox has been closed.", code=Code.GONE)
            if detached:
                check_detach(command.claim.ceilings)
        except SandboxError as error:
            return self._end_launch(lease, Failed.of(error))
        lease.detached, lease.ceilings, lease.claimed_id = detached, command.claim.ceilings, command.claim.id
        if command.claim.debug:
            logs.enable_debug()
        if lease.warden:
            lease.warden.link.tell(launch.Signal(signal.SIGTERM))  # Its log must be free at once.
            self._release(lease.warden, why="The kernel was restarted.")
            self._unbind(lease.warden)
        self._launch(lease, command)

    def _launch(self, lease: Lease, command: launch.Launch) -> None:
        lease.attempts += 1
        if self._stopping or not self.has_home:
            return self._end_launch(
                lease, Failed("The supervisor is stopping. Start the kernel again.", Code.GONE)
            )
        if lease.attempts > _ATTEMPTS:
            return self._end_launch(
                lease, Failed("The Python environment keeps changing. Start the kernel again.")
            )
        # `auto` decides once for each kernel, because scratch space does not pass between backends.
        kept = lease.isolation if command.order.isolation == "auto" else None
        try:
            warden = self._start_warden(command.order, False, kept, bool(command.claim.checkpoint))
        except SandboxError as error:
            return self._end_launch(lease, Failed.of(error))
        _log.debug("Launching in %s.", warden.folder, extra={"kernel": command.claim.id})
        lease.warden, warden.lease, warden.kernel_id = warden, lease, command.claim.id
        restart = command.claim.restart or bool(lease.kernel_id)
        claim = msgspec.structs.replace(command.claim, restart=restart, detached=lease.detached)
        warden.link.tell(launch.Bind(claim, str(lease.scratch), kept, command.fds))

    def _end_launch(self, lease: Lease, answer: launch.Started | Failed | None = None) -> None:
        if not (command := lease.launching):
            return
        lease.launching = None
        for fd in command.fds:
            os.close(fd)
        if answer:
            lease.tell(answer)
        if answer and not (isinstance(answer, Failed) and answer.code is Code.REFUSED):
            isolation = answer.isolation if isinstance(answer, launch.Started) else None
            self._admission.launched(isolation, time.monotonic() - lease.asked)
            self._admission.log_written(command.claim.id)

    def _on_left(self, client: Client) -> None:
        self._hang_up(client)
        if client.owns and not client.lease.detached:
            self._end(client.lease)
        self._settle(client.lease)

    def _hang_up(self, client: Client) -> None:
        self.clients.discard(client)
        client.lease.clients.discard(client)
        self._loop.hang_up(client.link)
        if client.process:
            self._loop.forget(client.process)
            client.process = None

    def _end(self, lease: Lease) -> None:
        lease.over = True
        self._end_launch(lease)
        if lease.warden:
            self._release(lease.warden, why="Its Jupyter process has gone.")
        self._settle(lease)

    def _settle(self, lease: Lease) -> None:
        """Remove a lease that is finished, with all that it has."""
        if lease not in self._leases or not lease.is_finished:
            return
        self._leases.discard(lease)
        is_held = bool(lease.clients and lease.kernel_id)
        for client in list(lease.clients):
            self._hang_up(client)
        if lease.kernel_id and (left := _paused_for(self._state, lease.kernel_id)) is not None:
            self._expiry = min(self._expiry, time.monotonic() + left)
        elif lease.kernel_id and not self._stopping:
            addresses.carried(self._state, lease.kernel_id).unlink(missing_ok=True)
        if lease.attempts:
            work = partial(cleanup.after_lease, self._workers, lease.scratch, lease.claimed_id, is_held)
            self._loop.chore(work)

    # Wardens

    def _start_warden(
        self, order: launch.Order, pooled: bool, isolation: str | None = None, for_checkpoint: bool = False
    ) -> Warden:
        """A new warden for the pool. For a kernel, one from the pool is preferred."""
        reservation = self._admission.reserve(order, pooled)
        try:
            waiting = None if pooled or for_checkpoint else self._pool.take(order)
            warden = waiting or self._fork_warden(order, pooled, isolation, for_checkpoint)
        except OSError as error:
            reservation()
            raise SandboxError(f"No warden can be started: {error}.") from error
        warden.hold(reservation)
        return warden

    def _fork_warden(
        self, order: launch.Order, pooled: bool, isolation: str | None, for_checkpoint: bool
    ) -> Warden:
        ours, theirs = socket.socketpair()
        folder = self._home / "sandboxes" / uuid.uuid4().hex[:16]
        wanted = msgspec.structs.replace(order, isolation=isolation or order.isolation)
        main = partial(
            warden_process.run, theirs, wanted, self._state, folder, self._workers, pooled, for_checkpoint
        )
        with theirs:
            process = self._loop.fork(
                "sandbox-warden", main, lambda failed: self._on_exit(warden, failed), theirs.fileno()
            )
        warden = Warden(process, Link(ours, "warden", launch.FromWarden), folder, order, pooled)
        self._wardens.add(warden)
        self._loop.listen(
            warden.link, partial(self._on_warden, warden), partial(self._loop.hang_up, warden.link)
        )
        return warden

    def _release(self, *wardens: Warden, why: str) -> None:
        for warden in wardens:
            if warden.deadline is None:
                warden.deadline = time.monotonic() + _RELEASE_PATIENCE
                warden.link.tell(launch.Release(why))
                if not warden.ready:  # It may be building a snapshot, and not reading its link.
                    warden.process.signal(signal.SIGTERM)

    def _unbind(self, warden: Warden) -> Lease | None:
        """Take a warden off its lease, which is returned."""
        warden.hold(None)
        lease, warden.lease = warden.lease, None
        if lease:
            lease.warden = None
        return lease

    def _on_warden(self, warden: Warden, event: launch.FromWarden) -> None:
        match event:
            case launch.Ready():
                warden.ready = True
            case launch.Started():
                if warden.lease and warden.lease.launching:
                    self._on_started(warden.lease, warden.lease.launching, event)
            case launch.NotStarted() | launch.Exited():
                self._on_gone(warden, event)
            case _:
                assert_never(event)

    def _on_started(self, lease: Lease, command: launch.Launch, started: launch.Started) -> None:
        def on_prepared(_: bool) -> None:
            self._preparing = None
            self._release(*self._pool.drop(command.order), why="It is no longer provisional.")

        now, policy, lease.isolation = time.monotonic(), command.claim.policy, started.isolation
        lease.kernel_id = command.claim.id
        self._end_launch(lease, started)
        self._pool.want(command.order, policy.pool_size, now)
        if started.provisional and not self._preparing and not self._stopping:
            work = partial(self._workers.run, PrepareMicrovm(command.order))
            self._preparing = self._loop.chore(work, on_exit=on_prepared)
        if now - self._kept_house > _HOUSEKEEPING:
            self._kept_house = now
            self._loop.chore(partial(self._admission.keep_house, policy.audit_retention))

    def _on_gone(self, warden: Warden, event: launch.NotStarted | launch.Exited) -> None:
        self._pool.remove(warden)
        warden.deadline = warden.deadline or time.monotonic() + _RELEASE_PATIENCE
        if isinstance(event, launch.NotStarted) and event.stale:
            self._release(*self._pool.drop(warden.order), why="The environment has changed.")
        if not (lease := self._unbind(warden)):
            return
        if isinstance(event, launch.Exited) or not lease.launching:
            exited = event if isinstance(event, launch.Exited) else launch.Exited(1)
            lease.tell(exited)
            lease.over |= lease.detached and (exited.reason in _FINAL or self._stopping)
        elif event.stale or (event.discarded and lease.attempts == 1) or (warden.pooled and not event.bound):
            _log.debug("Trying another sandbox.", extra={"kernel": warden.kernel_id})
            self._launch(lease, lease.launching)
        else:
            self._end_launch(lease, Failed(event.text))
        self._settle(lease)

    def _on_exit(self, warden: Warden, failed: bool) -> None:
        def clean_up() -> None:
            cleanup.after_warden(self._state, warden.folder, warden.kernel_id)
            if warden.kernel_id:
                self._admission.log_written(warden.kernel_id)
            self._workers.run(Remove([str(self._workers.folder(warden.folder))]))

        with suppress(LinkClosed, BadMessage):
            while last := list(warden.link.ready()):
                for event in last:
                    self._on_warden(warden, event)
        self._loop.hang_up(warden.link)
        self._wardens.discard(warden)
        if failed:
            _log.debug("A warden was killed.", extra={"kernel": warden.kernel_id})
            self._loop.chore(clean_up)
        elif warden.kernel_id:
            self._admission.log_written(warden.kernel_id)
        text = f"The sandbox's warden died. Its last words, if any, are in {self._admission.log}."
        self._on_gone(warden, launch.NotStarted(text))


def _detach(lease: Lease) -> None:
    if lease.over or not lease.warden or lease.launching:
        raise SandboxError("The sandbox has ended. Restart it, and then detach it.", code=Code.GONE)
    check_detach(lease.ceilings)
    lease.detached = True
    lease.warden.link.tell(launch.Detach())
    lease.tell(launch.Joined(detached=True, running=True))


def _paused_for(state: Path, kernel_id: str) -> float | None:
    """For how many more seconds a kernel may stay paused. None if it is not paused."""
    with suppress(SandboxError):
        if mark := paused.read(state, kernel_id):
            return math.inf if mark.time_left is None else mark.time_left
    return None
