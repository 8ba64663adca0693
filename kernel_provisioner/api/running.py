"""Runs one call of the API as a cell, and turns what comes back into a result."""

import asyncio
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import SandboxError
from . import arguments, calls
from .arguments import Command, PathName, Variables
from .channels import Cell, Replayed
from .kernel import Kernel
from .outputs import Outputs, error_of
from .results import (
    CellError,
    Result,
)

Duration = float | str | None

MAX_CODE = 1 << 20  # Characters. All of them go into the audit log.
MAX_ARGUMENTS = 2 << 20  # The same for a command that is a list. Linux takes this much by default.
_NOTE = "[sandbox] "
_MAX_NOTES = 20  # Held for the next result.


class Running:
    """The private half of ``AsyncSandbox``."""

    _kernel: Kernel
    _notes: list[str]

    async def _call(
        self, cell: Cell, timeout: Duration, callbacks: Mapping[str, Any], pager: bool = False
    ) -> tuple[Result, str]:
        """The result, and the text of the reply's last page. With ``pager``, pages count as outputs."""
        kernel, outputs = self._kernel, Outputs()

        async def show(kind: str, content: dict[str, Any]) -> None:
            if output := outputs.add(kind, content):
                if kind == "stream":
                    await _tell(callbacks.get(output["name"]), output["text"])
                await _tell(callbacks.get("output"), output)

        async with kernel.turn():
            seconds, note = (None, None) if timeout is None else kernel.launch.timeout(timeout)
            said, kernel.attachment.notes = [*kernel.attachment.notes, *filter(None, [note])], []
            notes, self._notes = [*self._notes, *(f"{_NOTE}{each}\n" for each in said)], []
            await kernel.begin(cell, seconds)
            if notes:
                await show("stream", {"name": "stderr", "text": "".join(notes)})
            async for message in cell.published():
                await show(message.type, message.content)
            reply = cell.reply.content if cell.reply else {}
            pages = [each["data"] for each in reply.get("payload", ()) if each["source"] == "page"]
            pager |= isinstance(cell, Replayed) and cell.kind == "run"
            room = kernel.launch.claim.policy.max_output
            if pager and room is not None and len(str(pages)) > room:
                await show("stream", {"name": "stderr", "text": f"{_NOTE}A page past max_output is cut.\n"})
            else:
                for page in pages if pager else ():
                    await show("display_data", {"data": page, "metadata": {}})
            error = error_of(reply, room) if reply.get("status") == "error" else None
            if not error and reply.get("status") != "ok":
                error = await self._unanswered()
                await show(
                    "error", {"ename": error.name, "evalue": error.value, "traceback": [error.traceback]}
                )
            events = await asyncio.to_thread(kernel.history.events, cell.id)
        result = Result(
            stdout=outputs.printed("stdout"),
            stderr=outputs.printed("stderr"),
            text=outputs.text(),
            error=error,
            exit_code=None,
            images=outputs.images(),
            cell=events.cell,
            outputs=outputs.merged(),
            events=events.records,
            events_cut=events.cut,
        )
        return result, pages[-1].get("text/plain", "") if pages else ""

    async def _unanswered(self) -> CellError:
        if self._kernel.answers:
            return _bare("NoReply", "The kernel did not say how the cell ended. If this goes on, restart it.")
        return await asyncio.to_thread(self._kernel.history.ending)

    def _inside(self, path: PathName, name: str = "path") -> str:
        self._kernel.check_open()
        return str(Path(self._kernel.launch.claim.cwd, bounded(arguments.path(path, name))))

    async def _file_call(
        self,
        read: Callable[[str, str], Any],
        name: str,
        path: PathName,
        *more: int,
        buffers: tuple[bytes, ...] = (),
    ) -> Any:
        cell = Cell(calls.code(name, self._inside(path), *more), history=False, buffers=buffers)
        return (await self._answer(cell, name, lambda answer: read(answer, os.fspath(path))))[0]

    async def _answer(
        self, cell: Cell, name: str, read: Callable[[str], Any], timeout: Duration = None
    ) -> tuple[Any, int | None]:
        """What ``read`` makes of the cell's answer, and the cell's number. Notes go to the next result."""
        result, answer = await self._call(cell, timeout, {})
        notes = [line for line in result.stderr.splitlines(keepends=True) if line.startswith(_NOTE)]
        try:
            if result.error:
                raise SandboxError(f"{name} failed. {result.error.name}: {result.error.value}")
            value = read(answer)
        except (OSError, SandboxError) as error:
            for note in notes[:_MAX_NOTES]:
                error.add_note(note.rstrip())
            raise
        self._notes = [*self._notes, *notes][:_MAX_NOTES]
        return value, result.cell


def bounded(text: str, most: int = MAX_CODE) -> str:
    if not isinstance(text, str):
        raise TypeError(f"Expected a str, not {type(text).__name__}.")
    if len(text) > most:
        raise SandboxError(f"One call takes up to {most:,} characters. Put the data into a file.")
    return text


def command_cell(name: str, command: Command, env: Variables, stdin: object, *more: str | int) -> Cell:
    """The variables and the input are buffers, which keeps them out of the audit log."""
    line, variables = arguments.command(command), arguments.variables(env, "env")
    bounded("".join(line), MAX_CODE if isinstance(line, str) else MAX_ARGUMENTS)
    buffers = [json.dumps(variables).encode(), *([] if stdin is None else [arguments.data(stdin, "stdin")])]
    if any(len(each) > calls.MAX_FILE for each in buffers):
        raise ValueError(f"stdin and env can be up to {calls.MAX_FILE >> 20} MiB. Upload more as a file.")
    return Cell(calls.code(name, line, *more), history=False, buffers=buffers)


def of_shell(result: Result, answer: str, folder: str) -> Result:
    if result.error:  # Its traceback would show our code, not the caller's.
        return replace(result, error=_bare(result.error.name, result.error.value))
    try:
        return replace(result, exit_code=calls.exit_code(answer, folder))
    except (OSError, SandboxError) as error:
        return replace(result, error=_bare("OSError", str(error)))


def _bare(name: str, value: str) -> CellError:
    return CellError(name, value, f"{name}: {value}")


async def _tell(callback: Callable[[Any], object] | None, value: object) -> None:
    if callback and inspect.isawaitable(told := callback(value)):
        await told
