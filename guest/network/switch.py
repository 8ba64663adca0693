"""Handles each packet that reaches the device.

A program's SYN is held while the gate decides. If the gate connects, the connection's packets are from then
on rewritten and handed back, so that they arrive at our listener from a port that stands for that connection.
The guest's own TCP does the rest. Everything but TCP is reported to the gate and refused.
"""

from __future__ import annotations

import os
import socket
import struct
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from itertools import cycle

from . import lingering, packets, relay
from .device import ADDRESSES, Device
from .host import Host
from .loop import READ, Loop
from .resolver import Names
from .shortcuts import Shortcuts

_BATCH = 64  # Packets read in one turn of the loop, so that the relays are not starved.
_MAX_HELD = 1024  # Beyond this a SYN is dropped, and TCP sends it again.
_MAX_FINISHED = 4096  # Closed connections whose last packets are still rewritten.
_HANDSHAKE = 10  # Seconds after which a program that never finished connecting is given up.


class Switch:
    def __init__(self, loop: Loop, host: Host, device: Device, names: Names, shortcuts: Shortcuts) -> None:
        self._loop, self._host, self._device = loop, host, device
        self._names, self._shortcuts = names, shortcuts
        self._buffer = memoryview(bytearray(1 << 16))
        self._ports = cycle(range(1024, 65536))
        # A connection is known by the ends of its program's packets, and its twin by their rewritten ends.
        self._held: dict[bytes, bytes] = {}
        self._twins: dict[bytes, bytes] = {}
        self._rewrites: dict[bytes, packets.Rewrite] = {}
        self._unaccepted: dict[bytes, tuple[bytes, socket.socket, float]] = {}
        self._finished: OrderedDict[bytes, None] = OrderedDict()
        self._listening: dict[int, tuple[bytes, bytes]] = {}
        self._is_refusing = False
        self._listeners: list[socket.socket] = []
        for family in device.families:
            own, peer = ADDRESSES[family]
            listener = socket.create_server((own, 0), family=family, backlog=_MAX_HELD)
            listener.setblocking(False)
            self._listeners.append(listener)
            addresses = socket.inet_pton(family, peer) + socket.inet_pton(family, own)
            self._listening[len(addresses) // 2] = addresses, struct.pack("!H", listener.getsockname()[1])
            loop.watch(listener.fileno(), READ, partial(self._accept, listener))
        loop.watch(device.fd, READ, self._read)

    @property
    def connecting(self) -> int:
        return len(self._held) + len(self._unaccepted)

    def refuse_all(self) -> None:
        """Every relay is closed. From now on, each packet is answered with a reset."""
        self._is_refusing = True
        for data in self._held.values():
            if packet := packets.parse(data):
                self._inject(packets.reset(packet))
        for listener in self._listeners:
            self._loop.forget(listener.fileno())
            listener.close()
        self._rewrites.clear()
        self._finished.clear()

    def close(self) -> None:
        self._device.close()

    def _read(self) -> None:
        for _ in range(_BATCH):
            data = self._buffer[: os.readv(self._device.fd, [self._buffer])]
            ends = packets.ends_of(data)
            if ends in self._finished and data[33 if len(ends) == 12 else 53] == packets.SYN:
                self._drop(ends)
            if ends in self._rewrites:
                self._rewrites[ends].apply(data)
                self._inject(data)
            else:
                self._unknown(bytes(data), plain=bool(ends))

    def _inject(self, data: bytes | memoryview) -> None:
        with suppress(OSError):  # A lost packet, which TCP sends again.
            self._device.inject(data)

    def _unknown(self, data: bytes, plain: bool) -> None:
        packet = packets.parse(data)
        if packet is None or len(packet.source) not in self._listening:
            return
        host = self._names.host_of(packet.destination)
        if packet.protocol != packets.TCP:
            self._host.ask(op="packet", protocol=packet.protocol, host=host, port=packet.port)
            self._inject(packets.unreachable(packet, data))
        elif plain and not self._is_refusing and packet.payload[13] & 0x17 == packets.SYN:
            self._hold(packet, data, host)
        elif not packet.payload[13] & packets.RST:
            self._inject(packets.reset(packet))

    def _hold(self, packet: packets.Packet, data: bytes, host: str) -> None:
        self._give_up_stale()
        if packet.ends in self._held:
            self._held[packet.ends] = data
            return
        if len(self._held) >= _MAX_HELD:
            return
        try:
            gate = self._host.open(op="connect", host=host, port=packet.port)
        except OSError:
            self._inject(packets.reset(packet))
            return

        def answered(connected: bytes) -> None:
            latest = self._held.pop(packet.ends)
            if connected and not self._is_refusing:
                self._admit(packet.ends, latest, gate)
                self._shortcuts.set(packet.destination, packet.port, host, connected == b"+")
            else:
                self._inject(packets.reset(packets.parse(latest) or packet))

        self._held[packet.ends] = data
        relay.connect(self._loop, gate, answered)

    def _admit(self, ends: bytes, syn: bytes, gate: socket.socket) -> None:
        addresses, port = self._listening[(len(ends) - 4) // 2]
        twins = (addresses + struct.pack("!H", each) + port for each in self._ports)
        twin = next(each for each in twins if packets.flipped(each) not in self._rewrites)
        self._twins[ends] = twin
        self._rewrites[ends] = packets.Rewrite(ends, twin)
        self._rewrites[packets.flipped(twin)] = packets.Rewrite(packets.flipped(twin), packets.flipped(ends))
        self._unaccepted[twin] = ends, gate, time.monotonic()
        data = memoryview(bytearray(syn))
        self._rewrites[ends].apply(data)
        self._inject(data)

    def _accept(self, listener: socket.socket) -> None:
        program, peer = listener.accept()
        source = socket.inet_pton(listener.family, peer[0])
        addresses, port = self._listening[len(source)]
        twin = source + addresses[len(source) :] + struct.pack("!H", peer[1]) + port
        if twin in self._unaccepted:
            ends, gate, _ = self._unaccepted.pop(twin)
            relay.Relay(self._loop, program, gate, partial(self._finish, ends))
        else:
            relay.abort(program)

    def _give_up_stale(self) -> None:
        for twin, (ends, gate, since) in list(self._unaccepted.items()):
            if time.monotonic() - since > _HANDSHAKE:
                del self._unaccepted[twin]
                gate.close()
                self._drop(ends)

    def _finish(self, ends: bytes) -> None:
        lingering.note(ends, packets.flipped(self._twins[ends]))
        self._finished[ends] = None
        if len(self._finished) > _MAX_FINISHED:
            self._drop(next(iter(self._finished)))

    def _drop(self, ends: bytes) -> None:
        self._finished.pop(ends, None)
        del self._rewrites[ends], self._rewrites[packets.flipped(self._twins.pop(ends))]
