"""What the guest says to the gate. It dials, and sends a request: one JSON object on a line.

``{"op": "lookup", "name", "type"}``
    May this name be resolved? The answer is a line, ``{"allowed", "ports": [[port, listening]]}``.
``{"op": "packet", "protocol", "host", "port"}``
    The guest refused a packet that is not TCP. Answered with a line. More requests may follow these two.
``{"op": "refused", "port"}``
    Nothing listens on that port of the guest's own loopback, and a program tried it. Answered likewise.
``{"op": "watch", "generation"}``
    That configuration is in force. Answered with a line when there is another.
``{"op": "connect", "host", "port"}``
    Answered with ``+`` once upstream has accepted, else by closing. ``1`` in its place says that only this
    connection is allowed. Then data flows both ways in frames: four bytes of length, then that many bytes. An
    empty frame ends its direction; closing without one is a reset.
    (vsock has neither a half-close nor a reset to pass on.)
"""

from typing import Annotated

import msgspec

from .streams import CHUNK, SocketStream, Stream

MAX_REQUEST = 2048  # Holds the longest DNS name with every byte escaped.
MAX_FRAME = CHUNK

_Short = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Malformed(Exception):
    """The guest broke this protocol."""


class Lookup(msgspec.Struct, tag_field="op", tag="lookup"):
    name: str
    type: _Short


class Packet(msgspec.Struct, tag_field="op", tag="packet"):
    protocol: _Short
    host: str
    port: _Short


class Refused(msgspec.Struct, tag_field="op", tag="refused"):
    port: _Short


class Watch(msgspec.Struct, tag_field="op", tag="watch"):
    generation: int


class Connect(msgspec.Struct, tag_field="op", tag="connect"):
    host: str
    port: _Short


Request = Lookup | Packet | Refused | Watch | Connect
_DECODER = msgspec.json.Decoder(Request)


def parse_request(line: bytes) -> Request:
    try:
        request: Request = _DECODER.decode(line)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise Malformed("a malformed request") from None
    return request


async def read_request(stream: Stream) -> Request:
    try:
        return parse_request(await stream.read_until(b"\n", MAX_REQUEST))
    except ValueError as error:
        raise Malformed(f"a request of {error}") from None


async def answer(stream: Stream, message: object) -> None:
    await stream.write(msgspec.json.encode(message) + b"\n")


class Frames(Stream):
    """The guest's end of a connection."""

    def __init__(self, inner: SocketStream) -> None:
        self.ended = False
        self._inner = inner
        self._buffer = memoryview(b"")
        self._left = 0
        self._told = False

    async def _read(self) -> bytes:
        while not self.ended:
            pieces = []
            while not self.ended and len(self._buffer) >= (1 if self._left else 4):
                if self._left:
                    pieces.append(self._buffer[: self._left])
                    self._buffer, self._left = self._buffer[self._left :], self._left - len(pieces[-1])
                else:
                    self._buffer, self._left = self._buffer[4:], int.from_bytes(self._buffer[:4])
                    self.ended = not self._left
                    if self._left > MAX_FRAME:
                        raise Malformed(f"a frame of more than {MAX_FRAME} bytes")
            if pieces or self.ended:
                return b"".join(pieces)
            if not (more := await self._inner.read()):
                raise ConnectionResetError("the program reset the connection")
            self._buffer = memoryview(bytes(self._buffer) + more)
        return b""

    async def write(self, data: bytes) -> None:
        if data:
            await self._inner.write(data, prefix=len(data).to_bytes(4))

    async def end(self) -> None:
        if not self._told:
            self._told = True
            await self._inner.write(bytes(4))
