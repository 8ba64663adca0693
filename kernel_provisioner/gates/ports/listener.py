"""Accepts connections, and serves a bounded number of them at once."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from ...system.logs import ignoring

_PAUSE = 0.1  # Seconds to wait when no connection can be accepted, for lack of descriptors.

_log = logging.getLogger(__name__)


class Listener:
    """It owns ``sockets``, and closes each connection when ``serve`` returns.

    Beyond ``room`` connections, further ones wait to be accepted. ``admits`` may turn one away at once.
    """

    def __init__(
        self,
        sockets: list[socket.socket],
        serve: Callable[[socket.socket], Awaitable[None]],
        room: int,
        admits: Callable[[socket.socket], bool] = lambda _: True,
    ) -> None:
        self._sockets, self._serve, self._room, self._admits = sockets, serve, room, admits
        self._loop = asyncio.get_running_loop()
        self._served: dict[asyncio.Task[None], socket.socket] = {}
        for each in sockets:
            each.setblocking(False)
        self._resume()

    def close(self) -> None:
        """Stop listening at once. The connections are cut in the loop's next turns."""
        self._pause()
        while self._sockets:
            self._sockets.pop().close()
        for task in self._served:
            task.cancel()

    def _pause(self) -> None:
        for each in self._sockets:
            self._loop.remove_reader(each)

    def _resume(self) -> None:
        for each in self._sockets if len(self._served) < self._room else ():
            self._loop.add_reader(each, self._accept, each)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self._pause()
            self._loop.call_later(_PAUSE, self._resume)
            return
        if not self._admits(connection):
            return connection.close()
        task = self._loop.create_task(self._attend(connection))
        self._served[task] = connection
        task.add_done_callback(self._finished)
        if len(self._served) >= self._room:
            self._pause()

    async def _attend(self, connection: socket.socket) -> None:
        with ignoring(_log, "serve a connection", OSError):
            await self._serve(connection)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._served.pop(task).close()
        if len(self._served) == self._room - 1:
            self._resume()
        if not task.cancelled():
            task.result()  # A bug of ours ends only its connection. Raising has the loop log it.
