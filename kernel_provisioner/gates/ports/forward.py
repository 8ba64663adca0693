"""One open port: its listeners on the host, and who may connect to them."""

import errno
import socket
from contextlib import ExitStack, suppress

from ...errors import SandboxError
from ..network.streams import SocketStream
from . import peers
from .exchange import Exchanges, Usage
from .guest import GuestStreams
from .listener import Listener
from .site import Site, random_address

MAX_CONNECTIONS = 64  # For each port. Further ones wait to be accepted.
_TRIES = 16  # To find a port that is free at each address.
_NO_IPV6 = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
_OTHER_USER = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nThis port belongs to another user.\n"


class Forward:
    def __init__(self, port: int, streams: GuestStreams) -> None:
        self.users = {0}  # Root may, because it could anyway, and because WSL relays its browser as root.
        self.usage = Usage()
        self._streams = streams
        sockets = _listen(address := random_address())
        self.site = Site(port, address, sockets[0].getsockname()[1])
        self._listener = Listener(sockets, self._serve, MAX_CONNECTIONS, self._admits)

    def close(self) -> None:
        self._listener.close()

    def _admits(self, connection: socket.socket) -> bool:
        """The token guards the port too, but an address shows in `ps` while a browser starts with it."""
        if (user := peers.user_of(connection)) is None or user in self.users:
            return True
        with suppress(OSError):
            connection.send(_OTHER_USER, socket.MSG_DONTWAIT)
        return False

    async def _serve(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await Exchanges(self.site, SocketStream(connection), self._streams, self.usage).serve()


def _listen(address: str) -> list[socket.socket]:
    """Browsers try ::1 first for a name under localhost, so another user who held it would get the token."""
    for _ in range(_TRIES):
        with ExitStack() as opened:
            sockets, port = [], 0
            try:
                for each in ("127.0.0.1", address, "::1"):
                    sockets.append(opened.enter_context(_bound(each, port)))
                    port = sockets[0].getsockname()[1]
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                if each != "::1" or error.errno not in _NO_IPV6:
                    raise SandboxError(f"Cannot listen at {each}: {error.strerror}.") from error
            opened.pop_all()
            return sockets
    raise SandboxError("No port is free on this machine's loopback. Try again.")


def _bound(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
