"""The routes through which a notebook's page is asked about unlisted hosts, and answers."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado import web, websocket

from ..control import questions, sandboxes
from ..errors import SandboxError
from ..protocol.control import Choice, Question
from .route import ID, Answer, Route, in_thread

_RETRY = (
    0.5  # Seconds between looks for a kernel's next sandbox. A warden waits longer than that for a watcher.
)


class Questions(WebSocketMixin, JupyterHandler, websocket.WebSocketHandler):
    """Sends the kernel's open questions at each change, across its restarts. It takes no messages.

    This is a WebSocket because a browser has only six connections to a server for requests that wait.
    """

    _track_activity = False
    _watching: asyncio.Task[None] | None = None

    async def get(self, *path: Any, **named: Any) -> None:
        if self.current_user is None:
            raise web.HTTPError(403)
        # Only someone who may answer counts as someone to ask.
        for resource in ("sandbox", "kernels"):
            if not await ensure_async(
                self.authorizer.is_authorized(self, self.current_user, "write", resource)
            ):
                raise web.HTTPError(403)
        if path[0] not in self.kernel_manager:
            raise web.HTTPError(404)
        await super().get(*path, **named)

    def open(self, *path: str, **named: str) -> None:
        super().open(*path, **named)
        self._watching = asyncio.create_task(self._watch(path[0]))

    def on_message(self, message: str | bytes) -> None:
        self.close()

    def on_close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch(self, kernel_id: str) -> None:
        with suppress(websocket.WebSocketClosedError):
            while kernel_id in self.kernel_manager:
                with suppress(SandboxError):  # The sandbox has ended, or the next has not begun.
                    async for now in questions.watch(await in_thread(sandboxes.get, kernel_id)):
                        await self._send(now)
                await self._send([])
                await asyncio.sleep(_RETRY)
        self.close()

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
