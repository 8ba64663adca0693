"""Makes the device that the default routes lead to: TUN, or a veth pair on a kernel that has no TUN."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

NAME = "gate"
MTU = 65520  # Python handles every packet, so packets are as large as IP allows.

# The guest's own address, and the one that its connections seem to come from once they are redirected.
ADDRESSES = {
    socket.AF_INET: ("198.18.0.1", "198.18.0.2"),
    socket.AF_INET6: ("2001:2::1", "2001:2::2"),
}

_RTM_NEWLINK, _RTM_NEWADDR, _RTM_NEWROUTE = 16, 20, 24
_REQUEST_AND_ACK, _CREATE = 0x5, 0x400
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_MTU, _IFLA_TXQLEN, _IFLA_LINKINFO = 1, 3, 4, 13, 18
_IFF_UP, _IFF_NOARP = 0x1, 0x80
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_SIOCETHTOOL, _ETHTOOL_STXCSUM = 0x8946, 0x17
_SO_RCVBUFFORCE = 33
_QUEUE_PACKETS = 4096  # TCP recovers from a full queue, but slowly.
_QUEUE_BYTES = 16 << 20


class Device(NamedTuple):
    fd: int  # Each read gives one IP packet.
    inject: Callable[..., object]  # Hands the guest one IP packet.
    families: list[socket.AddressFamily]
    close: Callable[[], None] = lambda: None  # Removes a TUN device, which gVisor cannot save.


def create() -> Device:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        _request(netlink, _RTM_NEWLINK, _link(socket.if_nametoindex("lo"), _IFF_UP))
        try:
            fd, inject = _tun()
            close: Callable[[], None] = partial(os.close, fd)
        except OSError as no_tun:
            try:
                (fd, inject), close = _veth(netlink), lambda: None
            except OSError as error:
                raise OSError(f"the guest's network needs TUN ({no_tun}) or veth ({error})") from None
        index = socket.if_nametoindex(NAME)
        sizes = _attribute(_IFLA_MTU, _u32(MTU)) + _attribute(_IFLA_TXQLEN, _u32(_QUEUE_PACKETS))
        _request(netlink, _RTM_NEWLINK, _link(index, _IFF_UP) + sizes)
        _route(netlink, index, socket.AF_INET)
        try:
            _route(netlink, index, socket.AF_INET6)
        except OSError:  # A kernel without IPv6. Names still reach IPv6 hosts: the host dials them.
            return Device(fd, inject, [socket.AF_INET], close)
        return Device(fd, inject, [socket.AF_INET, socket.AF_INET6], close)


def _tun() -> tuple[int, Callable[..., object]]:
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    try:
        fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", NAME.encode(), _TUN_WITHOUT_HEADER))
    except OSError:
        os.close(fd)
        raise
    return fd, lambda packet: os.write(fd, packet)


def _veth(netlink: socket.socket) -> tuple[int, Callable[..., object]]:
    """The far end of the pair has no address, and a packet socket there sees all that the guest sends."""
    far, hardware = f"{NAME}-end", b"\x02\0\0\0\0\x01"
    peer = _link(0, _IFF_NOARP) + _name(far) + _attribute(_IFLA_MTU, _u32(MTU))
    kind = _attribute(1, b"veth") + _attribute(2, _attribute(1, peer))
    near = _name(NAME) + _attribute(_IFLA_ADDRESS, hardware) + _attribute(_IFLA_LINKINFO, kind)
    _request(netlink, _RTM_NEWLINK, _link(0, _IFF_NOARP) + near, _CREATE)
    _request(netlink, _RTM_NEWLINK, _link(socket.if_nametoindex(far), _IFF_UP))

    packets = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        packets.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _QUEUE_BYTES)
    except PermissionError:  # In a user namespace, the host's maximum applies.
        packets.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE_BYTES)
    packets.bind((far, 0x0003))
    # With offload, packets would arrive without checksums.
    command = ctypes.create_string_buffer(struct.pack("II", _ETHTOOL_STXCSUM, 0))
    fcntl.ioctl(packets, _SIOCETHTOOL, struct.pack("16sP16x", NAME.encode(), ctypes.addressof(command)))
    kinds = {4: (far, 0x0800, 0, 0, hardware), 6: (far, 0x86DD, 0, 0, hardware)}
    return packets.fileno(), lambda packet: packets.sendto(packet, kinds[packet[0] >> 4])


def _route(netlink: socket.socket, index: int, family: socket.AddressFamily) -> None:
    own = socket.inet_pton(family, ADDRESSES[family][0])
    # struct ifaddrmsg with IFA_F_NODAD, then IFA_LOCAL.
    address = struct.pack("4BI", family, 8 * len(own), 0x02, 0, index) + _attribute(2, own)
    _request(netlink, _RTM_NEWADDR, address, _CREATE)
    # struct rtmsg for the main table, then RTA_DST and RTA_OIF.
    route = struct.pack("8BI", family, 0, 0, 0, 254, 3, 0, 1, 0)
    _request(
        netlink, _RTM_NEWROUTE, route + _attribute(1, bytes(len(own))) + _attribute(4, _u32(index)), _CREATE
    )


def _request(netlink: socket.socket, kind: int, body: bytes, flags: int = 0) -> None:
    netlink.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST_AND_ACK | flags, 0, 0) + body)
    (code,) = struct.unpack_from("i", netlink.recv(4096), 16)
    if code not in (0, -errno.EEXIST):
        raise OSError(-code, f"netlink request {kind}: {os.strerror(-code)}")


def _link(index: int, flags: int) -> bytes:
    return struct.pack("BxHiII", 0, 0, index, flags, flags)


def _name(name: str) -> bytes:
    return _attribute(_IFLA_IFNAME, name.encode() + b"\0")


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _u32(value: int) -> bytes:
    return struct.pack("I", value)
