"""Streams to a server in the guest, which no backend lets the host dial.

The host asks the agent to connect, and gives it a *ticket*. The agent dials the host, and sends the ticket
and then ``+``, or ``-`` if nothing listens. After that, data flows in the network gate's frames.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from ..network.streams import SocketStream, Stream
from ..network.wire import Frames
from .listener import Listener

_TICKET = 32  # Characters.
_MAX_UNNAMED = 64  # Streams that have not yet shown a ticket. Further ones wait to be accepted.

_log = logging.getLogger(__name__)


class GuestStreams:
    """``ask(port, ticket)`` passes a request on to the agent. The guest has ``patience`` seconds to dial."""

    def __init__(
        self, listener: socket.socket, ask: Callable[[int | str, str], object], patience: float
    ) -> None:
        self._socket, self._ask, self._patience = listener, ask, patience
        self._listener: Listener | None = None
        self._waiting: dict[bytes, asyncio.Future[SocketStream]] = {}

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def move_to(self, listener: socket.socket) -> None:
        """A restored guest dials another listener."""
        self.close()
        self._socket, self._listener = listener, None

    @asynccontextmanager
    async def open(self, port: int | str) -> AsyncIterator[Stream]:
        """Raises ConnectionRefusedError if nothing listens, and TimeoutError if the guest does not answer."""
        self._listener = self._listener or Listener([self._socket], self._take, _MAX_UNNAMED)
        ticket = secrets.token_hex(_TICKET // 2)
        self._waiting[ticket.encode()] = dialled = asyncio.get_running_loop().create_future()
        try:
            self._ask(port, ticket)
            async with asyncio.timeout(self._patience):
                stream = await dialled
            yield Frames(stream)
        finally:
            del self._waiting[ticket.encode()]
            if dialled.done() and not dialled.cancelled() and not dialled.exception():
                dialled.result().close()

    async def _take(self, connection: socket.socket) -> None:
        stream, head = SocketStream(connection), b""
        async with asyncio.timeout(self._patience):
            while len(head) <= _TICKET and (more := await stream.read()):
                head += more
        dialled = self._waiting.get(head[:_TICKET])
        if dialled is None or dialled.done():
            return _log.debug("The guest dialled with a ticket that nobody waits for.")
        if head[_TICKET : _TICKET + 1] != b"+":
            return dialled.set_exception(ConnectionRefusedError())
        kept = SocketStream(connection.dup())
        kept.unread(head[_TICKET + 1 :])
        dialled.set_result(kept)
