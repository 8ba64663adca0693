"""The questions that ``unlisted_hosts = "ask"`` puts to a person.

A *question* stands for all held connections to one host and port. A *watcher* is a front end that keeps
asking for the open questions, and so shows that someone can answer. Questions and answers travel only on the
control socket, which the guest cannot reach.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import Code, SandboxError
from ..ipc.link import Link
from ..policy import show_duration
from ..protocol import control
from ..protocol.gates import FromGate, Held, NoLongerHeld, Settle
from .recorder import Recorder

PATIENCE = 60.0  # Seconds for an answer.
MAX_QUESTIONS = 10  # Hosts and ports that one cell may ask about, and questions that may be open at once.
_MAX_WATCHERS = 16  # Half of the control socket's callers.
_WATCH = 5.0  # Seconds after which a watcher is answered, and must show again that it is there.
_GAP = 4.0  # Seconds that a watcher may take between two requests, or for its first in a notebook.

_CLOSED = "the kernel is shutting down"
_NOBODY = "there is nobody to ask (no open notebook, and no on_ask)"


@dataclass
class _Open:
    held: Held  # The first connection.
    deadline: float
    timer: asyncio.TimerHandle
    cells: dict[int, int | None] = field(default_factory=dict)  # By connection, the cell that was running.
    is_shown: bool = False


class Questions:
    def __init__(self, gate: Callable[[], Link[FromGate]], recorder: Recorder) -> None:
        self._gate, self._recorder = gate, recorder
        self._open: dict[str, _Open] = {}
        self._changed = asyncio.Event()
        self._watchers = 0
        self._expected_until = 0.0
        self._is_closed = False
        self._cell = 0
        self._asked: dict[tuple[str, int], str | None] = {}  # In this cell, with why it was refused.

    @property
    def waiting_cells(self) -> set[int | None]:
        return {cell for question in self._open.values() for cell in question.cells.values()}

    def expect_watcher(self) -> None:
        self._expected_until = time.monotonic() + _GAP

    def close(self) -> None:
        """The kernel is to exit, and would wait for a thread whose connection is held."""
        self._is_closed = True
        for id in list(self._open):
            self._refuse(self._close(id), "nobody", _CLOSED)

    def hear(self, event: Held | NoLongerHeld) -> None:
        if isinstance(event, Held):
            return self._hold(event)
        for id, question in list(self._open.items()):
            question.cells.pop(event.connection, None)
            if not question.cells:
                self._close(id)

    def _hold(self, held: Held) -> None:
        cell, to = self._recorder.cell, (held.host, held.port)
        if cell and cell > self._cell:
            self._cell, self._asked = cell, {}
        question = next(
            (each for each in self._open.values() if (each.held.host, each.held.port) == to), None
        )
        if question:
            question.cells[held.connection] = cell
        elif refusal := self._why_not_ask(to):
            self._gate().request(Settle([held.connection], refusal=refusal))
        else:
            id, self._asked[to] = os.urandom(8).hex(), None
            timer = asyncio.get_running_loop().call_later(min(_GAP, PATIENCE), self._expire, id)
            self._open[id] = _Open(held, time.monotonic() + PATIENCE, timer, {held.connection: cell})
            self._recorder.record("policy", {"action": "ask", "host": held.host, "port": held.port})
            self._notify()

    def _why_not_ask(self, to: tuple[str, int]) -> str | None:
        if self._is_closed:
            return _CLOSED
        if refusal := self._asked.get(to):  # A program that tries again does not ask again.
            return refusal
        is_deciding = any(each.is_shown for each in self._open.values())
        if not (self._watchers or is_deciding or time.monotonic() < self._expected_until):
            return _NOBODY
        if len(self._open) >= MAX_QUESTIONS or (to not in self._asked and len(self._asked) >= MAX_QUESTIONS):
            return f"one cell asks about {MAX_QUESTIONS} hosts at most"
        return None

    def _expire(self, id: str) -> None:
        left = (question := self._open[id]).deadline - time.monotonic()
        if not any(each.is_shown for each in self._open.values()):
            self._refuse(self._close(id), "nobody", _NOBODY)
        elif left > 0:
            question.timer = asyncio.get_running_loop().call_later(left, self._expire, id)
        else:
            self._refuse(self._close(id), "timeout", f"nobody answered within {show_duration(PATIENCE)}")

    async def watch(self, request: control.WatchQuestions) -> control.OpenQuestions:
        if self._watchers >= _MAX_WATCHERS:
            raise SandboxError("Too many pages and programs are watching this sandbox. Close one.")
        self._watchers += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH):
                    while request.known == list(self._open):
                        await self._changed.wait()
        finally:
            self._watchers -= 1
            self.expect_watcher()
        shown = []
        for id, question in self._open.items():
            question.is_shown, held = True, question.held
            cell, left = next(iter(question.cells.values())), max(0, question.deadline - time.monotonic())
            shown.append(control.Question(id, held.host, held.port, cell, held.rule, held.kind, left))
        return control.OpenQuestions(shown)

    async def answer(
        self, request: control.AnswerQuestion, allow: Callable[[str], Awaitable[object]]
    ) -> control.Answered:
        """``allow`` adds a rule to the running kernel."""
        if request.question not in self._open:
            raise SandboxError("That connection is not waiting any more.", code=Code.NOT_FOUND)
        question = self._close(request.question)
        held, connections = question.held, list(question.cells)
        if request.choice == "deny":
            self._refuse(question, "deny", "the answer was no")
        elif request.choice == "once":
            self._record(question, "approve", "once")
            self._gate().request(Settle(connections, once=True))
        else:
            try:
                self._record(question, "approve", request.choice)
                await allow(held.rule)
            finally:  # The gate judges them afresh, and so denies them if the rule was refused.
                self._gate().request(Settle(connections))
        return control.Answered(held.rule)

    def _refuse(self, question: _Open, answer: str, why: str) -> None:
        self._record(question, "deny", answer)
        if (to := (question.held.host, question.held.port)) in self._asked:
            self._asked[to] = why
        self._gate().request(Settle(list(question.cells), refusal=why))

    def _record(self, question: _Open, action: str, answer: str) -> None:
        fields = {"action": action, "host": question.held.host, "port": question.held.port, "answer": answer}
        self._recorder.record("policy", fields)

    def _close(self, id: str) -> _Open:
        question = self._open.pop(id)
        question.timer.cancel()
        self._notify()
        return question

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
