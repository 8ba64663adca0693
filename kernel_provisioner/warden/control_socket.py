"""A warden's own socket, on which ``control`` asks. It answers one request on each connection."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from ..errors import SandboxError
from ..ipc import sockets
from ..ipc.framing import BadMessage, encode
from ..ipc.link import Link, LinkClosed
from ..protocol.base import Done, Failed
from ..protocol.control import MAX_MESSAGE, ToControlSocket
from ..system.logs import ignoring

# Under the machine's service, a caller is not trusted with the warden's time or memory.
_MAX_CALLERS = 32
_STAY = 20.0  # Seconds that a caller has to send its request, and again to read the reply.

_log = logging.getLogger(__name__)


class TakeOver(Done, frozen=True):
    """In place of a reply: ``serve`` gets the connection, and replies itself."""

    serve: Callable[[socket.socket], None]


class ControlSocket:
    def __init__(self, path: Path, answer: Callable[[ToControlSocket], Awaitable[Done]]) -> None:
        self._path = path
        self._answer = answer
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener = sockets.listen(path)
        path.chmod(0o666)  # Access is limited by the permissions of the socket's parent folders.
        asyncio.get_running_loop().add_reader(self._listener, self._accept)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        if len(self._tasks) >= _MAX_CALLERS:
            return connection.close()
        connection.setblocking(False)
        self._tasks.add(task := asyncio.create_task(self._serve(connection)))
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        link: Link[ToControlSocket] = Link(
            connection, "caller", ToControlSocket, max_size=MAX_MESSAGE, descriptors=False
        )
        with closing(link), ignoring(_log, "serve a caller", OSError, LinkClosed, BadMessage):
            async with asyncio.timeout(_STAY):
                while (request := next(link.ready(), None)) is None:
                    await link.readable()
            try:
                reply: Done | Failed = await self._answer(request)
            except SandboxError as error:
                reply = Failed.of(error)
            if isinstance(reply, TakeOver):
                return reply.serve(connection.dup())
            async with asyncio.timeout(_STAY):
                await asyncio.get_running_loop().sock_sendall(connection, encode(reply)[0])
