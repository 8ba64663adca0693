"""The MCP server's tools. The command line fixes the policy: no tool takes a setting, a host or a time."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from importlib.metadata import version
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, ToolAnnotations
from pydantic import Field

from ..api import AsyncSandbox, Result
from ..errors import SandboxError
from . import mcp_content as content
from .mcp_asking import Elicitation, Reply, can_ask

_INSTRUCTIONS = """\
A sandboxed Python kernel with a shell. Variables last from call to call. It works in {project}. It can \
reach only the hosts that the user allowed, and it has limits on time, memory and output. You cannot change \
these: if one is in the way, tell the user. Lines that begin with [sandbox] say what was refused, and why."""


class _Session:
    """The sandbox starts with the first call, so that a client that is merely open uses up no lifetime."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._box: AsyncSandbox | None = None
        self._starting: asyncio.Task[AsyncSandbox] | None = None
        self._elicitation = Elicitation()
        self.last_cell = 1

    async def _started(self, context: Context[Any, Any]) -> AsyncSandbox:
        """A first start builds a snapshot, and goes on if the client gives up. One that fails is repeated."""
        if self._starting is None or (self._starting.done() and self._starting.exception()):
            self._box = AsyncSandbox(
                on_ask=self._elicitation.on_ask if can_ask(context) else None, **self._settings
            )
            self._starting = asyncio.create_task(self._box.start())
        return await asyncio.shield(self._starting)

    async def answer(
        self, context: Context[Any, Any], call: Callable[[AsyncSandbox], Awaitable[CallToolResult]]
    ) -> CallToolResult:
        try:
            return await call(await self._started(context))
        except (SandboxError, OSError) as error:
            return content.of_text(str(error), failed=True)

    async def run(
        self, context: Context[Any, Any], call: Callable[[AsyncSandbox], Awaitable[Result]]
    ) -> Reply:
        async def shown(box: AsyncSandbox) -> CallToolResult:
            result = await call(box)
            self.last_cell = result.cell or self.last_cell
            return content.of_result(result)

        return await self._elicitation.attend(context, lambda: self.answer(context, shown))

    async def close(self) -> None:
        if self._box:
            await self._box.close()


def _server(session: _Session, project: str | None) -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer(
        "jupyter-sandbox",
        instructions=_INSTRUCTIONS.format(project=project or "a temporary folder"),
        version=version("jupyter-sandbox"),
        log_level="WARNING",
    )

    @server.tool()
    async def run_python(
        code: Annotated[str, Field(description="Python, with IPython's magics.")],
        context: Context[Any, Any],
    ) -> Reply:
        """Run Python as a notebook's cell. Gives its output, last expression, plots and error."""
        return await session.run(context, lambda box: box.run(code))

    @server.tool()
    async def run_shell(
        command: Annotated[str, Field(description="A command line. It gets no input.")],
        context: Context[Any, Any],
    ) -> Reply:
        """Run a shell command in the project. Gives its output, and its exit code unless that is 0."""
        return await session.run(context, lambda box: box.shell(command))

    @server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    async def show_changes(
        context: Context[Any, Any],
        last_call: Annotated[bool, Field(description="Only what the last code or command did.")] = False,
    ) -> CallToolResult:
        """Show which of the project's files the code has changed, with a diff of each."""

        async def call(box: AsyncSandbox) -> CallToolResult:
            return content.of_changes(await box.diff(session.last_cell if last_call else 1))

        return await session.answer(context, call)

    @server.tool()
    async def restart(context: Context[Any, Any]) -> CallToolResult:
        """Restart the kernel, as after a crash. Variables go and files stay. It gives no further time."""

        async def call(box: AsyncSandbox) -> CallToolResult:
            await box.restart(keep_clocks=True)
            return content.of_text("Restarted. The variables are gone, and the files are as they were.")

        return await session.answer(context, call)

    return server


def serve(settings: Mapping[str, Any]) -> None:
    """Until the client closes our input."""
    project = settings.get("project")
    if project and not os.path.isdir(project):
        raise SandboxError(f"--project: there is no folder {project}.")

    async def main() -> None:
        session = _Session(settings)
        try:
            await _server(session, project).run_stdio_async()
        finally:
            await session.close()

    asyncio.run(main())
