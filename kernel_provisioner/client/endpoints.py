"""A kernel's five listening sockets.

The client binds them and hands them to each warden in turn. So no two kernels race for a port, a restart
keeps its ports, and a client that connects early simply waits. With CurveZMQ a relay keeps these sockets,
and the wardens get its private ones.
"""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import zmq

from ..errors import SandboxError
from .curve import Keys, Relay
from .listener import Listener

PORT_NAMES = ("shell_port", "control_port", "stdin_port", "iopub_port", "hb_port")


class Endpoints:
    def __init__(self, transport: str, ip: str, ports: Mapping[str, int], keys: Keys | None = None) -> None:
        """A port of 0 is chosen here."""
        self.served: list[Listener] = []  # What a warden or a stand-in serves, without encryption.
        self.ports: dict[str, int] = {}
        self.keys = keys
        self._opened = ExitStack()
        bind, separator = (_bind_tcp, ":") if transport == "tcp" else (_bind_ipc, "-")
        try:
            for name in PORT_NAMES:
                listening = self._opened.enter_context(socket.socket(_family(transport, ip)))
                self.ports[name] = bind(listening, ip, ports[name])
                listening.listen(socket.SOMAXCONN)
                self.served.append(Listener(listening, f"{transport}://{ip}{separator}{self.ports[name]}"))
            if keys:
                relay = Relay(keys, self.served, PORT_NAMES.index("iopub_port"))
                self._opened.callback(relay.close)
                self.served = relay.private
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise SandboxError(f"The kernel cannot listen at {transport}://{ip}: {error}.") from error

    @property
    def listeners(self) -> list[socket.socket]:
        return [each.socket for each in self.served]

    def close(self) -> None:
        self._opened.close()


def _family(transport: str, ip: str) -> socket.AddressFamily:
    return socket.AF_UNIX if transport != "tcp" else socket.AF_INET6 if ":" in ip else socket.AF_INET


def _bind_tcp(listener: socket.socket, ip: str, port: int) -> int:
    if port:  # Its last connections may still be closing.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("" if ip == "*" else ip.strip("[]"), port))
    return int(listener.getsockname()[1])


def _bind_ipc(listener: socket.socket, ip: str, port: int) -> int:
    if port:
        with suppress(FileNotFoundError):
            os.unlink(f"{ip}-{port}")
    else:
        port = next(number for number in range(1, 1 << 16) if not os.path.lexists(f"{ip}-{number}"))
    listener.bind(f"{ip}-{port}")
    return port
