"""The one sandbox behind an MCP server, and what every tool call on it has in common."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mcp.server.mcpserver import Context
from mcp.types import CallToolResult, ToolAnnotations

from ..api import AsyncProcess, AsyncSandbox, Change
from ..api.numbering import next_cell
from ..api.outputs import plain
from ..errors import SandboxError
from . import mcp_content as content
from .mcp_asking import Elicitation, Reply, can_ask
from .text import inert

Work = Callable[[AsyncSandbox], Awaitable[CallToolResult]]

_PROGRESS_INTERVAL = 1.0  # Seconds between notifications, and before the first.
_MAX_PROGRESS_TEXT = 200  # Characters of output in one of them.

# Clients decide by these hints which calls to confirm. Only code can reach the network.
READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
ADDS = ToolAnnotations(read_only_hint=False, destructive_hint=False, open_world_hint=False)
DESTROYS = ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=False)
RUNS_CODE = ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=True)


@dataclass
class _Changing:
    """A call that may change files."""

    first_cell: int | None = None  # None if it was cancelled, or failed, before its turn.


class Session:
    """The sandbox starts with the first call, so that a client that is merely open uses up no lifetime."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._box: AsyncSandbox | None = None
        self._starting: asyncio.Task[AsyncSandbox] | None = None
        self._elicitation = Elicitation()
        self.turn = asyncio.Lock()  # Models send calls side by side, and an edit is a read and a write.
        self.processes: dict[str, AsyncProcess] = {}  # Each object remembers how far it has read.
        self._last = _Changing()
        self._printed = ""

    async def _started(self, context: Context[Any, Any]) -> AsyncSandbox:
        """A first start builds a snapshot, and goes on if the client gives up. One that fails is repeated."""
        if self._starting is None or (self._starting.done() and self._starting.exception()):
            self._box = AsyncSandbox(
                on_ask=self._elicitation.on_ask if can_ask(context) else None, **self._settings
            )
            self._starting = asyncio.create_task(self._box.start())
        return await asyncio.shield(self._starting)

    async def answer(self, context: Context[Any, Any], work: Work) -> Reply:
        """Do ``work``, and meanwhile send the client progress and the sandbox's questions."""

        async def attempt() -> CallToolResult:
            try:
                return await work(await self._started(context))
            except (SandboxError, OSError, ValueError) as error:
                return content.of_failure("\n".join([str(error), *getattr(error, "__notes__", ())]))

        reporting = asyncio.create_task(self._report_progress(context))
        try:
            return await self._elicitation.attend(context, attempt)
        finally:
            reporting.cancel()

    async def change(self, context: Context[Any, Any], work: Work) -> Reply:
        """The same for work that may change files. It is the last call from now on, however it ends."""
        call = _Changing()
        if context.request_state is None:  # Otherwise this is a later round of a call that has begun.
            self._last = call

        async def in_turn(box: AsyncSandbox) -> CallToolResult:
            async with self.turn:
                call.first_cell = await next_cell(box)
                try:
                    return await work(box)
                finally:
                    self._printed = ""

        return await self.answer(context, in_turn)

    async def changes(self, box: AsyncSandbox, last_call: bool) -> list[Change]:
        call = self._last
        async with self.turn:
            await next_cell(box)  # A cancelled cell can still change files while it stops.
            first = call.first_cell if last_call else 1
            return await box.diff(first) if first else []

    def on_text(self, text: str) -> None:
        """Take the running call's output, whose last line is shown as its progress."""
        self._printed = (self._printed + text)[-_MAX_PROGRESS_TEXT:]

    async def _report_progress(self, context: Context[Any, Any]) -> None:
        began = time.monotonic()
        while True:
            await asyncio.sleep(_PROGRESS_INTERVAL)
            doing = "Running" if self._starting and self._starting.done() else "Starting the sandbox"
            lines = plain(self._printed).strip().splitlines() or [doing]
            await context.report_progress(round(time.monotonic() - began, 1), message=inert(lines[-1]))

    async def close(self) -> None:
        if self._box:
            await self._box.close()
