"""The MCP server's file tools. They use the API's file methods, so the host opens no path of the model's."""

import io
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.types import CallToolResult, InputRequiredResult
from pydantic import Field

from ..api import AsyncSandbox, FileInfo
from . import mcp_content as content
from .mcp_session import DESTROYS, READS, Session
from .text import inert

_Path = Annotated[str, Field(description="Absolute, or relative to the project.")]
_MAX_FILE = 64 << 20  # Bytes. A file is held whole, in a process that no limit of the sandbox covers.
_MARKS = {"folder": "/", "link": " (a link)", "special": " (a special file)"}
_ENTRY_OVERHEAD = 50  # Characters that an entry takes in the structured result, besides its name.


@dataclass
class Page:
    text: str
    total_lines: int
    next_offset: int | None


@dataclass
class Written:
    path: str
    size: int


@dataclass
class Edited:
    path: str
    replacements: int


@dataclass
class Listing:
    entries: list[FileInfo]
    next_offset: int | None


def of_file(data: bytes, offset: int, limit: int) -> CallToolResult:
    """An image, or as many whole lines as fit."""
    if image := content.image_of(data):
        return content.of_text("(an image)", Page("(an image)", 0, None), [image])
    if b"\0" in data[:8192]:
        raise ValueError(f"This is a binary file of {len(data):,} bytes. Look into it with run_python.")
    total = data.count(b"\n") + (data[-1:] not in (b"", b"\n"))
    if offset > max(total, 1):
        raise ValueError(f"offset: the file has only {total:,} lines.")
    text, end = "", offset - 1
    for line in islice(io.BytesIO(data), offset - 1, min(offset - 1 + limit, total)):
        decoded = line.decode(errors="replace")
        if text and len(text) + len(decoded) > content.MAX_TEXT:
            break
        text, end = text + decoded, end + 1
    page = Page(content.cut(text, content.MAX_TEXT), total, end + 1 if end < total else None)
    note = f"[sandbox] Lines {offset} to {end} of {total}. Go on with offset={end + 1}." * (end < total)
    return content.of_text(page.text + note or "(an empty file)", page)


def replaced(data: bytes, old: bytes, new: bytes, replace_all: bool) -> tuple[bytes, int]:
    """Works on bytes, so that the rest of the file stays as it is in any encoding."""
    if b"\r" not in old + new and 0 < data.count(b"\n") == data.count(b"\r\n"):
        old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
    if old not in data:
        raise ValueError(
            "old_text is not in the file, which is unchanged. Read it, and copy the text exactly."
        )
    if not replace_all and data.find(old) != data.rfind(old):
        raise ValueError(
            "old_text is in the file more than once, and the file is unchanged. "
            "Include more of the lines around it, or set replace_all."
        )
    if len(data) + (count := data.count(old)) * (len(new) - len(old)) > _MAX_FILE:
        raise ValueError(
            f"The file would grow past {_MAX_FILE >> 20} MiB, so it is unchanged. Use run_python."
        )
    return data.replace(old, new), count


def of_listing(entries: list[FileInfo], offset: int) -> CallToolResult:
    if offset > max(len(entries), 1):
        raise ValueError(f"offset: the folder has only {len(entries):,} entries.")
    shown, room = [], content.MAX_TEXT
    for each in entries[offset - 1 :]:
        name = inert(each.name)
        if (room := room - len(name) - _ENTRY_OVERHEAD) < 0:
            break
        shown.append(FileInfo(name, each.kind, each.size))
    lines = [each.name + _MARKS.get(each.kind, f" ({each.size} bytes)") for each in shown]
    following = offset + len(shown) if offset + len(shown) <= len(entries) else None
    if following:
        lines.append(f"[sandbox] The folder has {len(entries):,} entries. Go on with offset={following}.")
    return content.of_text("\n".join(lines) or "(an empty folder)", Listing(shown, following))


def add_tools(server: MCPServer[Any], session: Session) -> None:
    @server.tool(title="Read a file", annotations=READS)
    async def read_file(
        path: _Path,
        context: Context[Any, Any],
        offset: Annotated[int, Field(ge=1, description="The first line to give, counted from 1.")] = 1,
        limit: Annotated[int, Field(ge=1, description="The most lines to give.")] = 2000,
    ) -> Annotated[CallToolResult, Page] | InputRequiredResult:
        """Read a text file, or look at a PNG, JPEG, GIF or WebP image. A long file comes in parts."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            return of_file(await box.read_file(path, max_size=_MAX_FILE), offset, limit)

        return await session.answer(context, work)

    @server.tool(title="Write a file", annotations=DESTROYS.model_copy(update={"idempotent_hint": True}))
    async def write_file(
        path: _Path,
        text: Annotated[str, Field(description="All that the file is to hold.")],
        context: Context[Any, Any],
    ) -> Annotated[CallToolResult, Written] | InputRequiredResult:
        """Make or replace a text file, and make its missing folders."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            await box.write_file(path, data := text.encode())
            return content.of_text(f"Wrote {len(data):,} bytes to {path}.", Written(path, len(data)))

        return await session.change(context, work)

    @server.tool(title="Edit a file", annotations=DESTROYS)
    async def edit_file(
        path: _Path,
        old_text: Annotated[str, Field(min_length=1, description="Exactly as the file has it.")],
        new_text: str,
        context: Context[Any, Any],
        replace_all: Annotated[bool, Field(description="Otherwise old_text must occur only once.")] = False,
    ) -> Annotated[CallToolResult, Edited] | InputRequiredResult:
        """Replace a piece of text in a file."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            before = await box.read_file(path, max_size=_MAX_FILE)
            after, count = replaced(before, old_text.encode(), new_text.encode(), replace_all)
            await box.write_file(path, after)
            return content.of_text(f"Edited {path}. Replacements: {count}.", Edited(path, count))

        return await session.change(context, work)

    @server.tool(title="List a folder", annotations=READS)
    async def list_files(
        context: Context[Any, Any],
        path: _Path = ".",
        offset: Annotated[int, Field(ge=1, description="The first entry to give, counted from 1.")] = 1,
    ) -> Annotated[CallToolResult, Listing] | InputRequiredResult:
        """List one folder's entries by name, with the sizes of its files."""

        async def work(box: AsyncSandbox) -> CallToolResult:
            return of_listing(await box.list_files(path), offset)

        return await session.answer(context, work)
