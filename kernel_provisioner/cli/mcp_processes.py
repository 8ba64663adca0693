"""The MCP server's tools for background processes."""

from dataclasses import dataclass
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, InputRequiredResult
from pydantic import Field

from ..api import AsyncProcess, AsyncSandbox
from ..api.outputs import plain
from . import mcp_content as content
from .mcp_session import DESTROYS, READS, RUNS_CODE, Session

_MAX_WAIT = 30  # Seconds. Many clients give up on a call after a minute.
_FIRST_WAIT = 0.5  # Seconds in which a command that cannot start is likely to have said so.
_MAX_LISTED = 50
_MAX_COMMAND = 200  # Characters of each command in a list.
_Id = Annotated[str, Field(description="As start_process gave it.")]


@dataclass
class Reading:
    id: str
    exit_code: int | None
    output: str


@dataclass
class Listed:
    id: str
    exit_code: int | None
    command: str


@dataclass
class Processes:
    processes: list[Listed]
    total: int


def _state(process: Reading | Listed) -> str:
    code = process.exit_code
    return f"Process {process.id} " + ("is running." if code is None else f"has ended with exit code {code}.")


async def _reading(process: AsyncProcess, wait: float = 0) -> CallToolResult:
    """The exit code is taken first, so that a process is never called ended with output still unread."""
    code = await process.wait(wait)
    reading = Reading(process.id, code, content.cut(plain(await process.read()), content.MAX_TEXT))
    return content.of_text(f"{_state(reading)}\n{reading.output}".rstrip("\n"), reading)


def add_tools(server: MCPServer[Any], session: Session) -> None:
    async def find(box: AsyncSandbox, id: str) -> AsyncProcess:
        return session.processes.get(id) or session.processes.setdefault(id, await box.process(id))

    @server.tool(title="Start a background process", annotations=RUNS_CODE)
    async def start_process(
        command: Annotated[str, Field(description="A command line. It gets no input.")],
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, Reading] | InputRequiredResult:
        """Start a server or a long job in the project, and go on. Gives its id and its first output."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            process = await box.spawn(command, stdin=b"")
            session.processes[process.id] = process
            return await _reading(process, _FIRST_WAIT)

        return await session.change(context, work)

    @server.tool(title="Read a background process", annotations=READS)
    async def read_process(
        id: _Id,
        context: Context[Any, Any],
        wait: Annotated[float, Field(ge=0, le=_MAX_WAIT, description="Seconds to wait for its end.")] = 0,
    ) -> Annotated[CallToolResult, Reading] | InputRequiredResult:
        """Give what a process has printed since it was last read, and its exit code if it has ended."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            return await _reading(await find(box, id), wait)

        return await session.answer(context, work)

    @server.tool(title="Stop a background process", annotations=DESTROYS)
    async def stop_process(
        id: _Id, context: Context[Any, Any]
    ) -> Annotated[CallToolResult, Reading] | InputRequiredResult:
        """Kill a process and its children. Gives its last output."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            await (process := await find(box, id)).kill()
            return await _reading(process)

        return await session.answer(context, work)

    @server.tool(title="List background processes", annotations=READS)
    async def list_processes(
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, Processes] | InputRequiredResult:
        """List the processes that start_process started: those that run, and then the latest to end."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            found = [Listed(p.id, p.exit_code, p.command[:_MAX_COMMAND]) for p in await box.processes()]
            shown = sorted(reversed(found), key=lambda each: each.exit_code is not None)[:_MAX_LISTED]
            lines = [f"{_state(each)} Command: {each.command}" for each in shown]
            if left_out := len(found) - len(shown):
                lines.append(f"[sandbox] Processes left out: {left_out}.")
            return content.of_text("\n".join(lines) or "No processes.", Processes(shown, len(found)))

        return await session.answer(context, work)
