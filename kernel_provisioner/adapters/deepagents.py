"""A sandbox as the ``backend`` of a Deep Agent. Needs the extra ``deepagents``."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from deepagents.backends import protocol
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ..errors import needs_linux

if sys.platform != "linux":
    raise needs_linux()

from ..api import Sandbox
from ..errors import SandboxError
from . import _commands as commands

__all__ = ["SandboxBackend"]

F = TypeVar("F", bound=Callable[..., Any])

_TIMED_OUT = 124  # The exit code of `timeout`, which the framework's own backends report too.
_MAX_NOTES = 16 << 10  # Characters that are held for the model's next command.
_FILE_ERRORS: dict[type[Exception], str] = {
    FileNotFoundError: protocol.FILE_NOT_FOUND,
    PermissionError: protocol.PERMISSION_DENIED,
    IsADirectoryError: protocol.IS_DIRECTORY,
    NotADirectoryError: protocol.INVALID_PATH,
    ValueError: protocol.INVALID_PATH,
}
_in_file_tool = ContextVar("in_file_tool", default=False)


@contextmanager
def _holding_notes() -> Iterator[None]:
    token = _in_file_tool.set(True)
    try:
        yield
    finally:
        _in_file_tool.reset(token)


def _file_tool(method: F) -> F:
    """The framework's file tools parse a command's output, so the sandbox's notes must stay out of it."""

    def blocking(self: "SandboxBackend", *arguments: Any, **keywords: Any) -> Any:
        with _holding_notes():
            return self._explained(method(self, *arguments, **keywords))

    async def awaited(self: "SandboxBackend", *arguments: Any, **keywords: Any) -> Any:
        with _holding_notes():
            return self._explained(await method(self, *arguments, **keywords))

    return cast(F, wraps(method)(awaited if inspect.iscoroutinefunction(method) else blocking))


class SandboxBackend(BaseSandbox):
    """Runs the agent's commands and file tools in ``box``, which stays the caller's to close."""

    def __init__(self, box: Sandbox) -> None:
        if not isinstance(box, Sandbox):
            raise TypeError(f"box must be a Sandbox, not {type(box).__name__}.")
        self.box = box
        self._notes = ""

    @property
    def id(self) -> str:
        return self.box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """The model chooses ``timeout``, so it can only shorten ``cell_timeout``."""
        # With both streams on standard output they keep their order, and standard error has only notes.
        result = self.box.shell(f"exec 2>&1; {command}", timeout=commands.shortened(self.box._box, timeout))
        self._hold(result.stderr)
        parts = [result.stdout, "" if _in_file_tool.get() else self._take_notes()]
        code = commands.exit_status(result.exit_code or 0)
        if error := result.error:
            parts.append(f"[sandbox] {error.name}: {error.value}")
            code = _TIMED_OUT if error.name in commands.TIMEOUTS else 1
            if error.name in commands.CRASHES:
                self.box.restart(keep_clocks=True)
                parts.append(commands.RESTARTED)
                code = commands.KILLED
        return ExecuteResponse("\n".join(filter(None, parts)), code, commands.is_cut(result))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, data in files:
            try:
                self.box.write_file(_absolute(path), data)
                responses.append(FileUploadResponse(path))
            except (OSError, SandboxError, ValueError) as error:
                responses.append(FileUploadResponse(path, self._failure(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                responses.append(FileDownloadResponse(path, self.box.read_file(_absolute(path))))
            except (OSError, SandboxError, ValueError) as error:
                responses.append(FileDownloadResponse(path, error=self._failure(error)))
        return responses

    ls, als = _file_tool(BaseSandbox.ls), _file_tool(BaseSandbox.als)
    read, aread = _file_tool(BaseSandbox.read), _file_tool(BaseSandbox.aread)
    write, awrite = _file_tool(BaseSandbox.write), _file_tool(BaseSandbox.awrite)
    edit, aedit = _file_tool(BaseSandbox.edit), _file_tool(BaseSandbox.aedit)
    grep, agrep = _file_tool(BaseSandbox.grep), _file_tool(BaseSandbox.agrep)
    glob, aglob = _file_tool(BaseSandbox.glob), _file_tool(BaseSandbox.aglob)

    def _failure(self, error: Exception) -> str:
        self._hold("".join(f"{note}\n" for note in getattr(error, "__notes__", ())))
        return _FILE_ERRORS.get(type(error), str(error))

    def _hold(self, notes: str) -> None:
        self._notes = (self._notes + notes)[-_MAX_NOTES:]

    def _take_notes(self) -> str:
        notes, self._notes = self._notes, ""
        return notes

    def _explained(self, result: Any) -> Any:
        """A file tool's result. If a change failed, the notes say what was refused and why."""
        if isinstance(result, protocol.WriteResult | protocol.EditResult) and result.error and self._notes:
            return replace(result, error=f"{result.error}\n{self._take_notes()}")
        return result


def _absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise ValueError(path)
    return path
