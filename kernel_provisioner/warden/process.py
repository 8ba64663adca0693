"""The warden's process: it restores a sandbox, feeds events to the lifecycle and carries out its commands."""

import asyncio
import logging
import signal
import socket
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, assert_never

from ..backends.cgroups import Cgroup
from ..errors import GuestFault, SandboxError
from ..ipc import addresses
from ..ipc.link import Link
from ..protocol import agent, gates, launch
from ..protocol.worker import CheckSnapshot, Diagnose, DiscardSnapshot, FindObstacles, Prepare, Remove
from ..system import linux, logs
from ..system.paths import private_directory, remove_tree
from . import allowance, detaching
from . import carried as carrying
from .clocks import SavedTask
from .context import Context
from .control_socket import ControlSocket
from .lifecycle import (
    Command,
    Ending,
    Event,
    KernelExited,
    Lifecycle,
    PartLost,
    Progress,
    Released,
    ShutdownOrdered,
    Stopped,
)
from .limits import boot_time, out_of_memory, with_lower_memory
from .operations import Operations
from .recorder import Recorder
from .sandbox import Sandbox
from .serving import DRAIN, Serving
from .worker import Worker, Workers

_UNSAVED = "The last sandbox did not finish saving /tmp and the home folder. Its last changes may be lost."
_EARLY_NOTES = 10  # Notes that are kept about code that ran as the kernel started.

_log = logging.getLogger(__name__)


class _Dismissed(BaseException):
    """The warden was told to go before its sandbox was up. That says nothing against the snapshot."""


def run(
    connection: socket.socket,
    order: launch.Order,
    state: Path,
    folder: Path,
    workers: Workers,
    pooled: bool,
    for_checkpoint: bool = False,
) -> None:
    """A warden that is ``for_checkpoint`` restores nothing until its claim names one."""

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Dismissed

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Until `finally` is sure to run.
    signal.signal(signal.SIGTERM, leave)
    linux.die_with_parent(signal.SIGTERM)
    linux.adopt_orphans()
    supervisor: Link[launch.ToWarden] = Link(connection, "supervisor", launch.ToWarden)
    cgroup, worker, prepared = Cgroup.create(folder.name), None, None
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        worker = workers.start(order, private_directory(folder), cgroup)
        prepared = worker.call(Prepare(order, str(workers.folder(folder))))
        cgroup.set_background(pooled)
        sandbox = Sandbox(order, prepared, worker, cgroup, state)
        if not for_checkpoint:
            sandbox.start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # The event loop unblocks it again.
        asyncio.run(_Warden(supervisor, sandbox, workers, state, folder).run())
    except _Dismissed:
        supervisor.tell(launch.NotStarted("The supervisor has stopped."))
    except (SandboxError, OSError) as error:
        supervisor.tell(_not_restored(str(error), workers, worker if prepared else None))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if worker:
            worker.close()
        cgroup.destroy()
        remove_tree(folder)


def _not_restored(text: str, workers: Workers, snapshot_of: Worker | None) -> launch.NotStarted:
    """Discard the snapshot, and add whatever on this machine is known to stand in the way."""
    advice = ["`jupyter sandbox doctor` checks this machine."]
    with logs.ignoring(_log, "discard the snapshot", SandboxError):
        if snapshot_of:
            snapshot_of.call(DiscardSnapshot())
    with logs.ignoring(_log, "check the machine", SandboxError):
        advice = workers.run(FindObstacles()).lines or advice
    return launch.NotStarted(" ".join([text.strip(), "\n".join(advice)]), discarded=bool(snapshot_of))


class _Warden:
    def __init__(
        self, supervisor: Link[launch.ToWarden], sandbox: Sandbox, workers: Workers, state: Path, folder: Path
    ) -> None:
        self._supervisor, self._sandbox, self._workers = supervisor, sandbox, workers
        self._state, self._folder = state, folder
        self._lifecycle = Lifecycle(sandbox.patience)
        self._operations = Operations(sandbox)
        self._context: Context | None = None
        self._scratch: str | None = None  # It is set once the claim has been taken up.
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._left = asyncio.Event()
        self._orphaned = False

    async def run(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._supervisor.watch(self._from_supervisor, self._on_orphaned)
        loop.add_signal_handler(signal.SIGTERM, self._release, "released", "The warden was told to stop.")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if (alarm := self._sandbox.cgroup.oom_fd) is not None:
            loop.add_reader(alarm, self._check_memory)
        control = ControlSocket(addresses.control_socket(self._folder), self._operations.answer)
        self._sandbox.report_to(self._from_gate, self._from_agent, self._on_broken)
        self._starting = [self._spawn(self._resume())]
        await self._left.wait()
        if context := self._operations.context:
            await context.gate.close(DRAIN)
        control.close()
        self._report_end()
        if self._orphaned:
            self._remove_scratch()
            detaching.forget(self._workers, self._context)

    def _feed(self, event: Event) -> None:
        self._check_state()
        if event not in (Progress.CELL_STARTED, Progress.CELLS_FINISHED):
            self._check_memory()  # Running out of memory shows first as any kind of other failure.
        self._handle(event)

    def _handle(self, event: Event) -> None:
        lifecycle = self._lifecycle
        commands = lifecycle.handle(event, self._loop.time())
        name = event.name if isinstance(event, Progress) else type(event).__name__
        _log.debug("After %s the sandbox is %s.", name, lifecycle.state)
        for command in commands:
            match command:
                case Command.REPORT_READY:
                    self._supervisor.send(launch.Ready())
                case Command.REHEARSE:
                    self._sandbox.rehearse()
                case Command.TAKE_CLAIM:
                    self._starting.append(self._spawn(self._take_claim(self._offered)))
                case Command.REPORT_STARTED:
                    self._operations.context, prepared = self._context, self._sandbox.prepared
                    self._serving.start()
                    self._supervisor.send(launch.Started(prepared.isolation, prepared.provisional))
                case Command.SHUT_DOWN_KERNEL:
                    self._serving.shut_down()
                case Command.DRAIN:
                    self._spawn(self._serving.drain())
                case Command.SET_TIMER:
                    self._set_timer()
                case Command.DESTROY:
                    for task in self._starting:
                        task.cancel()
                    self._spawn(self._destroy())
                case Command.LEAVE:
                    self._left.set()
                case _:
                    assert_never(command)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if task.cancelled() or (error := task.exception()) is None:
                return
            if not isinstance(error, SandboxError | OSError):
                _log.error("A task failed.", exc_info=error)
                error = SandboxError(f"The warden failed: {error!r}.")
            self._on_broken(error)

        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(done)
        return task

    # Events

    def _from_supervisor(self, message: launch.ToWarden) -> None:
        match message:
            case launch.Bind():
                logs.serve_kernel(message.claim.id, message.claim.debug)
                self._sandbox.cgroup.set_background(False)
                self._offered = message
                self._feed(Progress.CLAIMED)
            case launch.Release(why):
                self._release("released", why)
            case launch.Detach() | launch.Connected():
                if self._context:
                    detaching.hear(self._context, message)
            case launch.Shutdown():
                self._release("shutdown", "The sandbox was closed or restarted.")
            case launch.Signal(signal.SIGKILL | signal.SIGTERM):
                self._feed(
                    Released(Ending.lost("shutdown", "Jupyter stopped the kernel.", True), -message.number)
                )
            case launch.Signal(number):
                if self._lifecycle.served:
                    self._serving.signal(number)
            case _:
                assert_never(message)

    def _from_gate(self, message: gates.FromGate) -> None:
        context = self._context
        match message:
            case gates.Record() if context:
                context.recorder.report(message, "host")
            case gates.Note(text) if context and self._lifecycle.served:
                context.gate.note(text)
            case gates.FailCell(text) if context and self._lifecycle.served:
                context.gate.fail(text)
            case gates.Note(text) | gates.FailCell(text) if context:
                context.early_notes = [*context.early_notes, text][-_EARLY_NOTES:]
            case gates.Grown(growth) if context:
                context.carried.growth = growth
                context.save_carried()
            case gates.Record() | gates.Note() | gates.FailCell() | gates.Grown():
                pass  # Before the claim, only our own code runs in the guest.
            case gates.Held() | gates.NoLongerHeld():
                if context:
                    context.questions.hear(message)
            case gates.Fault(text):
                self._on_broken(GuestFault(text))
            case _:
                assert_never(message)

    def _from_agent(self, message: agent.FromAgent) -> None:
        match message:
            case gates.Record():
                if self._context and not self._sandbox.has_monitor:
                    self._context.recorder.report(message, "guest")
            case agent.KernelExit(status, alone):
                self._sandbox.emptied = alone and self._lifecycle.served
                self._feed(KernelExited(status))
            case agent.ScratchUsed(used):
                self._sandbox.charge_scratch(used)
            case agent.OutOfMemory():
                self._check_memory(reported=True)
            case _:
                assert_never(message)

    def _on_orphaned(self, _: SandboxError) -> None:
        self._orphaned = True
        self._release("lost", "The supervisor has died.")

    def _release(self, reason: str, why: str) -> None:
        async def when_settled(context: Context) -> None:
            await context.checkpoints.settled()
            order()

        def order() -> None:
            self._feed(ShutdownOrdered(detaching.ending_for(self._operations.context, reason, why)))

        if self._context and not self._context.checkpoints.is_settled:  # A rewind is not left half done.
            self._spawn(when_settled(self._context))
        else:
            order()

    def _on_broken(self, error: BaseException) -> None:
        if isinstance(error, GuestFault):
            return self._feed(Stopped(Ending.lost("fault", str(error))))
        if not (self._context and self._context.checkpoints.is_starting):  # That reports a better cause.
            self._feed(PartLost(str(error), self._sandbox.dead.is_set()))

    def _check_state(self) -> None:
        if self._lifecycle.served and not self._folder.exists():
            text = f"Another program deleted this sandbox's files in the state directory, {self._state}."
            self._handle(Stopped(Ending.lost("lost", text)))

    def _check_memory(self, reported: bool = False) -> None:
        exhausted = self._sandbox.cgroup.out_of_memory() or reported
        if exhausted and (context := self._context) and not self._lifecycle.ending:
            self._handle(out_of_memory(context.recorder, context.claim.policy.memory))

    # The start

    async def _resume(self) -> None:
        if self._sandbox.has_guest:
            await self._sandbox.resume()
        self._sandbox.restored.set()
        self._feed(Progress.RESUMED)

    async def _take_claim(self, bind: launch.Bind) -> None:
        sandbox, claim = self._sandbox, with_lower_memory(bind.claim, self._sandbox.prepared.lower_memory)
        await sandbox.restored.wait()
        try:
            other_backend = bind.isolation not in (None, sandbox.prepared.isolation)
            if other_backend or sandbox.worker.call(CheckSnapshot()).stale:
                return self._feed(Stopped(Ending.lost("stale", "The environment has changed.")))
            self._scratch, carried = bind.scratch, carrying.Carried(bind.scratch)
            task: SavedTask | None
            if claim.checkpoint:
                claim, carried, lifetime, task = await allowance.inherit(self._state, claim, bind.scratch)
            else:
                if claim.restart:
                    carried = await carrying.load(self._state, claim.id, bind.scratch)
                lifetime, task = carrying.inherited(claim, carried, boot_time())
            try:
                if not claim.checkpoint:
                    sandbox.lay_out(claim, bind.scratch)
                    sandbox.claim_gates(claim, carried.growth)
            finally:  # The log is opened while the gates work, and a refusal is logged too.
                addresses.label(self._folder, claim.id)
                recorder = Recorder(self._state, claim, self._on_unlogged)
                warden = self._lifecycle, self._feed, self._spawn
                save = partial(self._save_carried, claim.id, carried)
                self._context = context = Context(
                    claim, sandbox, recorder, lifetime, *warden, carried, save, self._state
                )
                if not claim.checkpoint:
                    recorder.start(sandbox.prepared, sandbox.boot, sandbox.weaker, sandbox.user_files)
        finally:  # Wait for the resume. If it fails, its error explains more than one from the claim.
            await asyncio.wait(self._starting[:1])
        if claim.checkpoint:
            await context.checkpoints.start_from(claim.checkpoint)
        self._serving = Serving(context)
        await self._serving.open(bind, task)
        self._feed(Progress.OPENED)

    def _save_carried(self, kernel_id: str, carried: carrying.Carried) -> None:
        try:
            if self._folder.exists():
                carrying.save(self._state, kernel_id, carried)
        except SandboxError as error:  # Without the file, a crash would reset the disk count and the hosts.
            self._loop.call_soon(self._on_unlogged, error)

    def _on_unlogged(self, error: SandboxError) -> None:
        self._check_state()
        self._handle(Stopped(Ending.lost("audit", str(error))))

    # The end

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (deadline := self._lifecycle.deadline) is not None:  # The loop may fire a timer slightly early.
            self._timer = self._loop.call_at(deadline + 0.001, self._feed, Progress.DEADLINE_PASSED)

    async def _destroy(self) -> None:
        ending, context = self._lifecycle.ending, self._operations.context
        assert ending
        try:
            closed_ports = context.ports.close() if context else []
            await asyncio.wait(self._starting)
            if context:
                await context.checkpoints.close()
                ending = context.checkpoints.with_offer(ending)
            if (alarm := self._sandbox.cgroup.oom_fd) is not None:
                self._loop.remove_reader(alarm)
            await self._sandbox.destroy(ending.orderly and bool(context))
            if context:
                detaching.at_end(context, ending)
                self._carry_over(context, ending, closed_ports)
                await context.gate.end(ending.stop)
            if self._context:
                self._context.recorder.close(ending.reason, ending.stop.text)
            if context and (ending.stays or ending.reason == "killed"):
                self._sandbox.worker.close()
                # Code in scratch space could start by itself in the next sandbox.
                await asyncio.to_thread(self._remove_scratch)
        finally:
            self._handle(Progress.DESTROYED)
        if context:
            detaching.leave_if_unneeded(context)

    def _carry_over(self, context: Context, ending: Ending, notes: list[str]) -> None:
        lifecycle, carried = self._lifecycle, context.carried
        saved, crashed = (
            context.lifetime.carried(boot_time()),
            ending.reason not in ("shutdown", "lifetime", "paused"),
        )
        # A restart with `keep_clocks` does not overrule a person's stop, even if the guest crashed meanwhile.
        stopped = any(each and each.reason in ("killed", "released") for each in (ending, lifecycle.ordered))
        carried.clocks = None if stopped else (saved, context.clocks.carried())
        carried.lifetime = saved if crashed and not lifecycle.shutdown_requested else None
        seen = any(each.shows_output for each in context.gate.running)
        if crashed and not seen:
            carried.notes = [f"The kernel's last sandbox ended: {ending.stop.text}"]
        if (failure := context.gate.failure) and not seen:  # No cell is left to fail with it.
            carried.notes.append(failure)
        if self._sandbox.is_unsaved:
            carried.notes.append(_UNSAVED)
        carried.notes += notes
        context.save_carried()

    def _remove_scratch(self) -> None:
        with logs.ignoring(_log, "remove scratch space", SandboxError):
            if self._scratch:
                self._workers.run(Remove([self._scratch]))

    def _report_end(self) -> None:
        lifecycle, context = self._lifecycle, self._operations.context
        ending = lifecycle.ending
        assert ending
        text = ending.cause or ending.stop.text
        if context:
            if context.carried.lifetime and lifecycle.shutdown_requested:  # A person asked for the restart.
                context.carried.lifetime = None
                context.save_carried()
            self._supervisor.send(
                launch.Exited(1 if lifecycle.exit_status is None else lifecycle.exit_status, ending.reason)
            )
        elif ending.reason == "fault" and not lifecycle.resumed:
            with logs.ignoring(_log, "read the runtime's output", SandboxError):
                text = " ".join([text, *self._sandbox.worker.call(Diagnose()).lines])
            self._supervisor.send(_not_restored(text, self._workers, self._sandbox.worker))
        else:
            self._supervisor.send(
                launch.NotStarted(text, ending.reason == "stale", bound=bool(self._scratch))
            )
