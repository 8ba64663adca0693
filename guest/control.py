"""The agent's end of the control stream, which carries length-prefixed JSON."""

from __future__ import annotations

import json
import socket
import struct
import threading
from typing import Callable

from .machine import Message

_LENGTH = struct.Struct("!I")


class Control:
    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        with self._sending:
            self._stream.sendall(_LENGTH.pack(len(body)) + body)

    def reconnect(self, dial: Callable[[], socket.socket | None]) -> bool:
        """Go on with the stream that ``dial`` gives, if any. Other threads' messages wait for it."""
        with self._sending:
            stream = dial()
            self._stream = stream or self._stream
        return stream is not None

    def receive(self) -> Message:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        message: Message = json.loads(self._read(length))
        return message

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            chunk = self._stream.recv(count - len(data))
            if not chunk:
                raise EOFError("the host closed the control stream")
            data += chunk
        return data
