"""A kernel's five listening sockets.

The client binds them and hands them to each warden in turn. So no two kernels race for a port, a restart
keeps its ports, and a client that connects early simply waits.
"""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress

from ..errors import SandboxError

PORT_NAMES = ("shell_port", "control_port", "stdin_port", "iopub_port", "hb_port")


class Endpoints:
    def __init__(self, transport: str, ip: str, ports: Mapping[str, int]) -> None:
        """A port of 0 is chosen here."""
        self.listeners: list[socket.socket] = []
        self.ports: dict[str, int] = {}
        self._transport, self._ip = transport, ip
        try:
            for name in PORT_NAMES:
                bind = _bind_tcp if transport == "tcp" else _bind_ipc
                self.listeners.append(socket.socket(_family(transport, ip)))
                self.ports[name] = bind(self.listeners[-1], ip, ports[name])
                self.listeners[-1].listen(socket.SOMAXCONN)
        except OSError as error:
            self.close()
            raise SandboxError(f"The kernel cannot listen at {transport}://{ip}: {error}.") from error

    def url(self, name: str) -> str:
        """A listener's address, as ZeroMQ writes it."""
        return f"{self._transport}://{self._ip}{':' if self._transport == 'tcp' else '-'}{self.ports[name]}"

    def close(self) -> None:
        while self.listeners:
            self.listeners.pop().close()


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
