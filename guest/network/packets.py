"""Reading, rewriting and refusing IP packets. No I/O.

An Internet checksum is a sum modulo 0xFFFF, and so is a big-endian number of any even length.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

TCP, UDP, ICMP, ICMPV6 = 6, 17, 1, 58
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10


class Packet(NamedTuple):
    protocol: int
    source: bytes
    destination: bytes
    payload: bytes

    @property
    def port(self) -> int:
        """The destination port, or 0 for a protocol without ports."""
        return int.from_bytes(self.payload[2:4], "big") if self.protocol in (TCP, UDP) else 0

    @property
    def ends(self) -> bytes:
        """Both addresses and both ports, as they lie in a packet. They identify a connection."""
        return self.source + self.destination + self.payload[:4]


def parse(data: bytes) -> Packet | None:
    """Return None if no answer is needed: for a broken packet, a later fragment or IPv6 control multicast."""
    if len(data) >= 20 and data[0] >> 4 == 4 and not int.from_bytes(data[6:8], "big") & 0x1FFF:
        packet = Packet(data[9], data[12:16], data[16:20], data[4 * (data[0] & 15) :])
    elif len(data) >= 40 and data[0] >> 4 == 6 and (data[24] != 0xFF or data[6] == UDP):
        packet = Packet(data[6], data[8:24], data[24:40], data[40:])
    else:
        return None
    return packet if len(packet.payload) >= (20 if packet.protocol == TCP else 8) else None


def ends_of(data: memoryview) -> bytes:
    """`Packet.ends` of a plain TCP packet, quickly; empty for any other."""
    if len(data) >= 40 and data[0] == 0x45 and data[9] == TCP:
        return bytes(data[12:24])
    if len(data) >= 60 and data[0] >> 4 == 6 and data[6] == TCP:
        return bytes(data[8:44])
    return b""


def flipped(ends: bytes) -> bytes:
    """The ends of a packet that travels the other way."""
    size = (len(ends) - 4) // 2
    return ends[size:-4] + ends[:size] + ends[-2:] + ends[-4:-2]


class Rewrite:
    """Replaces a packet's addresses and ports, and updates its checksums without reading the data."""

    def __init__(self, old: bytes, new: bytes) -> None:
        self._new = new
        self._start = 12 if len(new) == 12 else 8
        self._changes = [(self._start + len(new) + 12, _sum(old) - _sum(new))]
        if len(new) == 12:
            self._changes.append((10, _sum(old[:8]) - _sum(new[:8])))

    def apply(self, data: memoryview) -> None:
        data[self._start : self._start + len(self._new)] = self._new
        for at, change in self._changes:
            struct.pack_into("!H", data, at, ((data[at] << 8 | data[at + 1]) + change) % 0xFFFF)


def reset(packet: Packet) -> bytes:
    """The answer of a closed port to a TCP packet."""
    source, destination, sequence, acknowledged, _, flags = struct.unpack_from("!HHIIBB", packet.payload)
    numbers = (acknowledged, 0, 0x50, RST) if flags & ACK else (0, (sequence + 1) % 2**32, 0x50, RST | ACK)
    return _answer(packet, TCP, struct.pack("!HHIIBB6x", destination, source, *numbers), 16)


def probe(ends: bytes, sequence: int) -> bytes:
    """A SYN to the IPv4 socket that sends packets with these ends. With its FIN, no listener accepts it."""
    header = flipped(ends)[-4:] + struct.pack("!IIBB6x", sequence, 0, 0x50, SYN | FIN)
    return _answer(Packet(TCP, ends[:4], ends[4:8], b""), TCP, header, 16)


def unreachable(packet: Packet, data: bytes) -> bytes:
    """The ICMP error for ``data``: "port unreachable" for UDP, else "administratively prohibited"."""
    if len(packet.source) == 4:
        return _answer(
            packet, ICMP, bytes([3, 3 if packet.protocol == UDP else 13, *bytes(6)]) + data[:128], 2
        )
    return _answer(packet, ICMPV6, bytes([1, 4 if packet.protocol == UDP else 1, *bytes(6)]) + data[:128], 2)


def _answer(packet: Packet, protocol: int, payload: bytes, checksum_at: int) -> bytes:
    addresses = packet.destination + packet.source
    pseudo_header = b"" if protocol == ICMP else addresses + struct.pack("!HH", protocol, len(payload))
    payload = payload[:checksum_at] + _checksum(pseudo_header + payload) + payload[checksum_at + 2 :]
    if len(packet.source) == 16:
        return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + addresses + payload
    head = struct.pack("!BxH4xBB", 0x45, 20 + len(payload), 64, protocol)
    return head + _checksum(head + addresses) + addresses + payload


def _sum(data: bytes) -> int:
    return int.from_bytes(data + bytes(len(data) % 2), "big") % 0xFFFF


def _checksum(data: bytes) -> bytes:
    return struct.pack("!H", -_sum(data) % 0xFFFF)
