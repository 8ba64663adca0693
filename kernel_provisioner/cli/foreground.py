"""Sees one command of ``jupyter sandbox run`` through: its cell, its signals, the notes and its exit status.

The command is one cell, so it is timed, logged and undone like any other. ``guest/kernel/foreground.py`` is
the other side.
"""

import asyncio
import errno
import json
import os
import signal
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from ..api import calls
from ..api.channels import Cell
from ..policy import show_duration
from .one_cell import OneCell
from .standard_streams import StandardStreams
from .terminal import Terminal, in_foreground, write_all
from .text import inert

TIMED_OUT, FAILED, CANNOT_RUN, NOT_FOUND = 124, 125, 126, 127  # As `timeout` and `env` have them.

_GRACE = 10.0  # Seconds that the command has to exit after SIGTERM or SIGHUP.
_PRESSES, _QUICKLY = 3, 2.0  # So many presses within these seconds end the sandbox.
_ENDING = (signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, *_ENDING)
_LIMITS = {"CellTimeout": "cell_timeout", "TaskTimeout": "task_timeout", "SandboxExpired": "lifetime"}
_MAX_ERROR = 2000  # Characters.
_NOTICE = 2.0  # Seconds for the last words and the last output of a command that was stopped.
_TERMINAL_VARIABLES = ("TERM", "COLORTERM")


class Ended(msgspec.Struct):
    status: Annotated[int, msgspec.Meta(ge=-127, le=255)]
    sent: Annotated[dict[str, int], msgspec.Meta(max_length=2)]
    left: bool


async def _ends_soon(cell: Cell) -> bool:
    with suppress(TimeoutError):
        await asyncio.wait_for(cell.over.wait(), _NOTICE)
    return cell.over.is_set()


class Foreground:
    def __init__(self, box: OneCell, argv: list[str], terminal: Terminal | None) -> None:
        self._box, self._argv, self._terminal = box, argv, terminal
        self._orders: socket.socket | None = None
        self._size = terminal.size() if terminal else []
        self._presses: deque[float] = deque(maxlen=_PRESSES)
        self._given_up: int | None = None  # The signal on which the sandbox was ended.
        self._is_over = False

    async def run(self) -> int:
        self._loop = loop = asyncio.get_running_loop()
        self._streams = StandardStreams(self._terminal, self._on_escape)
        self._work = asyncio.create_task(self._run())
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                loop.add_signal_handler(number, self._on_signal, number)
        loop.add_signal_handler(signal.SIGWINCH, self._on_resize)
        loop.add_signal_handler(signal.SIGTSTP, self._on_suspend)
        loop.add_signal_handler(signal.SIGCONT, self._on_continue)
        try:
            await asyncio.wait([self._work])
        finally:
            self._streams.stop_input()
            if self._terminal:
                self._terminal.restore()
            await self._box.close()
        if self._work.cancelled():
            return 128 + (self._given_up or signal.SIGINT)
        status, complaints = self._work.result()
        for line in (*complaints, *self._last_notes()):
            self._note(f"[sandbox] {line}\n")
        return status

    async def _run(self) -> tuple[int, list[str]]:
        terminal = self._terminal
        variables = {
            name: os.environ[name] for name in _TERMINAL_VARIABLES if terminal and name in os.environ
        }
        code = calls.code("run", self._argv, self._streams.layout, self._size)
        cell = Cell(code, history=False, buffers=[json.dumps(variables).encode()])
        await self._box.start(cell)
        limit = self._box.claim.policy.cell_timeout
        deadline = limit and self._loop.time() + limit + _NOTICE
        if not await self._connect(cell) and not await _ends_soon(cell):
            return FAILED, ["The sandbox did not take the command's streams."]
        async for message in cell.published():
            if message.type == "stream":
                self._note(message.content["text"])
        self._is_over = True
        reply = cell.reply.content if cell.reply else {}
        failed = reply.get("status") != "ok"
        try:  # The guest must not gain time by ending its cell and keeping the streams.
            async with asyncio.timeout_at(self._loop.time() + _NOTICE if failed else deadline):
                outputs = self._streams.outputs.items()
                counts = {name: await asyncio.wrap_future(each) for name, each in outputs}
        except TimeoutError:
            return self._stopped(reply if failed else {"ename": "CellTimeout"})
        if failed:
            return self._stopped(reply)
        pages = [each["data"] for each in reply.get("payload", ()) if each["source"] == "page"]
        try:
            ended: Ended = calls.value(pages[-1].get("text/plain", "") if pages else "", Ended, "")
        except OSError as error:
            if error.errno == errno.ENOENT:
                return NOT_FOUND, [f"{self._argv[0]}: not found in the sandbox."]
            return CANNOT_RUN, [f"{self._argv[0]}: {os.strerror(error.errno or 0)}."]
        if any(count not in (None, ended.sent.get(name)) for name, count in counts.items()):
            return FAILED, ["The command's output was cut before its end."]
        if self._streams.failures:
            return FAILED, self._streams.failures
        left = ["A process that the command left running still held its output, and was ended."]
        return 128 - ended.status if ended.status < 0 else ended.status, left * ended.left

    async def _connect(self, cell: Cell) -> bool:
        names = dict.fromkeys(["orders", *self._streams.layout])
        if len(found := await self._box.streams(cell, len(names))) < len(names):
            return False
        connections = dict(zip(names, found, strict=True))
        self._orders = connections.pop("orders")
        if self._terminal:
            self._terminal.make_raw()
        self._streams.start(connections)
        self._on_resize()
        return True

    def _stopped(self, reply: dict[str, Any]) -> tuple[int, list[str]]:
        if not (name := reply.get("ename")):
            return FAILED, [
                f"The sandbox was lost. `jupyter sandbox audit show {self._box.id[:8]}` has more."
            ]
        if not (setting := _LIMITS.get(name)):
            return FAILED, [f"{name}: {reply['evalue'][:_MAX_ERROR]}"]
        limit = show_duration(getattr(self._box.claim.policy, setting))
        advice = f"`--{setting.replace('_', '-')}` changes it, within the project's file and any ceiling."
        return TIMED_OUT, [f"The command was stopped at its {setting} of {limit}. {advice}"]

    # Notes

    def _note(self, text: str) -> None:
        """The guest can write to the cell's stderr too, so the text is made inert."""
        text = inert(text, keep="\n\t")
        if self._terminal and self._terminal.is_raw and os.isatty(2):
            text = text.replace("\n", "\r\n")
        with suppress(OSError):
            write_all(2, text.encode())

    def _last_notes(self) -> list[str]:
        notes = []
        if self._terminal and self._terminal.filter.wanted_clipboard:
            notes.append("The command tried to use the clipboard, which a sandbox cannot.")
        box, id = self._box, self._box.id[:8]
        if box.claim.policy.project_mode == "staged":
            notes.append(f"Any changes are staged. See `jupyter sandbox diff {id}`, and then `apply {id}`.")
        elif os.isatty(2) and (box.state / "undo" / box.id).exists():
            notes.append(f"`jupyter sandbox diff {id}` shows what it changed in the project.")
        return notes

    # Signals

    def _order(self, **order: object) -> None:
        if self._orders:
            with suppress(OSError):
                self._orders.send(json.dumps(order).encode() + b"\n")

    def _give_up(self, number: int) -> None:
        self._given_up = self._given_up or number
        self._work.cancel()

    def _pressed(self, number: int) -> None:
        self._presses.append(time.monotonic())
        if len(self._presses) == _PRESSES and self._presses[-1] - self._presses[0] < _QUICKLY:
            self._give_up(number)

    def _on_escape(self) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._pressed, signal.SIGKILL)

    def _on_signal(self, number: int) -> None:
        if not self._orders or self._is_over:  # There is no command to take it.
            return self._give_up(number)
        self._order(signal=number)
        if number in _ENDING:
            self._loop.call_later(_GRACE, self._give_up, number)
        elif number == signal.SIGINT:
            self._pressed(number)

    def _on_resize(self) -> None:
        if self._terminal and self._orders and (size := self._terminal.size()) != self._size:
            self._size = size
            self._order(size=size)

    def _on_suspend(self) -> None:
        self._order(signal=signal.SIGSTOP)
        if self._terminal:
            self._terminal.make_cooked()
        os.kill(os.getpid(), signal.SIGSTOP)

    def _on_continue(self) -> None:
        if self._terminal and self._orders and in_foreground(self._terminal.fd):
            self._terminal.make_raw()
        self._order(signal=signal.SIGCONT)
        self._on_resize()
