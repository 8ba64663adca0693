"""The MCP server's tools. The command line fixes the policy: no tool takes a setting, a host or a limit."""

import asyncio
import os
from collections.abc import Mapping
from importlib.metadata import version
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, InputRequiredResult
from pydantic import Field

from ..api import AsyncSandbox
from ..errors import SandboxError
from . import mcp_checkpoints, mcp_files, mcp_processes
from . import mcp_content as content
from .mcp_session import DESTROYS, READS, RUNS_CODE, Session

_INSTRUCTIONS = """\
A sandboxed Python kernel with a shell. Variables last from call to call. It works in {project}. It can \
reach only the hosts that the user allowed, and it has limits on time, memory and output. You cannot change \
these: if one is in the way, tell the user. Lines that begin with [sandbox] say what was refused, and why."""


def _server(session: Session, project: str | None) -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer(
        "jupyter-sandbox",
        instructions=_INSTRUCTIONS.format(project=project or "a temporary folder"),
        version=version("jupyter-sandbox"),
        log_level="WARNING",
    )

    @server.tool(title="Run Python", annotations=RUNS_CODE)
    async def run_python(
        code: Annotated[str, Field(description="Python, with IPython's magics.")],
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, content.Ran] | InputRequiredResult:
        """Run Python as a notebook's cell. Gives its output, last expression, plots and error."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            result = await box.run(code, on_stdout=session.on_text, on_stderr=session.on_text)
            return content.of_result(result)

        return await session.change(context, work)

    @server.tool(title="Run a command", annotations=RUNS_CODE)
    async def run_shell(
        command: Annotated[str, Field(description="A command line. It gets no input.")],
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, content.Ran] | InputRequiredResult:
        """Run a shell command in the project. Gives its output, and its exit code unless that is 0."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            result = await box.shell(command, on_stdout=session.on_text, on_stderr=session.on_text)
            return content.of_result(result)

        return await session.change(context, work)

    @server.tool(title="Show changes", annotations=READS)
    async def show_changes(
        context: Context[Any, Any],
        last_call: Annotated[
            bool, Field(description="Only what the last code, command or edit did.")
        ] = False,
    ) -> Annotated[CallToolResult, content.Changes] | InputRequiredResult:
        """Show which of the project's files the code has changed, with a diff of each."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            return content.of_changes(await session.changes(box, last_call))

        return await session.answer(context, work)

    @server.tool(title="Restart the kernel", annotations=DESTROYS)
    async def restart(
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, content.Done] | InputRequiredResult:
        """Restart the kernel, as after a crash. Variables go and files stay. It gives no further time."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            await box.restart(keep_clocks=True)
            return content.of_done("Restarted. The variables are gone, and the files are as they were.")

        return await session.answer(context, work)

    mcp_files.add_tools(server, session)
    mcp_processes.add_tools(server, session)
    mcp_checkpoints.add_tools(server, session)
    return server


def serve(settings: Mapping[str, Any]) -> None:
    """Until the client closes our input."""
    project = settings.get("project")
    if project and not os.path.isdir(project):
        raise SandboxError(f"--project: there is no folder {project}.")

    async def main() -> None:
        session = Session(settings)
        try:
            await _server(session, project).run_stdio_async()
        finally:
            await session.close()

    asyncio.run(main())
