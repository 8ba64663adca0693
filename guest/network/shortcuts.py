"""Under gVisor, redirects connections to destinations that are known to answer straight to a listener.

That is several times faster than the device. The gate still judges each connection, but only after `connect`
has succeeded, so a refusal comes as a reset. A refusal, or any change of the rules, ends the shortcut.
"""

from __future__ import annotations

import socket
import struct
from functools import partial

from . import lingering, relay
from .host import Host
from .loop import READ, Loop

_MAX_SHORTCUTS = 32  # Each holds a listener. The oldest is evicted first.
_IPT_SO_SET_REPLACE = 64

Destination = tuple[bytes, int]


class Shortcuts:
    def __init__(self, loop: Loop, host: Host) -> None:
        self._loop, self._host = loop, host
        self._usable = lingering.IS_GVISOR
        # One listener for each destination: connection tracking could not tell apart two connections from
        # one port that were redirected to the same place.
        self._listeners: dict[Destination, socket.socket] = {}
        self._active: dict[Destination, str] = {}

    def set(self, address: bytes, port: int, name: str, answers: bool) -> None:
        destination = address, port
        wanted = name if answers else None
        if not self._usable or len(address) != 4 or self._active.get(destination) == wanted:
            return
        if not answers:
            del self._active[destination]
        else:
            self._listen(destination, name)
            self._active[destination] = name
        self._install()

    def clear(self) -> None:
        if self._active:
            self._active.clear()
            self._install()

    def close(self) -> None:
        self.clear()
        self._usable = False
        for listener in self._listeners.values():
            self._loop.forget(listener.fileno())
            listener.close()

    def _listen(self, destination: Destination, name: str) -> None:
        listener = self._listeners.pop(destination, None)
        if listener is None:
            if len(self._listeners) >= _MAX_SHORTCUTS:
                oldest = next(iter(self._listeners))
                self._active.pop(oldest, None)
                self._loop.forget(self._listeners[oldest].fileno())
                self._listeners.pop(oldest).close()
            listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
            listener.setblocking(False)
        self._listeners[destination] = listener
        self._loop.watch(listener.fileno(), READ, lambda: self._accept(destination, name))

    def _accept(self, destination: Destination, name: str) -> None:
        program, (address, port) = self._listeners[destination].accept()
        source, here = socket.inet_aton(address), self._listeners[destination].getsockname()
        theirs = source + destination[0] + struct.pack("!HH", port, destination[1])
        ours = socket.inet_aton(here[0]) + source + struct.pack("!HH", here[1], port)
        try:
            gate = self._host.open(op="connect", host=name, port=destination[1])
        except OSError:
            relay.abort(program)
            return
        refused = partial(self.set, *destination, name, False)
        relay.Relay(self._loop, program, gate, partial(lingering.note, theirs, ours), refused)

    def _install(self) -> None:
        redirects = [(*each, self._listeners[each].getsockname()[1]) for each in self._active]
        try:
            with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
                raw.setsockopt(socket.IPPROTO_IP, _IPT_SO_SET_REPLACE, _nat_table(redirects))
        except OSError:  # The device carries everything, more slowly.
            self._usable = False


def _nat_table(redirects: list[tuple[bytes, int, int]]) -> bytes:
    """A struct ipt_replace: `-t nat -A OUTPUT -p tcp --syn -d ADDRESS --dport PORT -j REDIRECT` for each."""
    accept = _entry(_extension(b"", struct.pack("i", -2)))
    rules = b""
    for address, port, to in redirects:
        match = _extension(b"tcp", struct.pack("4H4B", 0, 0xFFFF, port, port, 0, 0x12, 0x02, 0))
        target = _extension(b"REDIRECT", struct.pack("II8x", 1, 2) + struct.pack("!HH", to, to))
        rules += _entry(target, match, address)
    # The chains PREROUTING, INPUT, OUTPUT and POSTROUTING, then the entry that ends every table.
    entries = accept * 2 + rules + accept * 2 + _entry(_extension(b"ERROR", b"ERROR".ljust(30, b"\0")))
    step, output = len(accept), 2 * len(accept) + len(rules)
    starts, ends = (0, step, 0, 2 * step, output + step), (0, step, 0, output, output + step)
    sizes = 0b11011, len(redirects) + 5, len(entries)
    return struct.pack("32s3I5I5IIQ", b"nat", *sizes, *starts, *ends, 0, 0) + entries


def _entry(target: bytes, match: bytes = b"", address: bytes = b"") -> bytes:
    mask, protocol = (b"\xff" * 4, socket.IPPROTO_TCP) if address else (b"", 0)
    offsets = 112 + len(match), 112 + len(match) + len(target)
    return struct.pack("4x4s4x4s64xH6xHH20x", address, mask, protocol, *offsets) + match + target


def _extension(name: bytes, data: bytes) -> bytes:
    data += bytes(-len(data) % 8)
    return struct.pack("H29sx", 32 + len(data), name) + data
