"""A kernel's five listening sockets.

The client binds them and hands them to each warden in turn. So no two kernels race for a port, a restart
keeps its ports, and a client that connects early simply waits. With CurveZMQ a relay serves these sockets,
and the wardens get private ones.
"""

import os
import socket
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from ..errors import SandboxError
from .curve import Keys, Relay, listen_privately
from .listener import Listener

PORT_NAMES = ("shell_port", "control_port", "stdin_port", "iopub_port", "hb_port")


class Endpoints:
    def __init__(self, transport: str, ip: str, ports: Mapping[str, int], keys: Keys | None = None) -> None:
        """A port of 0 is chosen here."""
        self._public: list[Listener] = []
        self._relay: Relay | None = None
        self.ports: dict[str, int] = {}
        self.keys = keys
        self._opened = ExitStack()
        bind, separator = (_bind_tcp, ":") if transport == "tcp" else (_bind_ipc, "-")
        try:
            for name in PORT_NAMES:
                listening = self._opened.enter_context(socket.socket(_family(transport, ip)))
                self.ports[name] = bind(listening, ip, ports[name])
                listening.listen(socket.SOMAXCONN)
                self._public.append(Listener(listening, f"{transport}://{ip}{separator}{self.ports[name]}"))
            # What a warden or a stand-in serves, without encryption.
            self.served = [listen_privately(self._opened) for _ in PORT_NAMES] if keys else self._public
        except OSError as error:
            self.close()
            raise SandboxError(f"The kernel cannot listen at {transport}://{ip}: {error}.") from error

    @property
    def listeners(self) -> list[socket.socket]:
        return [each.socket for each in self.served]

    def start_relay(self) -> None:
        """Call it once a warden or a stand-in serves. Until then clients keep their messages."""
        if self.keys and not self._relay:
            self._relay = Relay(self.keys, self._public, self.served, PORT_NAMES.index("iopub_port"))

    def stop_relay(self) -> None:
        if self._relay:
            self._relay.close()
            self._relay = None

    def close(self) -> None:
        self.stop_relay()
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
