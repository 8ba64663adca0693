"""The shares: a FUSE mount whose requests travel to the files gate on the host."""

from __future__ import annotations

import errno
import os
import socket
import struct
import threading
from contextlib import suppress

from .. import linux
from ..machine import PRIVATE, SHARES
from .system import MS_NOSUID_NODEV, read, wait_until

OPTIONS = "rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
HANG_UP = struct.pack("<II32x", 40, 1 << 16)  # A request of our own, which the gate's wire.py also has.
_CONNECTIONS = f"{PRIVATE}/fuse"
_MAX_MESSAGE = (1 << 20) + 8192  # The gate's largest read or write, with its headers.
_PR_SET_IO_FLUSHER = 57
_HEADER = struct.Struct("<IiQ")  # The length, a request's opcode or a reply's error, and the request's id.
_RELEASEDIR, _IOCTL = 29, 39
_ALWAYS = {_RELEASEDIR: 0, _IOCTL: errno.ENOSYS}


class Relay:
    """Mounts the shares. Their requests wait in the device whenever the gate is not connected."""

    def __init__(self) -> None:
        self._device = os.open("/dev/fuse", os.O_RDWR)
        os.mkdir(SHARES)
        linux.mount("shares", SHARES, "fuse", MS_NOSUID_NODEV, f"fd={self._device},{OPTIONS}")
        os.mkdir(_CONNECTIONS)
        linux.mount("fusectl", _CONNECTIONS, "fusectl", MS_NOSUID_NODEV)
        (name,) = os.listdir(_CONNECTIONS)
        self._waiting = f"{_CONNECTIONS}/{name}/waiting"
        self._sending = threading.Lock()
        self._sending.acquire()
        threading.Thread(target=self._carry_requests, daemon=True).start()

    def connect(self, gate: socket.socket) -> None:
        self._gate = gate
        self._replies = threading.Thread(target=_carry_replies, args=(self._device, gate), daemon=True)
        self._replies.start()
        self._sending.release()

    def catch_up(self) -> None:
        """Wait until Linux has taken the notices that the gate sent first. A reply comes behind them."""
        os.statvfs(SHARES)

    def hang_up(self) -> None:
        """End the connection with no request under way. No other process may be running."""
        # A remount writes changed pages back, and has Linux forget the names and pages that are not in use.
        linux.mount("", SHARES, flags=linux.MS_REMOUNT | MS_NOSUID_NODEV)
        self.catch_up()
        # A read that was left waiting would keep its page locked, and the gate's notices need that lock.
        wait_until(lambda: read(self._waiting) == "0", "a request for a shared file has not been answered")
        self._sending.acquire()
        with self._gate, suppress(OSError):
            self._gate.sendall(HANG_UP)
            self._replies.join()  # The gate closes its end once it listens again.

    def _carry_requests(self) -> None:
        buffer = _buffer()
        with suppress(ConnectionError):
            while True:
                with suppress(FileNotFoundError):  # The request was withdrawn.
                    request = buffer[: os.readv(self._device, [buffer])]
                    if reply := local_reply(request):
                        os.write(self._device, reply)
                    else:
                        with self._sending:
                            self._gate.sendall(request)


def _buffer() -> memoryview:
    # When memory is short, this thread must not be made to wait for the writes that it has to carry.
    linux.libc.prctl(_PR_SET_IO_FLUSHER, 1, 0, 0, 0)
    return memoryview(bytearray(_MAX_MESSAGE))


def local_reply(request: memoryview) -> bytes | None:
    """The reply to a request whose answer is always the same, and which Linux never stops sending.

    Python makes an ioctl on each file that it opens, to ask whether it is a terminal.
    """
    _, opcode, unique = _HEADER.unpack_from(request)
    if opcode in _ALWAYS:
        return _HEADER.pack(_HEADER.size, -_ALWAYS[opcode], unique)
    return None


def _carry_replies(device: int, gate: socket.socket) -> None:
    """The device takes one whole reply in each write. A reply starts with its length."""
    buffer = _buffer()
    with suppress(ConnectionError), gate.makefile("rb") as replies:
        while replies.readinto(buffer[:4]) == 4:
            size = int.from_bytes(buffer[:4], "little")
            replies.readinto(buffer[4:size])
            with suppress(OSError):  # The request was aborted, and Linux has already told its caller.
                os.write(device, buffer[:size])
