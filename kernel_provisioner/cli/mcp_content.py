"""Results as a model reads them: one bounded text, and a few images. No I/O.

Some clients show the model only the text and others only the structured result, so each is whole by itself.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any

from mcp.types import CallToolResult, ImageContent, TextContent

from ..api import Change, Image, Result
from ..api.outputs import images_of, plain

MAX_TEXT = 20_000  # Characters of output or of diffs: about 5,000 tokens.
MAX_ERROR = 4_000  # The error has room of its own, so that no amount of output hides it.
_MAX_NAME = 200  # Characters of an exception's name.
MAX_IMAGES = 8
MAX_IMAGE = 3 << 20  # Bytes. In base64 this is under the 5 MB that model providers take.

# A provider refuses the whole conversation over one image of another format, or with the wrong type.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_ADVICE = {
    "TaskTimeout": "The restart tool does not renew this limit.",
    "SandboxExpired": "The restart tool cannot revive it. The user has to start this MCP server again.",
    "SandboxOutOfMemory": "Use the restart tool to go on.",
    "SandboxLost": "Use the restart tool to go on.",
}


@dataclass
class Error:
    name: str
    text: str


@dataclass
class Ran:
    output: str
    error: Error | None
    exit_code: int | None
    cell: int | None


@dataclass
class Changed:
    path: str
    kind: str
    moved_from: str | None


@dataclass
class Changes:
    changes: list[Changed]
    total: int
    diff: str


@dataclass
class Done:
    message: str


def cut(text: str, room: int) -> str:
    """The beginning and the end, which is where the command and the verdict tend to be."""
    if len(text) <= room:
        return text
    note = f"[sandbox] {len(text) - room:,} characters are cut here. Print less, or write it to a file."
    return f"{text[: room // 2]}\n{note}\n{text[len(text) - room // 2 :]}"


def fitting(names: list[str]) -> int:
    """How many of these a structured result lists."""
    return sum(size <= MAX_TEXT // 4 for size in accumulate(len(name) + 4 for name in names))


def _encodable(value: Any) -> Any:
    """Without lone surrogates, which a guest can print and JSON on the wire cannot carry."""
    if isinstance(value, dict):
        return {name: _encodable(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_encodable(each) for each in value]
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def of_text(text: str, structured: Any, images: Sequence[Image] = (), failed: bool = False) -> CallToolResult:
    """``structured`` is the dataclass that the tool declares. The caller has bounded it, and ``text``."""
    pictures = (
        ImageContent(type="image", mime_type=each.mime_type, data=base64.b64encode(each.data).decode())
        for each in images
    )
    return CallToolResult(
        content=[TextContent(type="text", text=_encodable(text)), *pictures],
        structured_content=_encodable(asdict(structured)) if structured else None,
        is_error=failed,
    )


def of_done(message: str) -> CallToolResult:
    return of_text(message, Done(message))


def of_failure(text: str) -> CallToolResult:
    return of_text(cut(text, MAX_TEXT), None, failed=True)


def image_of(data: bytes) -> Image | None:
    """A file's contents as an image, if a model can be shown them."""
    return next(filter(_usable, (Image(mime_type, data) for mime_type in _SIGNATURES)), None)


def _usable(image: Image) -> bool:
    signature = _SIGNATURES.get(image.mime_type)
    return bool(signature and signature.match(image.data)) and len(image.data) <= MAX_IMAGE


def _shown(result: Result) -> Iterator[str]:
    for output in result.outputs:
        if output["output_type"] == "stream":
            yield output["text"]
        elif data := output.get("data"):
            text = data.get("text/markdown") or data.get("text/plain")
            yield f"{text}\n" if text else ""


def of_result(result: Result) -> CallToolResult:
    parts = [cut(plain("".join(_shown(result))), MAX_TEXT).rstrip("\n")]
    usable = (next(filter(_usable, images_of(each)), None) for each in result.outputs)
    images = [each for each in usable if each][:MAX_IMAGES]
    if left_out := len(result.images) - len(images):
        parts.append(
            f"[sandbox] Images left out: {left_out}. A call shows up to {MAX_IMAGES}, each a PNG, JPEG, "
            f"GIF or WebP of up to {MAX_IMAGE >> 20} MiB."
        )
    ran = Ran(_lines(*parts), None, result.exit_code, result.cell)
    if error := result.error:
        told = cut(error.traceback or f"{error.name}: {error.value}", MAX_ERROR)
        ran.error = Error(error.name[:_MAX_NAME], _lines(told, _ADVICE.get(error.name)))
    status = f"Exit code: {result.exit_code}" if result.exit_code else None
    text = _lines(ran.output, ran.error.text if ran.error else None, status)
    return of_text(text or ("(an image)" if images else "(no output)"), ran, images, failed=not result.ok)


def _lines(*parts: str | None) -> str:
    return "\n".join(filter(None, parts))


def of_changes(changes: list[Change]) -> CallToolResult:
    """The names come first, so that one long diff does not push them out."""
    names = [
        f"{each.kind} {each.path}{f' (moved from {each.moved_from})' if each.moved_from else ''}\n"
        for each in changes
    ]
    diffs = cut(
        "".join(f"\n--- {each.path}\n{each.diff}" for each in changes if each.diff), MAX_TEXT * 3 // 4
    )
    listed = [Changed(each.path, each.kind, each.moved_from) for each in changes[: fitting(names)]]
    text = cut("".join(names), MAX_TEXT // 4) + diffs
    return of_text(text or "No changes.", Changes(listed, len(changes), diffs))
