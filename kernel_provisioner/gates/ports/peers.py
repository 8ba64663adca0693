"""Asks Linux which user is at the other end of a loopback connection."""

import socket
import struct

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_OWNER = 16 + 64  # Where the uid and the inode are: after struct nlmsghdr, in struct inet_diag_msg.

NOBODY = -1


def user_of(connection: socket.socket) -> int | None:
    """The peer's uid, or NOBODY if it has closed its socket. None if Linux does not say.

    That is so where it lacks the tcp_diag module, and in WSL for a peer that runs on Windows.
    """
    try:
        ours, theirs = connection.getsockname(), connection.getpeername()
    except OSError:
        return NOBODY
    addresses = (socket.inet_pton(connection.family, each[0]) for each in (theirs, ours))
    # struct inet_diag_req_v2, which names the peer's socket by its two ends.
    query = struct.pack("=BBxxI", connection.family, socket.IPPROTO_TCP, _ANY)
    query += struct.pack("!HH16s16sIII", theirs[1], ours[1], *addresses, 0, _ANY, _ANY)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
            netlink.send(struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
            answer = netlink.recv(4096, socket.MSG_DONTWAIT)
        (kind,), (uid, inode) = struct.unpack_from("=H", answer, 4), struct.unpack_from("=II", answer, _OWNER)
    except (OSError, struct.error):
        return None
    if kind != _SOCK_DIAG_BY_FAMILY:
        return None
    return int(uid) if inode else NOBODY  # A closed socket is said to be root's.
