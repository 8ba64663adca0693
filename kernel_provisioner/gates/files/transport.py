"""How requests arrive and replies leave: a mounted /dev/fuse, or a byte stream from a microVM.

Neither ever waits for the guest, so the gate answers the warden whatever the guest does.
"""

import errno
import mmap
import os
import select
import socket
from collections.abc import Callable
from pathlib import Path

from ...errors import GuestFault
from ...ipc import sockets
from . import wire

Answer = Callable[[memoryview], None]


class Disconnected(Exception):
    """The filesystem was unmounted, or the guest hung up."""


class Device:
    """A mounted /dev/fuse: each read is one request, and each write one reply."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._buffer = memoryview(mmap.mmap(-1, wire.MAX_REQUEST, mmap.MAP_PRIVATE))  # Untouched, it is free.

    def waits_for(self) -> tuple[int, int]:
        return self._fd, select.POLLIN

    def advance(self, answer: Answer) -> None:
        try:
            size = os.readv(self._fd, [self._buffer])
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ENOENT):  # The request was withdrawn.
                return
            raise Disconnected from error
        answer(self._buffer[:size])

    def send(self, header: bytes, body: wire.Body) -> None:
        try:
            os.writev(self._fd, [header, body])
        except FileNotFoundError:
            pass  # Nobody waits for this reply any more, or the node is forgotten.
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise

    def close(self) -> None:
        os.close(self._fd)


class Stream:
    """The one connection to a listener, carrying requests and replies back to back.

    No request is answered while a reply is unsent, so each direction holds about one message.
    A guest that ends the connection with ``HANG_UP`` may make one more, to a new listener at ``path``.
    ``on_connect`` is called for each connection. Notices that are sent while there is none are dropped.
    """

    def __init__(self, fd: int, path: str, on_connect: Callable[[], None]) -> None:
        self._socket = socket.socket(fileno=fd)
        self._path = path
        self._on_connect = on_connect
        self._connected = False
        self._received = bytearray()
        self._unsent = bytearray()

    def waits_for(self) -> tuple[int, int]:
        # A socket with room is ready at once, which brings us back to a request that is already here.
        return self._socket.fileno(), select.POLLOUT if self._unsent or self._whole() else select.POLLIN

    def advance(self, answer: Answer) -> None:
        try:
            if not self._connected:
                self._accept()
            elif not self._unsent and not self._whole():
                self._receive()
            if not self._unsent and (size := self._whole()):
                request = self._received[:size]
                del self._received[:size]
                if self._path and wire.HEADER_IN.unpack_from(request)[1] == wire.HANG_UP:
                    self._listen_again()
                else:
                    answer(memoryview(request))
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError as error:
            raise Disconnected from error

    def send(self, header: bytes, body: wire.Body) -> None:
        if self._connected:
            self._unsent += header
            self._unsent += body

    def close(self) -> None:
        self._socket.close()

    def _accept(self) -> None:
        with self._socket as listener:
            self._socket, _ = listener.accept()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, wire.MAX_REQUEST)
        self._connected = True
        self._on_connect()

    def _listen_again(self) -> None:
        try:
            listener = sockets.listen_again(Path(self._path))
        except OSError as error:
            raise Disconnected from error
        self._socket.close()
        self._socket, self._connected = listener, False
        self._received.clear()

    def _receive(self) -> None:
        if not (data := self._socket.recv(1 << 17)):
            raise Disconnected
        self._received += data

    def _whole(self) -> int:
        """The size of the first request if all of it is here, else 0."""
        if len(self._received) < 4:
            return 0
        size = int.from_bytes(self._received[:4], "little")
        if not wire.HEADER_IN.size <= size <= wire.MAX_REQUEST:
            raise GuestFault(f"a file request of {size} bytes, outside the limit of {wire.MAX_REQUEST}")
        return size if size <= len(self._received) else 0
