"""Carries bytes between the kernel's sockets and the host's ports."""

from __future__ import annotations

import socket
import threading
from contextlib import suppress

_CHUNK = 1 << 18


def relay(one: socket.socket, other: socket.socket) -> threading.Thread:
    """Copy both ways. Returns the thread that copies from ``one``, which ends when ``one`` has no more."""
    threading.Thread(target=_copy, args=(other, one), daemon=True).start()
    outward = threading.Thread(target=_copy, args=(one, other), daemon=True)
    outward.start()
    return outward


def _copy(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(_CHUNK))
    with suppress(OSError):
        while count := source.recv_into(buffer):
            sink.sendall(buffer[:count])
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
