"""A listening socket that several servers use in turn."""

import os
import socket
from typing import NamedTuple

import zmq


class Listener(NamedTuple):
    socket: socket.socket
    url: str  # As ZeroMQ writes it.

    def lend_to(self, server: "zmq.Socket[bytes]") -> None:
        """Have libzmq accept the connections, until ``server`` is closed."""
        self.socket.setblocking(False)
        server.setsockopt(zmq.USE_FD, os.dup(self.socket.fileno()))
        server.bind(self.url)  # With USE_FD this binds nothing, and only names the transport.
