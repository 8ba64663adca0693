"""What happens around each request to the kernel: the clocks may refuse it, and it is numbered and logged."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any

from ..errors import Code, SandboxError
from ..gates.channels.requests import Request, Stop
from ..protocol.agent import Flush, Mark
from ..protocol.gates import Cell, ListOpenFiles, ReleaseUnseen
from ..system.logs import ignoring
from .context import Context
from .lifecycle import Ending, Progress, Stopped
from .limits import Limits

_GATE_PATIENCE = 120.0  # A gate may be copying a large file for undo.

_log = logging.getLogger(__name__)


class Cells:
    """The channels gate's ``Overseer``. No request reaches the kernel before ``opened`` is set."""

    def __init__(self, context: Context, limits: Limits) -> None:
        self.opened = asyncio.Event()
        self._context = context
        self._limits = limits
        self._began: dict[Request, float] = {}  # The requests whose start was logged.

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._context.spawn(work)

    def record(self, type: str, fields: dict[str, Any]) -> None:
        self._context.recorder.record(type, fields)

    async def admit(self, request: Request) -> Stop | None:
        return await self._context.checkpoints.admit(request)

    def refusal(self, request: Request) -> Stop | None:
        if ordered := self._context.lifecycle.ordered:
            return ordered.stop
        self._limits.advance()
        clocks = self._context.clocks
        stop = clocks.refusal(request)
        if stop and not (request.executes or request.described()):
            return None
        if stop and stop.name == "TaskTimeout" and request.is_cell and not request.aborted:
            self._context.recorder.limit("task_timeout", clocks.task_timeout, "refused", stop.text)
        return stop

    async def begin(self, request: Request) -> None:
        await self.opened.wait()
        context, recorder = self._context, self._context.recorder
        self._limits.wake()
        self._limits.tell_of_lifetime()
        if request.is_cell:
            request.cell = recorder.next_cell()
            context.feed(Progress.CELL_STARTED)
            context.ports.cell_began()
        others = (each for each in context.gate.running if each is not request)
        if not any(each.channel == "shell" or each.executes for each in others):
            context.sandbox.agent.request(Mark())
        if request.cell:
            await self._tell_gates(request.cell)  # What they hold from between the cells is logged first.
            recorder.cells.append(request.cell)
        for fields in request.described():
            self._began[request] = time.monotonic()
            notebook = {"notebook": context.claim.notebook} if fields["event"] == "start" else {}
            recorder.record("cell", fields | notebook, cell=request.cell)
        if request.is_comm:
            self._began.pop(request, None)
        if ending := context.lifecycle.ending:  # Code that could not be logged does not run.
            request.stop = ending.stop

    async def finish(self, request: Request) -> None:
        context, recorder = self._context, self._context.recorder
        self._limits.advance()
        with ignoring(_log, "reach the agent", SandboxError):  # The clocks end a guest that does not answer.
            await self._limits.stopped(request)
            if request.cell:
                await self._flush()
                await context.ports.cell_finished()
        if request.cell:
            others = [cell for cell in recorder.cells if cell != request.cell]
            await self._tell_gates(others[-1] if others else None)
        if request.shows_output and (note := recorder.scratch.note()):
            context.gate.note(note)
        self._limits.advance()
        # If a gate was lost, the cell's own outcome is misleading: its writes may not have arrived.
        if (ending := context.lifecycle.ending) and (
            request.stop or (request.cell and ending.reason == "lost")
        ):
            request.stop = context.checkpoints.with_offer(ending).stop
        context.gate.apply_failure(request)
        if (began := self._began.pop(request, None)) is not None and (request.executes or request.stop):
            status = request.reply.content.get("status") if request.reply else None
            outcome = request.stop.name if request.stop else "ok" if status == "ok" else "error"
            fields = {"event": "end", "outcome": outcome, "duration": round(time.monotonic() - began, 6)}
            recorder.record("cell", fields, cell=request.cell, closing=bool(ending))
            asyncio.get_running_loop().call_soon(recorder.seal)  # That is after the client has its answer.
        if request.cell in recorder.cells:
            recorder.cells.remove(request.cell)
        if request.cell and not any(each.cell for each in context.gate.running if each is not request):
            context.feed(Progress.CELLS_FINISHED)
        if request.shows_output:
            context.checkpoints.due.set()

    async def _flush(self) -> None:
        """Have the guest hand over what the cell left in its memory, so that it counts as this cell's."""
        sandbox = self._context.sandbox
        held = await sandbox.files.ask(ListOpenFiles(), _GATE_PATIENCE)
        if held.mappings or held.locked or not sandbox.has_monitor:
            await sandbox.agent.ask(Flush(held.mappings, held.locked), sandbox.patience / 4)
        if held.locked:
            sandbox.files.request(ReleaseUnseen())

    async def _tell_gates(self, cell: int | None) -> None:
        for gate, reply in [(gate, gate.request(Cell(cell))) for gate in self._context.sandbox.gates]:
            try:
                await gate.within(_GATE_PATIENCE, reply)
            except SandboxError as error:
                text = f"The {gate.name} has stalled." if error.code is Code.TIMEOUT else str(error)
                self._context.feed(Stopped(Ending.lost("lost", text)))
