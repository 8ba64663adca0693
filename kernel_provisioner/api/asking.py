"""Puts a sandbox's questions about unlisted hosts to the caller's ``on_ask``, one at a time."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import cast, get_args

from ..control import questions
from ..control.sandboxes import RunningSandbox
from ..errors import Code, SandboxError
from ..protocol.control import Choice, Question
from .results import HostRequest

OnAsk = Callable[[HostRequest], object] | None

_log = logging.getLogger(__name__)


class Asker:
    """It serves one sandbox, from ``start`` until ``stop`` or the sandbox's end."""

    def __init__(self, sandbox: RunningSandbox, on_ask: Callable[[HostRequest], object]) -> None:
        self._sandbox, self._on_ask = sandbox, on_ask
        self._turn = asyncio.Lock()
        self._deciding: dict[str, asyncio.Task[None]] = {}
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the warden knows that there is someone to ask."""
        changes = questions.watch(self._sandbox)
        self._follow(await anext(changes))
        self._watching = asyncio.create_task(self._watch(changes))

    def stop(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._follow([])

    async def _watch(self, changes: AsyncIterator[list[Question]]) -> None:
        while True:
            try:
                async for now in changes:
                    self._follow(now)
            except SandboxError as error:
                # A callback that blocks the event loop for long makes a request seem to time out.
                if error.code is not Code.TIMEOUT:
                    return self._follow([])
            changes = questions.watch(self._sandbox)

    def _follow(self, now: list[Question]) -> None:
        for id in self._deciding.keys() - {each.id for each in now}:
            self._deciding.pop(id).cancel()
        for question in now:
            if question.id not in self._deciding:
                self._deciding[question.id] = asyncio.create_task(self._decide(question))

    async def _decide(self, question: Question) -> None:
        async with self._turn:
            try:
                told = self._on_ask(HostRequest(question.host, question.port, question.cell))
                while inspect.isawaitable(told):
                    told = await told
                choice = _choice(told)
            except Exception:
                _log.exception("on_ask failed, so %s:%d is denied.", question.host, question.port)
                choice = "deny"
            await asyncio.shield(asyncio.to_thread(self._answer, question, choice))

    def _answer(self, question: Question, choice: Choice) -> None:
        try:
            questions.answer(self._sandbox, question.id, choice)
        except SandboxError as error:
            _log.warning(
                "The answer about %s:%d was not fully applied: %s", question.host, question.port, error
            )


def _choice(told: object) -> Choice:
    if not isinstance(told, str):
        return "once" if told else "deny"
    if told not in get_args(Choice):
        raise ValueError(f"on_ask returns True, False or one of {', '.join(get_args(Choice))}, not {told!r}.")
    return cast(Choice, told)


def on_a_thread(on_ask: Callable[[HostRequest], object]) -> Callable[[HostRequest], Awaitable[object]]:
    """For a callback that may block. A question can come between calls, when no caller waits."""
    turn = threading.Lock()  # A callback may outlast its question.

    def call(request: HostRequest, told: Future[object]) -> None:
        with turn:
            if told.set_running_or_notify_cancel():
                try:
                    told.set_result(on_ask(request))
                except Exception as error:
                    told.set_exception(error)

    def start(request: HostRequest) -> Awaitable[object]:
        told: Future[object] = Future()
        threading.Thread(target=call, args=(request, told), name="jupyter-sandbox-ask", daemon=True).start()
        return asyncio.wrap_future(told)

    return start
