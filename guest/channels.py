"""Joins the kernel's four channels to the host's ports."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress

from . import linux
from .machine import PORTS, Machine

_NAMES = ("shell", "control", "stdin", "iopub")  # Their places here, from 1, are their ports in the kernel.
_SHOWN = "/run/ports"
_CHUNK = 1 << 18
_DRAIN = 1.0  # Seconds to wait for a dead kernel's last messages to reach the host.


class Channels:
    """Where the ports are Unix sockets the kernel dials them itself, and sees them only until the claim.

    Elsewhere we relay between them and the sockets that the kernel has in ``folder``.
    """

    def __init__(self, machine: Machine, folder: str) -> None:
        self._machine = machine
        self._folder = folder
        self._relays: list[threading.Thread] = []

    def show(self) -> dict[int, str]:
        """Returns what the kernel is to dial for each of its own ports."""
        if not self._machine.ports:
            return {}
        os.mkdir(_SHOWN)
        linux.mount(self._machine.ports, _SHOWN, flags=linux.MS_BIND)
        return {number: f"ipc://{_SHOWN}/host_{PORTS[name]}" for number, name in enumerate(_NAMES, 1)}

    def hide(self) -> None:
        if self._machine.ports:
            linux.unmount(_SHOWN)

    def connect(self) -> None:
        self._relays = []
        for number, name in () if self._machine.ports else enumerate(_NAMES, 1):
            inside, outside = socket.socket(socket.AF_UNIX), self._machine.dial(PORTS[name])
            inside.connect(f"{self._folder}/channel-{number}")
            _begin_copy(outside, inside)
            self._relays.append(_begin_copy(inside, outside))

    def drain(self) -> None:
        deadline = time.monotonic() + _DRAIN
        for thread in self._relays:
            thread.join(max(0.0, deadline - time.monotonic()))


def _begin_copy(source: socket.socket, sink: socket.socket) -> threading.Thread:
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
