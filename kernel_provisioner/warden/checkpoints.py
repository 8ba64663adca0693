"""When a sandbox is saved, rewound, paused and resumed, and what is logged and said about it.

One such operation runs at a time. While one needs the guest, clients' requests wait in ``admit``.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import Code, GuestFault, SandboxError
from ..gates.channels.requests import Request, Stop
from ..policy import remedy
from ..protocol import agent, control
from ..protocol import checkpoints as messages
from ..protocol.checkpoints import Checkpoint, Origin, Undone, Unpacked
from ..storage import paused as paused_marks
from ..system.logs import ignoring
from .lifecycle import PAUSED, Ending, Progress, State, Stopped
from .saving import JOB_PATIENCE, Saving

if TYPE_CHECKING:
    from .context import Context

T = TypeVar("T")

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


class Checkpoints:
    def __init__(self, context: "Context") -> None:
        self.saving = Saving(context)
        self.skipped: str | None = None  # Why the last automatic checkpoint was left out.
        self.is_starting = False
        self._context, self._sandbox = context, context.sandbox
        self._turn = asyncio.Lock()
        self.due = asyncio.Event()  # A cell has run since the last checkpoint.
        self._settled = asyncio.Event()
        self._settled.set()
        self._tasks: set[asyncio.Task[Any]] = set()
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
            async with self.holding():
                return await self._save(label, automatic)

        return await self.operate("No checkpoint was taken.", work())

    async def remove(self, wanted: str) -> None:
        await self.operate("Nothing was removed.", self.saving.ask_job(messages.Drop(wanted)))

    async def rewind(self, to: str | int, force: bool) -> control.Rewound:
        return await self.operate("The rewind did not happen.", self._rewind(to, force))

    async def pause(self, mark: Callable[[Checkpoint], None]) -> Checkpoint:
        async def work() -> Checkpoint:
            if not self._paused:
                async with self.holding():
                    checkpoint = await self._save(None, automatic=True, mark=mark)
                    await self._end_guest()
                    self._paused = checkpoint
                    self._record("pause", checkpoint)
            return self._paused

        return await self.operate("The sandbox was not paused.", work())

    async def resume(self) -> None:
        """Returns once the sandbox has a guest that takes requests."""
        await self.settled()
        while self._paused and not self._context.lifecycle.ending:
            await self.operate("The paused sandbox cannot be resumed.", self._resume())
            await self.settled()

    async def start_from(self, origin: Origin) -> None:
        """For a claim that names a checkpoint: a fork, or a resume by a new warden."""
        context, sandbox = self._context, self._sandbox
        is_fork, self.is_starting = origin.kernel != context.claim.id, True
        try:
            if self.refusal:
                raise SandboxError(self.refusal)
            async with self.saving.unpacked(origin) as unpacked:
                await self.saving.restore(origin, unpacked, project=is_fork)
        except SandboxError as error:
            with ignoring(_log, "remove a fork's layer", SandboxError):
                if is_fork:
                    await self.saving.ask_job(messages.AbandonFork())
            raise SandboxError(f"Its checkpoint cannot be restored. {error}") from error
        finally:
            self.is_starting = False
            context.recorder.start(sandbox.prepared, "checkpoint", sandbox.weaker, sandbox.user_files)
        sandbox.boot, checkpoint = "checkpoint", unpacked.checkpoint
        if is_fork:
            self._record("fork", checkpoint, parent=origin.kernel, parent_record=checkpoint.record)
        else:
            self._record("resume", checkpoint)
        await self._arrive(None if is_fork else checkpoint)

    async def note_restart(self, cell: int) -> None:
        """The kernel has started anew after ``cell``, so the next one does not follow the last checkpoint."""
        with ignoring(_log, "note the restart", SandboxError):
            await self.operate("", self.saving.ask_job(messages.Arrive(None, cell)))

    # Their steps

    async def operate(self, outcome: str, work: Coroutine[Any, Any, T]) -> T:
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
            raise SandboxError(f"{outcome} {_sentence(error)}".strip(), code=error.code) from error
        return task.result()

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        context, deadline = self._context, time.monotonic() + _BRIEF
        while not self._paused and not (context.gate.is_quiet and context.lifecycle.state is State.IDLE):
            if time.monotonic() > deadline:
                raise SandboxError("A cell is running. Wait for it, or interrupt it.", code=Code.REFUSED)
            await asyncio.sleep(0.01)
        if not self._paused and (exhausted := context.clocks.exhaustion()):
            raise SandboxError(exhausted, code=Code.REFUSED)
        self._settled.clear()
        context.feed(Progress.SAVE_BEGAN)
        try:
            yield
        finally:
            context.feed(Progress.PAUSED if self._paused else Progress.SETTLED)
            self._settled.set()

    def finishing(
        self, label: str | None, automatic: bool, tables: messages.GateTables, pauses: bool = False
    ) -> messages.FinishSave:
        recorder = self._context.recorder
        self.due.clear()
        return messages.FinishSave(recorder.last_cell, label, automatic, recorder.log.records, tables, pauses)

    async def _save(
        self,
        label: str | None,
        automatic: bool,
        mark: Callable[[Checkpoint], None] | None = None,
        spared: str | None = None,
    ) -> Checkpoint:
        """With ``mark`` this is a pause. Its guest runs on only if it fails: a resume would repeat that."""

        async def keep(tables: messages.GateTables) -> None:
            finish = self.finishing(label, automatic, tables, pauses=bool(mark))
            checkpoint = self.saved((await job.ask(finish, JOB_PATIENCE)).checkpoint)
            if mark:
                mark(checkpoint)

        calls = self._context.ports.calls.count  # The API opens these streams again by itself.
        held = await self._sandbox.agent.ask(agent.Inspect(), self._sandbox.patience)
        with self.saving.job() as job:
            await job.ask(
                messages.BeginSave(held.memory, held.mapped, held.shared, held.opened, spared), JOB_PATIENCE
            )
            try:
                tables = await self.saving.save(job, asked=True, keep=keep if mark else None)
            finally:
                self._tell_of_cut(held.connections - calls)
            if not mark:
                await keep(tables)
        assert self._latest
        return self._latest

    def _tell_of_cut(self, count: int) -> None:
        if count > 0:
            were = "connection was" if count == 1 else "connections were"
            self._context.gate.note(f"{count} open network {were} closed, to save the sandbox.")

    def saved(self, checkpoint: Checkpoint) -> Checkpoint:
        self._latest, self.skipped = checkpoint, None
        fields = {"label": checkpoint.label, "size": checkpoint.size, "automatic": checkpoint.automatic}
        self._record("checkpoint", checkpoint, **fields)
        return checkpoint

    def _record(self, event: str, checkpoint: Checkpoint, **fields: object) -> None:
        about = {"event": event, "checkpoint": checkpoint.id, "after_cell": checkpoint.cell}
        self._context.recorder.record("sandbox", about | fields)

    async def _arrive(self, checkpoint: Checkpoint | None) -> None:
        self._latest = checkpoint
        self.due.clear()
        await self.saving.ask_job(
            messages.Arrive(checkpoint.id if checkpoint else None, self._context.recorder.last_cell)
        )

    async def _end_guest(self) -> None:
        self._context.feed(Progress.REWIND_BEGAN)
        if self._context.lifecycle.state is not State.REWINDING:
            raise SandboxError("The sandbox is ending.", code=Code.GONE)
        await self._sandbox.clear(_PAUSED)

    async def _restore(self, unpacked: Unpacked, project: bool) -> None:
        await self.saving.restore(self._own(unpacked.checkpoint), unpacked, project)
        self._context.ports.follow_guest()
        self._paused = None
        paused_marks.remove(self._context.state, self._context.claim.id)
        with ignoring(_log, "note the restore", SandboxError):
            await self._arrive(unpacked.checkpoint)

    def _own(self, checkpoint: Checkpoint) -> Origin:
        return Origin(self._context.claim.id, checkpoint.id)

    async def _resume(self) -> None:
        if paused := self._paused:
            async with self.holding():
                await self._end_guest()
                try:
                    async with self.saving.unpacked(self._own(paused)) as unpacked:
                        await self._restore(unpacked, project=False)
                except SandboxError:
                    await self._sandbox.clear(_PAUSED)
                    raise
                self._record("resume", paused)

    async def _undo(self, unpacked: Unpacked, force: bool, dry_run: bool = False) -> Undone:
        files = await self.saving.ask_job(messages.UndoTo(unpacked.tables.files.positions, force, dry_run))
        if not (dry_run or files.conflicts):  # The project's part of `disk` goes back with its files.
            carried, then = self._context.carried, unpacked.tables.growth
            carried.growth = max(carried.growth, then) if files.left or files.warnings else then
            self._context.save_carried()
        return files

    async def _save_present(self, target: Checkpoint, force: bool) -> tuple[Checkpoint | None, list[str]]:
        """The checkpoint that takes a rewind back, or else a warning."""
        try:
            return self._paused or await self._save(BEFORE_REWIND, automatic=True, spared=target.id), []
        except SandboxError as error:
            if isinstance(error, GuestFault):
                raise
            text = f"The present cannot be saved, so this rewind could not be taken back. {_sentence(error)}"
            if not force:
                raise SandboxError(f"{text} Force the rewind to go ahead.", code=Code.NEEDS_FORCE) from error
            return None, [text]

    async def _rewind(self, to: str | int, force: bool) -> control.Rewound:
        async with self.holding(), AsyncExitStack() as stack:
            job, kernel = stack.enter_context(self.saving.job()), self._context.claim.id
            target = await job.ask(messages.Unpack(kernel, to, dry_run=True), JOB_PATIENCE)
            if stop := _conflicts(await self._undo(target, force, dry_run=True), force):
                return control.Rewound(stop, target.checkpoint)
            unpacking = job.request(messages.Unpack(kernel, target.checkpoint.id))
            previous, warnings = await self._save_present(target.checkpoint, force)
            target = await job.within(JOB_PATIENCE, unpacking)
            await self._end_guest()
            paused_marks.remove(self._context.state, kernel)  # No resume may follow once files have moved.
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
            if not (previous and previous.label):  # The label must not lead to before an earlier rewind.
                with ignoring(_log, "label the present", SandboxError):
                    await self.saving.ask_job(
                        messages.Label(previous.id if previous else None, BEFORE_REWIND)
                    )
        files = messages.Undone([], files.restored, files.left, files.warnings + warnings, files.count)
        return control.Rewound(files, target.checkpoint, previous)

    async def _roll_back(self, previous: Checkpoint | None, cause: SandboxError) -> None:
        """After a failed rewind, go back to where it began. Failing that, no variables are left."""
        text = f"A rewind failed. {cause}"
        if previous:
            with suppress(SandboxError):
                await self._sandbox.clear(_PAUSED)
                async with self.saving.unpacked(self._own(previous)) as unpacked:
                    if not (await self._undo(unpacked, force=False)).conflicts:
                        return await self._restore(unpacked, project=True)
        self._context.feed(Stopped(Ending.lost("lost", text)))


def _sentence(error: SandboxError) -> str:
    """The agent's and the runtime's errors are only phrases."""
    text = str(error)
    return text[:1].upper() + text[1:] + "." * (not text.endswith("."))


def _conflicts(plan: Undone, force: bool) -> Undone | None:
    """Files that cannot be put back would be out of step with the variables, so they stop a rewind too."""
    if force:
        return None
    lost = [(each["path"], f"cannot be restored: {each['unrestorable']}") for each in plan.left]
    found = [*plan.conflicts, *lost, *((".", each) for each in plan.warnings)]
    return Undone(found) if found else None
