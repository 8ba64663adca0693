"""Ends what is left of closed connections, because gVisor cannot save a socket that is routed to the device.

Such a socket lingers for a minute after its program has closed it. It ignores a reset, but it gives way to a
new SYN if something listens on its port. An IPv6-only listener counts, and may share the port with it. In any
other state a socket answers that SYN, and is reset because its other end has gone.
"""

from __future__ import annotations

import os
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from . import packets
from .device import ADDRESSES

IS_GVISOR = "Sun Jan 10 15:06:54 PST 2016" in os.uname().version

_LINGER = 130.0  # Seconds: FIN-WAIT-2 and then TIME-WAIT, with some slack.
_BATCH = 128
_CLOSED, _TIME_WAIT, _LISTEN = "07", "06", "0A"

_recent: deque[tuple[float, bytes]] = deque(maxlen=1 << 16)


class Socket(NamedTuple):
    protocol: str
    ends: bytes  # Of the packets that it sends.
    state: str

    @property
    def port(self) -> int:
        return int.from_bytes(self.ends[-4:-2], "big")


def note(*sockets: bytes) -> None:
    """A connection has ended. Its two sockets sent packets with these ends."""
    if IS_GVISOR:
        _recent.extend((time.monotonic(), ends) for ends in sockets if len(ends) == 12)


def on_device() -> Iterator[Socket]:
    """The sockets that processes have open at the device's address."""
    for name in ("tcp", "udp", "tcp6", "udp6") if IS_GVISOR else ():
        own = [socket.inet_pton(family, addresses[0]) for family, addresses in ADDRESSES.items()]
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as file:
            for fields in map(str.split, file.readlines()[1:]):
                (local, port), (remote, remote_port) = _address(fields[1]), _address(fields[2])
                if local in own and (name.startswith("udp") or fields[3] != _CLOSED):
                    yield Socket(name[:3].upper(), local + remote + port + remote_port, fields[3])


def _address(text: str) -> tuple[bytes, bytes]:
    address, _, port = text.partition(":")
    words = struct.unpack(f"!{len(address) // 8}I", bytes.fromhex(address))  # Each is printed as a number.
    packed = struct.pack(f"={len(words)}I", *words)
    return packed.removeprefix(bytes(10) + b"\xff\xff"), bytes.fromhex(port)


def connections() -> int:
    """How many connections programs could still read from."""
    twins = [socket.inet_pton(family, addresses[1]) for family, addresses in ADDRESSES.items()]
    return sum(
        each.protocol == "TCP"
        and each.state not in (_TIME_WAIT, _LISTEN)
        and packets.flipped(each.ends)[: len(each.ends) // 2 - 2] not in twins
        for each in on_device()
    )


def end_all(settle: Callable[[], None]) -> None:
    """Every relay is closed. ``settle`` serves the device until it is quiet."""
    since = time.monotonic() - _LINGER
    found = {ends for when, ends in _recent if when > since}
    found |= {each.ends for each in on_device() if each.protocol == "TCP" and each.state != _LISTEN}
    sockets = [ends for ends in found if len(ends) == 12]
    for start in range(0, len(sockets), _BATCH):
        batch = sockets[start : start + _BATCH]
        with ExitStack() as stack:
            raw = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW))
            for port in {int.from_bytes(ends[8:10], "big") for ends in batch}:
                with suppress(OSError):  # Something listens there already.
                    stack.enter_context(socket.create_server(("::", port), family=socket.AF_INET6))
            for ends in batch:
                for third in range(3):  # One of these is ahead of the socket's own sequence number.
                    with suppress(OSError):
                        raw.sendto(packets.probe(ends, (third << 32) // 3), (socket.inet_ntoa(ends[:4]), 0))
            settle()
    _recent.clear()
