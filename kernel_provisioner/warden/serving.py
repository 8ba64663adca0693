"""The last steps of a start: the guest takes its claim, and the kernel's channels open."""

import asyncio
import logging
import signal
import socket
import time

from ..errors import SandboxError
from ..gates.channels.gate import ChannelsGate
from ..gates.channels.messages import Signer
from ..protocol.agent import SignalKernel
from ..protocol.launch import Bind
from ..sanitize import Place
from ..storage import paused
from ..system.logs import ignoring
from .automatic_checkpoints import keep_saving
from .cells import Cells
from .clocks import Clocks, SavedTask
from .context import Context
from .lifecycle import Progress
from .limits import Limits
from .ports import Ports

DRAIN = 1.0  # Seconds for last messages to arrive from the guest, and to leave for the clients.

_log = logging.getLogger(__name__)


class Serving:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.ports = Ports(context)
        self._limits = Limits(context)
        self._cells = Cells(context, self._limits)

    async def open(self, bind: Bind, task: SavedTask | None) -> None:
        context, sandbox, claim = self._context, self._context.sandbox, self._context.claim
        weaker = " ".join(sandbox.cgroup.weaker.values())
        if weaker and claim.policy.profile == "hostile":
            raise SandboxError(f"The hostile profile needs every limit. {weaker}")
        if not claim.checkpoint:
            await sandbox.await_gates(claim, context.carried.rules)
        context.recorder.secrets, prepared = sandbox.routing.secrets, sandbox.prepared
        if not claim.checkpoint:
            self._log_arguments()
            await sandbox.claim_guest(claim)
        context.clocks = Clocks(
            claim.policy, prepared.cpus, time.monotonic(), sandbox.cgroup.cpu_seconds(), task
        )
        signer = Signer(claim.key.encode("latin-1"), claim.signature_scheme)
        place = Place(claim.project, claim.cwd) if claim.project else None
        context.gate = gate = ChannelsGate(self._cells, sandbox.kernel, claim.policy, signer, place)
        banner = f"Sandboxed Python, isolated by {prepared.description}. Project: {claim.project or 'none'}"
        if claim.policy.outputs == "unfiltered":
            banner += "\nOutputs are unfiltered (weaker)."
        readers = await gate.open([socket.socket(fileno=fd) for fd in bind.fds], sandbox.info, banner)
        context.checkpoints.saving.read(sandbox.kernel, readers)
        remedy = weaker and f"{weaker} `jupyter sandbox doctor` gives the remedy."
        notes = *claim.notes, *context.carried.notes, prepared.note, *sandbox.layout.notes, remedy
        for note in filter(None, (*notes, *context.early_notes)):
            gate.note(note)

    def _log_arguments(self) -> None:
        """ipykernel's arguments can run code, and code that could not be logged does not run."""
        if arguments := self._context.claim.arguments:
            self._context.recorder.record("sandbox", {"event": "arguments", "arguments": arguments})
            if ending := self._context.lifecycle.ending:
                raise SandboxError(ending.stop.text)

    def start(self) -> None:
        """Let requests through, and start the clocks."""
        context = self._context
        paused.remove(context.state, context.claim.id)
        self._cells.opened.set()
        if context.claim.in_server:  # Its first cell may run before its page has begun to watch.
            context.questions.expect_watcher()
        # If this warden is killed, the next one must not inherit the clocks of the one before.
        context.carried.clocks, context.carried.notes = None, []
        context.save_carried()
        context.spawn(self._limits.keep_time())
        context.spawn(self._await_shutdown())
        context.spawn(keep_saving(context, context.recorder.last_cell))
        if not context.sandbox.has_monitor:
            context.spawn(self._limits.keep_pinging())

    def signal(self, number: int) -> None:
        if number == signal.SIGINT:
            self._limits.advance()
            self._context.gate.interrupted()
        self._context.sandbox.agent.request(SignalKernel(number))

    def shut_down(self) -> None:
        """Interrupt what runs and ask the kernel to exit, as Jupyter does."""
        context = self._context
        assert context.lifecycle.ordered
        context.questions.close()
        running = [each for each in context.gate.running if each.executes and not each.idle]
        for request in running:
            request.stop = context.lifecycle.ordered.stop
        if running:
            context.sandbox.agent.request(SignalKernel(signal.SIGINT))
        with ignoring(_log, "ask the kernel to exit", SandboxError):  # The lifecycle's deadline then ends it.
            context.sandbox.kernel.shut_down()

    async def drain(self) -> None:
        await asyncio.wait(self._context.checkpoints.saving.readers, timeout=DRAIN)
        self._context.feed(Progress.DRAINED)

    async def _await_shutdown(self) -> None:
        await self._context.gate.shutdown.wait()
        self._context.questions.close()
        self._context.feed(Progress.SHUTDOWN_REQUESTED)
