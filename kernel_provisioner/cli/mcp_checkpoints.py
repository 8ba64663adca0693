"""The MCP server's tools for checkpoints. A rewind is never forced, so it stops at a person's edits."""

from dataclasses import dataclass
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, InputRequiredResult
from pydantic import Field

from ..api import AsyncSandbox, Checkpoint, UndoResult
from ..errors import SandboxError
from ..undo import Conflict
from . import mcp_content as content
from .mcp_session import ADDS, DESTROYS, READS, Session

_MAX_LISTED = 100
_NO_FORCE = "You cannot force a rewind. Ask the user, who can."


@dataclass
class Saved:
    id: str
    label: str | None
    cell: int


@dataclass
class Checkpoints:
    checkpoints: list[Saved]
    total: int


@dataclass
class Rewound:
    restored: list[str]
    total: int
    warnings: str


def _line(point: Checkpoint) -> str:
    return f"Checkpoint {point.id}, after cell {point.cell}" + (f": {point.label}" if point.label else "")


def _of_rewind(result: UndoResult) -> CallToolResult:
    paths = [each.path for each in result.restored]
    paths = paths[: content.fitting(paths)]
    left = [f"{each.path} was not put back: {each.unrestorable}" for each in result.left]
    warnings = content.cut("\n".join([*left, *result.warnings]), content.MAX_ERROR)
    lines = [f"Rewound. Files put back: {len(result.restored)}.", *paths, warnings]
    return content.of_text("\n".join(lines).rstrip(), Rewound(paths, len(result.restored), warnings))


def add_tools(server: MCPServer[Any], session: Session) -> None:
    own: set[str] = set()  # The model's checkpoints. It cannot remove a person's.

    @server.tool(title="Take a checkpoint", annotations=ADDS)
    async def checkpoint(
        context: Context[Any, Any],
        label: Annotated[str, Field(description="A few words to know it by.")] = "",
    ) -> Annotated[CallToolResult, Saved] | InputRequiredResult:
        """Save the variables, processes and files, to rewind to later. Open connections are closed."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            async with session.turn:
                point = await box.checkpoint(label or None)
            own.add(point.id)
            return content.of_text(_line(point), Saved(point.id, point.label, point.cell))

        return await session.answer(context, work)

    @server.tool(title="List checkpoints", annotations=READS)
    async def list_checkpoints(
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, Checkpoints] | InputRequiredResult:
        """List the latest checkpoints, oldest first."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            shown = (points := await box.checkpoints())[-_MAX_LISTED:]
            saved = Checkpoints([Saved(each.id, each.label, each.cell) for each in shown], len(points))
            return content.of_text("\n".join(map(_line, shown)) or "No checkpoints.", saved)

        return await session.answer(context, work)

    @server.tool(title="Rewind", annotations=DESTROYS)
    async def rewind(
        to: Annotated[
            str, Field(description='A checkpoint\'s id or label. "before the rewind" takes one back.')
        ],
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, Rewound] | InputRequiredResult:
        """Put variables, processes and files back as they were at a checkpoint. It gives no further time."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            async with session.turn:
                # What was read of each process no longer holds, even if this call is cancelled halfway.
                processes, session.processes = session.processes, {}
                try:
                    result = await box.rewind(to)
                except Conflict as conflict:
                    session.processes = processes
                    return content.of_failure(f"{conflict}\n{_NO_FORCE}")
                session.processes = {}
            return _of_rewind(result)

        return await session.answer(context, work)

    @server.tool(title="Remove a checkpoint", annotations=DESTROYS)
    async def remove_checkpoint(
        id: Annotated[str, Field(description="As the checkpoint tool gave it.")], context: Context[Any, Any]
    ) -> Annotated[CallToolResult, content.Done] | InputRequiredResult:
        """Remove a checkpoint that you took, to make room for another."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            if id not in own:
                raise SandboxError("id: you can remove only a checkpoint that you took, by its id.")
            await box.remove_checkpoint(id)
            return content.of_done("Removed.")

        return await session.answer(context, work)
