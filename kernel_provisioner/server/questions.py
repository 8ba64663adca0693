"""The routes through which a notebook's page is asked about unlisted hosts, and answers."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from ..control import questions, sandboxes
from ..errors import SandboxError
from ..protocol.control import Choice, Question
from .route import ID, Answer, Route, in_thread
from .watching import Watcher

_RETRY = (
    0.5  # Seconds between looks for a kernel's next sandbox. A warden waits longer than that for a watcher.
)


class Questions(Watcher):
    """Sends the kernel's open questions at each change, across its restarts."""

    async def watch(self, kernel_id: str) -> None:
        while kernel_id in self.kernel_manager:
            with suppress(SandboxError):  # The sandbox has ended, or the next has not begun.
                async for now in questions.watch(await in_thread(sandboxes.get, kernel_id)):
                    await self._send(now)
            await self._send([])
            await asyncio.sleep(_RETRY)

    async def _send(self, now: list[Question]) -> None:
        await self.write_message(msgspec.json.encode({"questions": now}))


class AnswerQuestion(Route):
    class Body(msgspec.Struct, forbid_unknown_fields=True):
        question: Annotated[str, msgspec.Meta(max_length=64)]
        choice: Choice

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        saved = await in_thread(lambda: questions.answer(sandboxes.get(path[0]), body.question, body.choice))
        return {"saved_in": saved and str(saved)}


ROUTES: list[tuple[str, Any]] = [
    (f"kernels/{ID}/answer", AnswerQuestion),
    (f"kernels/{ID}/questions", Questions),
]
