"""A sandbox's ports: which may be opened, which are, their records, and the note about a new server."""

import asyncio
import logging
import os
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..errors import Code, SandboxError
from ..gates.ports import Forward, GuestStreams
from ..policy import PolicyError, check_ceiling, remedy
from ..protocol import agent, control
from ..system.logs import ignoring
from .call_streams import CallStreams

if TYPE_CHECKING:
    from .context import Context

MAX_FORWARDS = 6  # With the gate's limit on connections, this keeps a warden within 1,024 descriptors.

_CHOSEN_BY_SYSTEM = 16000  # From here up, gVisor hands out ports to programs that ask for any.
_MAX_NOTES = 5  # For one sandbox.
_FIRST_LOOK, _LONGEST_PAUSE = 0.5, 5.0  # Seconds between looks for new servers. The pause doubles.
_AFTER_CELL = 15.0  # Seconds that the looks go on, for a server that a cell left starting.
_SLOW_CELL = 0.1  # Seconds. A look at the end of a quicker cell would add to its time noticeably.
_GLANCE = 0.25  # Seconds that the end of a cell waits for a busy guest.
_PATIENCE = 10.0  # Seconds that a person waits for the list.

_log = logging.getLogger(__name__)


class Ports:
    def __init__(self, context: "Context") -> None:
        self._context = context
        sandbox = context.sandbox
        self._streams = GuestStreams(
            sandbox.forwarded,
            lambda port, ticket: sandbox.agent.request(agent.ConnectPort(port, ticket)),
            sandbox.patience / 2,
        )
        self.calls = CallStreams(self._streams)
        self._open: dict[int, Forward] = {}
        self._known: set[int] = set()  # The ports that need no note.
        self._notes_left = _MAX_NOTES
        self._watcher: asyncio.Task[None] | None = None
        self._last_cell = 0.0

    def forward(self, request: control.ForwardPort) -> control.Forwarded:
        port = request.port
        if refusal := self._refusal(port):
            raise SandboxError(f"Port {port} cannot be opened. {refusal}", code=Code.REFUSED)
        if request.network != os.stat("/proc/self/ns/net").st_ino:
            raise SandboxError(
                f"Port {port} cannot be opened: the sandbox is served from another container or network "
                "namespace, whose loopback you cannot reach.",
                code=Code.REFUSED,
            )
        if port not in self._open:
            if len(self._open) >= MAX_FORWARDS:
                text = f"{MAX_FORWARDS} ports are open, which is the limit. Close one first."
                raise SandboxError(text, code=Code.REFUSED)
            self._open[port] = Forward(port, self._streams)
            self._context.recorder.record(
                "policy", {"action": "forward", "port": port, "detail": f"port {port}"}
            )
            if self._context.lifecycle.ending:  # What could not be logged is not opened.
                raise SandboxError("That sandbox has ended. Restart its kernel.", code=Code.GONE)
        forward = self._open[port]
        forward.users.add(request.user)
        self._known.add(port)
        return control.Forwarded(forward.site.url, forward.site.browser_url)

    def unforward(self, port: int, closing: bool = False) -> None:
        if (forward := self._open.pop(port, None)) is None:
            raise SandboxError(f"Port {port} is not open.", code=Code.NOT_FOUND)
        forward.close()
        fields = {"action": "unforward", "port": port, "detail": f"port {port}", **asdict(forward.usage)}
        self._context.recorder.record("policy", fields, closing=closing)

    def close(self) -> list[str]:
        """The sandbox is ending. Returns the notes for the kernel's next one.

        Its ports are not opened again: while nobody listened, another user could have taken an address over.
        """
        notes = [
            f"Port {port} closed with the last sandbox. {self._how_to_open(port)}" for port in self._open
        ]
        for port in list(self._open):
            self.unforward(port, closing=True)
        self.calls.cut()
        self._streams.close()
        if self._watcher:
            self._watcher.cancel()
        return notes

    def follow_guest(self) -> None:
        """The sandbox has another guest now. The open ports stay open."""
        self._streams.move_to(self._context.sandbox.forwarded)

    async def listing(self) -> control.PortList:
        sandbox = self._context.sandbox
        listening = (
            (await sandbox.agent.ask(agent.ListListening(), _PATIENCE)).ports if sandbox.has_guest else []
        )
        commands = {each.port: each.command for each in listening}
        return control.PortList(
            [
                control.PortStatus(port, commands.get(port), port in self._open, self._refusal(port))
                for port in sorted(commands.keys() | self._open.keys())
            ]
        )

    def _refusal(self, port: int) -> str | None:
        claim = self._context.claim
        if isinstance(allowed := claim.policy.ports, str) or port in allowed:
            return None
        try:
            check_ceiling(claim.ceilings, "ports", [port])
        except PolicyError:
            return "The administrator's ceiling for `ports` does not cover it."
        return f"The setting `ports` does not cover it. {remedy('ports', [*allowed, port])}"

    def _how_to_open(self, port: int) -> str:
        command = f"jupyter sandbox forward {self._context.claim.id[:8]} {port}"
        return f"Open it under Ports in the Sandbox panel, or with `{command}`."

    # The note about a new server

    def cell_began(self) -> None:
        self._last_cell = time.monotonic()
        if not self._watcher or self._watcher.done():
            self._watcher = self._context.spawn(self._watch())

    async def cell_finished(self) -> None:
        began, self._last_cell = self._last_cell, time.monotonic()
        if self._last_cell - began > _SLOW_CELL:
            await self._look(_GLANCE)

    async def _watch(self) -> None:
        """A cell that runs a server never finishes, so it is not enough to look at the end."""
        pause = _FIRST_LOOK
        while self._context.recorder.cells or time.monotonic() - self._last_cell < _AFTER_CELL:
            await asyncio.sleep(pause)
            await self._look(_PATIENCE)
            pause = min(_LONGEST_PAUSE, max(_FIRST_LOOK, time.monotonic() - self._last_cell))

    async def _look(self, patience: float) -> None:
        context = self._context
        if not self._notes_left or context.lifecycle.ending:
            return
        with ignoring(_log, "look for new servers", SandboxError):
            listening = (await context.sandbox.agent.ask(agent.ListListening(), patience)).ports
            new = {each.port for each in listening if each.port < _CHOSEN_BY_SYSTEM} - self._known
            for port in sorted(new)[: self._notes_left]:
                self._known.add(port)
                if advice := self._advice(port):
                    self._notes_left -= 1
                    context.gate.note(f"A server listens on port {port}, inside the sandbox. {advice}")

    def _advice(self, port: int) -> str | None:
        claim, refusal = self._context.claim, self._refusal(port)
        if not refusal and not claim.notebook and claim.policy.profile != "notebook":
            return None  # A program opens its ports itself.
        if control.HUB_VARIABLE in claim.environ:
            return control.ON_A_HUB
        return f"A browser cannot open it. {refusal}" if refusal else self._how_to_open(port)
