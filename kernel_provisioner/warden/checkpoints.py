"""When a sandbox is saved, rewound, paused and resumed, and what is logged and said about it.

One such operation runs at a time. While one needs the guest, clients' requests wait in ``admit``.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import Code, GuestFault, SandboxError
from ..gates.channels.requests import Request, Stop
from ..policy import remedy, show_size
from ..protocol import agent, control
from ..protocol import checkpoints as messages
from ..protocol.checkpoints import Checkpoint, Origin, Undone, Unpacked
from ..storage import paused as paused_marks
from ..system.logs import ignoring
from .lifecycle import PAUSED, Ending, Progress, State, Stopped
from .pace import Pace
from .saving import JOB_PATIENCE, Saving

if TYPE_CHECKING:
    from .context import Context

T = TypeVar("T")

_IDLE = 1.0  # Seconds without a request before an automatic checkpoint. Run All leaves no such gap.
_BRIEF = 1.0  # Seconds that an operation waits for a request that is still running.
BEFORE_REWIND = "before the rewind"  # The label of the checkpoint that takes a rewind back.
_PAUSED = "The sandbox is paused."
_NO_OFFER = (
    "shutdown",
    "released",
    "killed",
    "lifetime",
    "paused",
)  # The endings that lose nothing unexpectedly.

_log = logging.getLogger(__name__)


class _Overtaken(Exception):
    """A request came while an automatic checkpoint was being prepared."""


class Checkpoints:
    def __init__(self, context: "Context") -> None:
        self.saving = Saving(context)
        self.skipped: str | None = None  # Why the last automatic checkpoint was left out.
        self.is_starting = False
        self._context, self._sandbox = context, context.sandbox
        self._turn = asyncio.Lock()
        self._settled, self._due = asyncio.Event(), asyncio.Event()
        self._settled.set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._pace = Pace()
        self._latest: Checkpoint | None = None
        self._paused: Checkpoint | None = None

    @property
    def refusal(self) -> str | None:
        if self._context.claim.policy.checkpoints == "off":
            return f"Checkpoints are off. {remedy('checkpoints', 'manual')}"
        return self._sandbox.prepared.why_unsaved

    @property
    def is_settled(self) -> bool:
        return self._settled.is_set()

    async def settled(self) -> None:
        while not self._settled.is_set():
            await self._settled.wait()

    async def admit(self, request: Request) -> Stop | None:
        await self.settled()
        if self._paused and request.message.type == "kernel_info_request":
            return Stop("SandboxPaused", _PAUSED)  # The gate answers this one by itself.
        if (
            self._paused
            and request.message.type == "shutdown_request"
            and not request.message.content.get("restart")
        ):
            self._context.feed(Stopped(PAUSED))  # Jupyter lets go of the kernel, which stays paused.
            return PAUSED.stop
        try:
            await self.resume()
        except SandboxError as error:
            if request.message.type == "shutdown_request":
                self._context.feed(Stopped(Ending.lost("shutdown", "The kernel was shut down.")))
            return Stop("SandboxLost", str(error))
        return None

    async def close(self) -> None:
        """The sandbox is ending."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def with_offer(self, ending: Ending) -> Ending:
        if not (latest := self._latest) or ending.reason in _NO_OFFER:
            return ending
        command = f"jupyter sandbox rewind {self._context.claim.id[:8]} --to {latest.id}"
        offer = f"There is a checkpoint from after cell {latest.cell}. After the restart, rewind to it"
        return replace(
            ending,
            stop=replace(ending.stop, text=f"{ending.stop.text} {offer} in the panel or with `{command}`."),
        )

    # The operations

    async def take(self, label: str | None, automatic: bool) -> Checkpoint:
        async def work() -> Checkpoint:
            await self._resume()
            async with self._holding():
                return await self._save(label, automatic)

        return await self._operate("No checkpoint was taken.", work())

    async def remove(self, wanted: str) -> None:
        await self._operate("Nothing was removed.", self.saving.ask_job(messages.Drop(wanted)))

    async def rewind(self, to: str | int, force: bool) -> control.Rewound:
        return await self._operate("The rewind did not happen.", self._rewind(to, force))

    async def pause(self, mark: Callable[[Checkpoint], None]) -> Checkpoint:
        async def work() -> Checkpoint:
            if not self._paused:
                async with self._holding():
                    checkpoint = await self._save(None, automatic=True, pauses=True)
                    mark(checkpoint)  # If this fails, the guest runs on.
                    await self._end_guest()
                    self._paused = checkpoint
                    self._record("pause", checkpoint)
            return self._paused

        return await self._operate("The sandbox was not paused.", work())

    async def resume(self) -> None:
        """Returns once the sandbox has a guest that takes requests."""
        await self.settled()
        while self._paused and not self._context.lifecycle.ending:
            await self._operate("The paused sandbox cannot be resumed.", self._resume())
            await self.settled()

    async def start_from(self, origin: Origin) -> None:
        """For a claim that names a checkpoint: a fork, or a resume by a new warden."""
        context, sandbox = self._context, self._sandbox
        is_fork, self.is_starting = origin.kernel != context.claim.id, True
        try:
            if self.refusal:
                raise SandboxError(self.refusal)
            unpacked = await self.saving.ask_job(messages.Unpack(origin.kernel, origin.checkpoint))
            await self.saving.restore(origin, unpacked, project=is_fork)
        except SandboxError as error:
            with ignoring(_log, "remove a fork's layer", SandboxError):
                if is_fork:
                    await self.saving.ask_job(messages.AbandonFork())
            raise SandboxError(f"Its checkpoint cannot be restored. {error}") from error
        finally:
            self.is_starting, checkpoint = False, None
            context.recorder.start(sandbox.prepared, "checkpoint", sandbox.weaker, sandbox.user_files)
        sandbox.boot, checkpoint = "checkpoint", unpacked.checkpoint
        if is_fork:
            self._record("fork", checkpoint, parent=origin.kernel, parent_record=checkpoint.record)
        else:
            self._record("resume", checkpoint)
        await self._arrive(None if is_fork else checkpoint)

    # Automatic checkpoints

    def cell_finished(self) -> None:
        self._due.set()

    async def keep_saving(self) -> None:
        claim, gate = self._context.claim, self._context.gate
        if claim.restart and not claim.checkpoint and not self.refusal:
            with ignoring(_log, "note the restart", SandboxError):
                await self._operate("", self._arrive(None))
        while claim.policy.checkpoints == "auto" and not self.refusal and not self._context.lifecycle.ending:
            await self._due.wait()
            seen = None
            while seen != gate.requests or not gate.is_quiet:
                seen = gate.requests
                await asyncio.sleep(_IDLE)
            try:
                await self._operate("", self._save_if_cheap())
            except _Overtaken:
                continue
            except SandboxError as error:
                self.skipped = (
                    f"No checkpoint was taken after cell {self._context.recorder.last_cell}. {error}"
                )
                self._due.clear()

    async def _save_if_cheap(self) -> None:
        context, gate, seen = self._context, self._context.gate, self._context.gate.requests
        if not self._due.is_set() or context.lifecycle.state is not State.IDLE:
            return self._due.clear()
        if gate.is_debugging:
            raise SandboxError("The debugger is on.")
        held = await self._sandbox.agent.ask(agent.Inspect(), self._sandbox.patience)
        if held.connections:
            raise SandboxError("It would have cut an open connection.")
        if not self._pace.allows(held.memory):
            raise SandboxError(f"Saving {show_size(held.memory >> 20 << 20)} would keep a cell waiting.")
        with self.saving.job() as job:
            await job.ask(
                messages.BeginSave(held.memory, held.mapped, held.shared, held.opened), JOB_PATIENCE
            )
            if seen != gate.requests or not gate.is_quiet:
                raise _Overtaken
            async with self._holding():
                began = time.monotonic()
                tables, _ = await self.saving.save(job, cut=False)
                self._pace.took(time.monotonic() - began, held.memory)
                finish = self._finishing(None, True, tables)
            self._saved((await job.ask(finish, JOB_PATIENCE)).checkpoint)

    # Their steps

    async def _operate(self, outcome: str, work: Coroutine[Any, Any, T]) -> T:
        """Run ``work`` in its turn and to its end, unless the sandbox ends. ``outcome`` opens an error."""

        async def in_turn() -> T:
            async with self._turn:
                if self._context.lifecycle.ending:
                    raise SandboxError("The sandbox has ended.", code=Code.GONE)
                if self.refusal:
                    raise SandboxError(self.refusal, code=Code.REFUSED)
                return await work

        self._tasks.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task])
        work.close()
        if task.cancelled():
            ending = self._context.lifecycle.ending
            raise SandboxError(f"{outcome} {ending.stop.text if ending else ''}".strip(), code=Code.GONE)
        if isinstance(error := task.exception(), SandboxError):
            text = str(error)
            sentence = text[:1].upper() + text[1:] + "." * (not text.endswith("."))
            raise SandboxError(f"{outcome} {sentence}".strip(), code=error.code) from error
        return task.result()

    @asynccontextmanager
    async def _holding(self) -> AsyncIterator[None]:
        context, deadline = self._context, time.monotonic() + _BRIEF
        while not self._paused and not (context.gate.is_quiet and context.lifecycle.state is State.IDLE):
            if time.monotonic() > deadline:
                raise SandboxError("A cell is running. Wait for it, or interrupt it.", code=Code.REFUSED)
            await asyncio.sleep(0.01)
        self._settled.clear()
        context.feed(Progress.SAVE_BEGAN)
        try:
            yield
        finally:
            context.feed(Progress.PAUSED if self._paused else Progress.SETTLED)
            self._settled.set()

    def _finishing(
        self, label: str | None, automatic: bool, tables: messages.GateTables, pauses: bool = False
    ) -> messages.FinishSave:
        recorder = self._context.recorder
        self._due.clear()
        return messages.FinishSave(recorder.last_cell, label, automatic, recorder.log.records, tables, pauses)

    async def _save(
        self, label: str | None, automatic: bool, pauses: bool = False, spared: str | None = None
    ) -> Checkpoint:
        calls = self._context.ports.calls.count  # The API opens these streams again by itself.
        held = await self._sandbox.agent.ask(agent.Inspect(), self._sandbox.patience)
        with self.saving.job() as job:
            await job.ask(
                messages.BeginSave(held.memory, held.mapped, held.shared, held.opened, spared), JOB_PATIENCE
            )
            try:
                tables, _ = await self.saving.save(job, cut=True)
            finally:
                self._tell_of_cut(held.connections - calls)
            finish = self._finishing(label, automatic, tables, pauses)
            return self._saved((await job.ask(finish, JOB_PATIENCE)).checkpoint)

    def _tell_of_cut(self, count: int) -> None:
        if count > 0:
            were = "connection was" if count == 1 else "connections were"
            self._context.gate.note(f"{count} open network {were} closed, to save the sandbox.")

    def _saved(self, checkpoint: Checkpoint) -> Checkpoint:
        self._latest, self.skipped = checkpoint, None
        fields = {"label": checkpoint.label, "size": checkpoint.size, "automatic": checkpoint.automatic}
        self._record("checkpoint", checkpoint, **fields)
        return checkpoint

    def _record(self, event: str, checkpoint: Checkpoint, **fields: object) -> None:
        about = {"event": event, "checkpoint": checkpoint.id, "after_cell": checkpoint.cell}
        self._context.recorder.record("sandbox", about | fields)

    async def _arrive(self, checkpoint: Checkpoint | None) -> None:
        self._latest = checkpoint
        self._due.clear()
        await self.saving.ask_job(
            messages.Arrive(checkpoint.id if checkpoint else None, self._context.recorder.last_cell)
        )

    async def _end_guest(self) -> None:
        self._context.feed(Progress.REWIND_BEGAN)
        if self._context.lifecycle.state is not State.REWINDING:
            raise SandboxError("The sandbox is ending.", code=Code.GONE)
        await self._sandbox.clear(_PAUSED)

    async def _restore(self, unpacked: Unpacked, project: bool) -> None:
        await self.saving.restore(Origin(self._context.claim.id, unpacked.checkpoint.id), unpacked, project)
        self._context.ports.follow_guest()
        self._paused = None
        paused_marks.remove(self._context.state, self._context.claim.id)
        with ignoring(_log, "note the restore", SandboxError):
            await self._arrive(unpacked.checkpoint)

    async def _unpack(self, wanted: str | int) -> Unpacked:
        return await self.saving.ask_job(messages.Unpack(self._context.claim.id, wanted))

    async def _resume(self) -> None:
        if paused := self._paused:
            async with self._holding():
                await self._end_guest()
                try:
                    await self._restore(await self._unpack(paused.id), project=False)
                except SandboxError:
                    await self._sandbox.clear(_PAUSED)
                    raise
                self._record("resume", paused)

    async def _undo(self, unpacked: Unpacked, force: bool, dry_run: bool = False) -> Undone:
        return await self.saving.ask_job(messages.UndoTo(unpacked.tables.files.positions, force, dry_run))

    async def _rewind(self, to: str | int, force: bool) -> control.Rewound:
        async with self._holding():
            target = await self._unpack(to)
            if stop := _conflicts(await self._undo(target, force, dry_run=True), force):
                return control.Rewound(stop, target.checkpoint)
            previous, warnings = self._paused, []
            try:
                previous = previous or await self._save(
                    BEFORE_REWIND, automatic=True, spared=target.checkpoint.id
                )
            except SandboxError as error:
                if isinstance(error, GuestFault):
                    raise
                text = f"The present state cannot be saved, so this rewind could not be taken back: {error}"
                if not force:
                    raise SandboxError(f"{text} Force the rewind to go ahead.", code=Code.REFUSED) from error
                warnings.append(text)
            await self._end_guest()
            try:
                files = await self._undo(target, force)
                if files.conflicts:
                    raise SandboxError(f"{files.conflicts[0][0]!r} was changed meanwhile.")
                await self._restore(target, project=True)
            except SandboxError as error:
                self._record("rewind", target.checkpoint, outcome="failed", detail=str(error)[:1000])
                await self._roll_back(previous, error)
                raise
            about = {"outcome": "ok", "forced": force, "files": files.count}
            self._record("rewind", target.checkpoint, **about, previous=previous and previous.id)
        files = messages.Undone([], files.restored, files.left, files.warnings + warnings, files.count)
        return control.Rewound(files, target.checkpoint, previous)

    async def _roll_back(self, previous: Checkpoint | None, cause: SandboxError) -> None:
        """After a failed rewind, go back to where it began. Failing that, no variables are left."""
        text = f"A rewind failed. {cause}"
        if previous:
            with suppress(SandboxError):
                await self._sandbox.clear(_PAUSED)
                unpacked = await self._unpack(previous.id)
                if not (await self._undo(unpacked, force=False)).conflicts:
                    return await self._restore(unpacked, project=True)
        self._context.feed(Stopped(Ending.lost("lost", text)))


def _conflicts(plan: Undone, force: bool) -> Undone | None:
    """Files that cannot be put back would be out of step with the variables, so they stop a rewind too."""
    if force:
        return None
    lost = [(each["path"], f"cannot be restored: {each['unrestorable']}") for each in plan.left]
    found = [*plan.conflicts, *lost, *((".", each) for each in plan.warnings)]
    return Undone(found) if found else None
