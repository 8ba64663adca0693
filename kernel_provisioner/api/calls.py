"""The cells behind ``shell`` and the file methods, and their answers. No I/O.

``guest/kernel/calls.py`` is the other side. The code that ran before may have replaced it, so an answer can
say anything: it is only ever returned to the caller.
"""

import errno
import os
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from ..errors import SandboxError
from .results import FileInfo

T = TypeVar("T")

MAX_FILE = 64 << 20  # Bytes. In base64 they fit into one message. A larger file goes on a stream.
MAX_ENTRIES = 100_000

_TOO_MUCH = {
    errno.EFBIG: "The file is larger than max_size",
    errno.E2BIG: f"The command is too long, or the folder has over {MAX_ENTRIES:,} entries",
    errno.EINVAL: "Not a regular file",
}
_Name = Annotated[str, msgspec.Meta(pattern=r"\A(?:[0-9a-f]{2}){1,255}\Z")]
_Entry = tuple[_Name, Literal["file", "folder", "link", "special"], Annotated[int, msgspec.Meta(ge=0)]]
_Listing = Annotated[list[_Entry], msgspec.Meta(max_length=MAX_ENTRIES)]


class _Answer(msgspec.Struct, Generic[T]):
    value: T | msgspec.UnsetType = msgspec.UNSET
    errno: Annotated[int, msgspec.Meta(ge=1, le=255)] | None = None
    path: Annotated[str, msgspec.Meta(pattern=r"\A(?:[0-9a-f]{2}){0,8192}\Z")] = (
        ""  # That the error is about.
    )


class BadAnswer(SandboxError):
    def __init__(self) -> None:
        super().__init__(
            "The sandbox's answer cannot be read. Its code may have changed the kernel: restart it."
        )


def code(name: str, *arguments: str | int | list[str] | list[int]) -> str:
    """One line, which is what the audit log shows of the call."""
    return f"__import__('_sandbox_kernel.calls').calls.{name}({', '.join(map(ascii, arguments))})"


def failure(number: int, path: str) -> OSError:
    return OSError(number, _TOO_MUCH.get(number) or os.strerror(number), *filter(None, [path]))


def value(answer: str | bytes, kind: Any, path: str) -> Any:
    try:
        found = msgspec.json.decode(answer, type=_Answer[kind])
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise BadAnswer from None
    if found.errno:
        raise failure(found.errno, os.fsdecode(bytes.fromhex(found.path)) or path)
    if found.value is msgspec.UNSET:
        raise BadAnswer
    return found.value


def contents(answer: str, path: str, max_size: int = MAX_FILE) -> bytes:
    data: bytes = value(answer, bytes, path)
    if len(data) > max_size:
        raise BadAnswer
    return data


def written(answer: str, path: str) -> None:
    value(answer, None, path)


def exit_code(answer: str, folder: str) -> int:
    return int(value(answer, Annotated[int, msgspec.Meta(ge=-255, le=255)], folder))


def listing(answer: str, path: str) -> list[FileInfo]:
    """No name in it leads out of its folder, should the caller join it to one of the host's."""
    entries = [(bytes.fromhex(name), kind, size) for name, kind, size in value(answer, _Listing, path)]
    if any(name in (b".", b"..") or b"/" in name or b"\0" in name for name, _, _ in entries):
        raise BadAnswer
    return [FileInfo(os.fsdecode(name), kind, size) for name, kind, size in sorted(entries)]
