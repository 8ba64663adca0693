"""Takes a checkpoint whenever the kernel has come to rest after a cell, if nobody would notice."""

import asyncio
import time

from ..errors import SandboxError
from ..policy import show_size
from ..protocol.agent import Inspect
from ..protocol.checkpoints import BeginSave
from .context import Context
from .lifecycle import State
from .saving import JOB_PATIENCE

_IDLE = 1.0  # Seconds without a request before one is taken. Run All leaves no such gap.
_BUDGET = 0.45  # Seconds. A cell that arrives during a save waits for it, and should not wait over 0.5 s.
_FIXED = 0.1  # Seconds that a save takes on a quick machine, whatever its size.
_RATE = 1 << 30  # Bytes a second, there.
_RECOVERY = 0.8  # A slow save may have had a passing cause, so each refusal lets the estimate fall by this.


class Pace:
    """Predicts whether a save is quick enough."""

    def __init__(self) -> None:
        self._slowness = 1.0  # How many times longer than on a quick machine a save takes here.

    def allows(self, memory: int) -> bool:
        if self._slowness * (_FIXED + memory / _RATE) <= _BUDGET:
            return True
        self._slowness = max(min(1.0, self._slowness), self._slowness * _RECOVERY)
        return False

    def took(self, seconds: float, memory: int) -> None:
        self._slowness = seconds / (_FIXED + memory / _RATE)


async def keep_saving(context: Context, last_cell: int) -> None:
    """``last_cell`` is the last that ran before this sandbox started."""
    claim, gate, checkpoints, pace = context.claim, context.gate, context.checkpoints, Pace()
    if claim.restart and not claim.checkpoint and not checkpoints.refusal:
        await checkpoints.note_restart(last_cell)
    while claim.policy.checkpoints == "auto" and not checkpoints.refusal and not context.lifecycle.ending:
        await checkpoints.due.wait()
        seen = None
        while seen != gate.requests or not gate.is_quiet:
            seen = gate.requests
            await asyncio.sleep(_IDLE)
        try:
            await checkpoints.operate("", _save_if_cheap(context, pace))
        except SandboxError as error:
            checkpoints.skipped = f"No checkpoint was taken after cell {context.recorder.last_cell}. {error}"
            if seen == gate.requests:
                checkpoints.due.clear()


async def _save_if_cheap(context: Context, pace: Pace) -> None:
    """If a request comes before the guest is frozen, this gives way, and the checkpoint stays due."""
    checkpoints, gate, seen = context.checkpoints, context.gate, context.gate.requests
    if context.lifecycle.state in (State.PAUSED, State.RESTARTING):
        checkpoints.due.clear()
    if not checkpoints.due.is_set() or not gate.is_quiet:
        return
    if gate.is_debugging:
        raise SandboxError("The debugger is on.")
    held = await context.sandbox.agent.ask(Inspect(), context.sandbox.patience)
    if held.connections:
        raise SandboxError("It would have cut an open connection.")
    limit = context.claim.policy.memory  # What the runtime writes counts against it, until it is on the disk.
    if limit and context.sandbox.cgroup.usage().memory + held.memory > limit:
        raise SandboxError("The sandbox is too close to its memory limit.")
    if not pace.allows(held.memory):
        raise SandboxError(f"Saving {show_size(held.memory >> 20 << 20)} would keep a cell waiting.")
    with checkpoints.saving.job() as job:
        await job.ask(BeginSave(held.memory, held.mapped, held.shared, held.opened), JOB_PATIENCE)
        if seen != gate.requests or not gate.is_quiet:
            return
        async with checkpoints.holding():
            began = time.monotonic()
            tables = await checkpoints.saving.save(job, asked=False)
            pace.took(time.monotonic() - began, held.memory)
            finish = checkpoints.finishing(None, True, tables)
        checkpoints.saved((await job.ask(finish, JOB_PATIENCE)).checkpoint)
