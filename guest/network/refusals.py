"""Tells the gate of each connection to a closed port of 127.0.0.1, so that a note can point at the host.

Such a connection never reaches the device, and its program may be anything. What shows it is TCP's answer: a
reset with the sequence number 0, which a raw socket sees.
"""

from __future__ import annotations

import ctypes
import socket
import struct
import threading
from contextlib import suppress

from .host import Host
from .loop import READ, Loop

_LOOPBACK = "127.0.0.1", 0
_RESET_AND_ACK = 0x14
_SO_ATTACH_FILTER = 26
_BUFFER = 1 << 15  # Bytes. A packet that finds the buffer full is dropped before it is copied.
_BATCH = 64  # After this many packets the socket rests, so that busy local servers are not slowed.
_REST = 0.25  # Seconds.


def refused_port(packet: bytes) -> int | None:
    """The closed port, if this IPv4 packet refuses a connection."""
    start = (packet[0] & 0x0F) * 4 if packet else 0
    if len(packet) < start + 14:
        return None
    port, sequence, flags = struct.unpack_from("!H2xI5xB", packet, start)
    return int(port) if flags == _RESET_AND_ACK and sequence == 0 else None


class Refusals:
    def __init__(self, loop: Loop, host: Host) -> None:
        self._loop, self._host = loop, host
        self._count = 0
        self._timer: threading.Timer | None = None
        with suppress(OSError):  # Then there are no such notes.
            self._socket = socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP)
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER)
            self._socket.bind(_LOOPBACK)
            self._socket.connect(_LOOPBACK)
            with suppress(OSError):  # gVisor has no filters.
                _keep_only_resets(self._socket)
            self._watch()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if hasattr(self, "_socket"):
            self._socket.close()

    def _watch(self) -> None:
        self._loop.watch(self._socket.fileno(), READ, self._read)

    def _read(self) -> None:
        while self._count < _BATCH:
            port = refused_port(self._socket.recv(128))
            self._count += 1
            if port:
                self._host.ask(op="refused", port=port)
        self._count = 0
        self._loop.forget(self._socket.fileno())
        self._timer = threading.Timer(_REST, self._watch)
        self._timer.daemon = True
        self._timer.start()


def _keep_only_resets(raw: socket.socket) -> None:
    """Classic BPF: load TCP's flags, which follow the IP header, and keep only a reset."""
    steps = (
        (0xB1, 0, 0, 0),
        (0x50, 0, 0, 13),
        (0x15, 0, 1, _RESET_AND_ACK),
        (0x06, 0, 0, 128),
        (0x06, 0, 0, 0),
    )
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    raw.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(program))
    )
