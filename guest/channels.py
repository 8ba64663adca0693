"""Connects the kernel's four channels to the host's ports."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress

from . import linux
from .machine import PORTS, Machine

_NAMES = ("shell", "control", "stdin", "iopub")  # The kernel's ports are 1 to 4, in this order.
_EXPOSED_PORTS = "/run/ports"
_CHUNK = 1 << 18
_DRAIN = 1.0  # Seconds to wait for a dead kernel's last messages to reach the host.


class Channels:
    """If the host's ports are Unix sockets, the kernel dials them itself. It sees them only while it dials.

    Otherwise the agent relays between the host's ports and the kernel's sockets in ``folder``.
    """

    def __init__(self, machine: Machine, folder: str) -> None:
        self._machine = machine
        self._folder = folder
        self._relays: list[threading.Thread] = []

    def show(self) -> dict[int, str]:
        """Make the host's ports visible to the kernel, and return the address to dial for each channel."""
        if not self._machine.ports:
            return {}
        os.makedirs(_EXPOSED_PORTS, exist_ok=True)
        linux.mount(self._machine.ports, _EXPOSED_PORTS, flags=linux.MS_BIND)
        return {number: f"ipc://{_EXPOSED_PORTS}/host_{PORTS[name]}" for number, name in enumerate(_NAMES, 1)}

    def hide(self) -> None:
        if self._machine.ports and os.listdir(_EXPOSED_PORTS):
            linux.unmount(_EXPOSED_PORTS)

    def connect(self) -> None:
        self._relays = []
        for number, name in () if self._machine.ports else enumerate(_NAMES, 1):
            inside, outside = socket.socket(socket.AF_UNIX), self._machine.dial(PORTS[name])
            inside.connect(f"{self._folder}/channel-{number}")
            _start_relay(outside, inside)
            self._relays.append(_start_relay(inside, outside))

    def drain(self) -> None:
        deadline = time.monotonic() + _DRAIN
        for thread in self._relays:
            thread.join(max(0.0, deadline - time.monotonic()))


def _start_relay(source: socket.socket, sink: socket.socket) -> threading.Thread:
    def copy() -> None:
        buffer = memoryview(bytearray(_CHUNK))
        with suppress(OSError):
            while count := source.recv_into(buffer):
                sink.sendall(buffer[:count])
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    return thread
