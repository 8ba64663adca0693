"""Asks Linux which user is at the other end of a loopback connection."""

import errno
import os
import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_UNSUPPORTED = (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.EPERM, errno.EACCES)
_LOOPBACK_INTERFACE = 1
_ANY = 0xFFFFFFFF
_OWNER = 16 + 64  # Where the uid and the inode are: after struct nlmsghdr, in struct inet_diag_msg.

NOBODY = -1


def user_of(connection: socket.socket) -> int | None:
    """The peer's uid, or NOBODY if its socket is closed or cannot be found.

    It is None where that says nothing against the peer: on a Linux that lacks the tcp_diag module, and in
    WSL, where the peer may run on Windows.
    """
    try:
        ours, theirs = connection.getsockname(), connection.getpeername()
    except OSError:
        return NOBODY
    try:
        if (user := _owner(connection.family, theirs, ours)) is not None:
            return user
        if "microsoft" in os.uname().release.lower():
            return None
        knows_ours = _owner(connection.family, ours, theirs) is not None
        connection.getpeername()  # A peer's reset would have taken both ends out of Linux's table.
    except OSError as error:
        return None if error.errno in _UNSUPPORTED else NOBODY
    return NOBODY if knows_ours else None


def _owner(family: int, local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    addresses = (socket.inet_pton(family, each[0]) for each in (local, remote))
    # struct inet_diag_req_v2, which names a socket by its two ends.
    query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
    query += struct.pack("!HH16s16s", local[1], remote[1], *addresses)
    query += struct.pack("=III", _LOOPBACK_INTERFACE, _ANY, _ANY)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
        answer = netlink.recv(4096, socket.MSG_DONTWAIT)
    if struct.unpack_from("=H", answer, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = struct.unpack_from("=II", answer, _OWNER)
    return int(uid) if inode else NOBODY  # A closed socket is said to be root's.
