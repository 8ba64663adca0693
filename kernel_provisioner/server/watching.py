"""The WebSocket on which a page hears of a kernel's open questions, wherever that kernel runs."""

import asyncio
from contextlib import suppress
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.base.websocket import WebSocketMixin
from tornado import web, websocket


class Watcher(WebSocketMixin, JupyterHandler, websocket.WebSocketHandler):
    """A subclass gives ``watch``, which sends until it has no more to say. The socket takes no messages.

    This is a WebSocket because a browser has only six connections to a server for requests that wait.
    """

    _track_activity = False
    _watching: asyncio.Task[None] | None = None

    def has_kernel(self, kernel_id: str) -> bool:
        return kernel_id in self.kernel_manager

    async def watch(self, kernel_id: str) -> None:
        raise NotImplementedError

    async def get(self, *path: Any, **named: Any) -> None:
        if self.current_user is None:
            raise web.HTTPError(403)
        # Only someone who may answer counts as someone to ask.
        for resource in ("sandbox", "kernels"):
            if not await ensure_async(
                self.authorizer.is_authorized(self, self.current_user, "write", resource)
            ):
                raise web.HTTPError(403)
        if not self.has_kernel(path[0]):
            raise web.HTTPError(404)
        await super().get(*path, **named)

    def open(self, *path: str, **named: str) -> None:
        super().open(*path, **named)
        self._watching = asyncio.create_task(self._watch_and_close(path[0]))

    def on_message(self, message: str | bytes) -> None:
        self.close()

    def on_close(self) -> None:
        if self._watching:
            self._watching.cancel()

    async def _watch_and_close(self, kernel_id: str) -> None:
        try:
            with suppress(websocket.WebSocketClosedError):
                await self.watch(kernel_id)
        finally:
            self.close()
