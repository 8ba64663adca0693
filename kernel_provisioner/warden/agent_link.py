"""The warden's link to the agent, which stays the same object when its stream is replaced.

A guest that is saved in the middle of a request would answer it again after each restore. So while the link
is *held*, only the holder's requests are sent, and the others wait their turn.
"""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import Code, SandboxError
from ..ipc.link import Link
from ..protocol import agent
from ..protocol.base import R, Request

_MAX_WAITING = 1024


class AgentLink:
    direct: Link[agent.FromAgent]  # For the holder.

    def __init__(self) -> None:
        self._waiting: list[tuple[Request[Any], asyncio.Future[Any]]] | None = None
        self._absence: str | None = "The sandbox has not started."

    def connect(self, stream: socket.socket) -> None:
        self.direct = Link(stream, "guest", agent.FromAgent, max_size=agent.MAX_MESSAGE, descriptors=False)
        self._absence = None

    def watch(
        self, on_message: Callable[[agent.FromAgent], None], on_end: Callable[[SandboxError], None]
    ) -> None:
        self.direct.watch(on_message, on_end)

    def close(self, why: str = "The guest has ended.") -> None:
        if not self._absence:
            self.direct.close()
        self._absence = why

    def hold(self) -> None:
        self._waiting = self._waiting or []

    def release(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for request, reply in waiting:
            if not reply.done():
                self.request(request).add_done_callback(partial(_pass_on, reply))

    def request(self, request: Request[R]) -> asyncio.Future[R]:
        """As ``Link.request``."""
        if self._waiting is None and not self._absence:
            return self.direct.request(request)
        reply: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        reply.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self._waiting is not None and len(self._waiting) < _MAX_WAITING:
            self._waiting.append((request, reply))
        else:
            reply.set_exception(SandboxError(self._absence or "The guest is being saved.", code=Code.GONE))
        return reply

    async def ask(self, request: Request[R], timeout: float) -> R:
        return await self.within(timeout, self.request(request))

    async def within(self, timeout: float, reply: asyncio.Future[R]) -> R:
        return await self.direct.within(timeout, reply)


def _pass_on(to: asyncio.Future[R], done: asyncio.Future[R]) -> None:
    if to.done():
        return
    if error := done.exception():
        to.set_exception(error)
    else:
        to.set_result(done.result())
