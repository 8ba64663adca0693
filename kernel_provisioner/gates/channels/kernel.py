"""The four streams to the kernel in the guest."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from ...errors import GuestFault
from . import zmtp
from .messages import Malformed, Message, Signer

CHANNELS = ("shell", "control", "stdin", "iopub")
LARGE = 256 << 10  # A message above this many bytes is worked on off the event loop.

_CHUNK = 256 << 10
_MAX_BACKLOG = 256 << 20  # Bytes from clients that a guest may leave unread on one channel.
_IDENTITY = b"gate"  # The same on shell and stdin, which is how the kernel finds where to ask for input.
_UNSIGNED = Signer()


class Kernel:
    """The gate's connections to the kernel. Create an instance with ``accept``."""

    def __init__(self) -> None:
        self._readers: dict[str, asyncio.StreamReader] = {}
        self._writers: dict[str, asyncio.StreamWriter] = {}
        self._decoders = {channel: zmtp.Decoder() for channel in CHANNELS}
        self.is_left = False  # We have closed the channels, so their end is no fault.

    @classmethod
    async def accept(cls, listeners: Mapping[str, socket.socket]) -> "Kernel":
        """Wait for the agent to dial each channel, and until the kernel is sure to publish to us."""
        kernel, loop = cls(), asyncio.get_running_loop()
        for channel in CHANNELS:
            connection, _ = await loop.sock_accept(listeners[channel])
            reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_CHUNK)
            kernel._readers[channel], kernel._writers[channel] = reader, writer
            writer.write(zmtp.hello(b"SUB") if channel == "iopub" else zmtp.hello(b"DEALER", _IDENTITY))
        for channel in CHANNELS:
            while kernel._decoders[channel].identity is None:
                if await kernel._read(channel) is None:
                    raise GuestFault("The kernel closed its channels as it started.")
        kernel._writers["iopub"].write(zmtp.encode([b"\x01"]))
        return kernel

    async def introduce(self) -> Message:
        """Repeat ``kernel_info_request`` until a status arrives on iopub too, and return the reply."""
        published = asyncio.ensure_future(anext(self.messages("iopub"), None))
        try:
            for attempt in range(1, 1000):
                self._ask(f"gate-{attempt}", "kernel_info_request")
                if (reply := await anext(self.messages("shell"), None)) is None:
                    break
                if (await asyncio.wait([published], timeout=0.01 * attempt))[0] and published.result():
                    return reply
        finally:
            published.cancel()
        raise GuestFault("The kernel did not answer as it started.")

    def rehearse(self) -> None:
        """Run an empty cell, which has no number, history or output."""
        self._ask("gate-rehearsal", "execute_request", code="None", silent=True)

    def shut_down(self) -> None:
        self._ask("gate-shutdown", "shutdown_request", channel="control", restart=False)

    def _ask(self, msg_id: str, msg_type: str, channel: str = "shell", **content: object) -> None:
        header = {"msg_id": msg_id, "msg_type": msg_type, "version": "5.3"}
        self.send(channel, Message(header | {"session": "gate", "username": "gate"}, content=content))

    def send(self, channel: str, message: Message) -> None:
        writer = self._writers[channel]
        if writer.transport.get_write_buffer_size() > _MAX_BACKLOG:
            raise GuestFault("The kernel does not read its requests.")
        if not (self.is_left or writer.is_closing()):
            writer.write(zmtp.encode(_UNSIGNED.pack(message)))

    async def messages(self, channel: str) -> AsyncIterator[Message]:
        """Each message of one channel, until it closes. Nothing is read ahead, so a flood slows the guest."""
        while (arrived := await self._read(channel)) is not None:
            for frames in arrived:
                try:
                    if frames.size > LARGE:
                        yield await asyncio.to_thread(_UNSIGNED.unpack, frames)
                    else:
                        yield _UNSIGNED.unpack(frames)
                except Malformed as error:
                    raise GuestFault(f"The kernel sent a malformed message on {channel}: {error}.") from error
            if len(arrived) > 16:
                await asyncio.sleep(0)  # Reads of buffered data do not yield, so a flood could hog the loop.

    async def _read(self, channel: str) -> list[zmtp.Frames] | None:
        with suppress(ConnectionError):
            if data := await self._readers[channel].read(_CHUNK):
                try:
                    return list(self._decoders[channel].feed(data))
                except zmtp.ProtocolError as error:
                    raise GuestFault(f"The kernel's {channel} channel is broken: {error}.") from error
        return None

    def hang_up(self) -> None:
        """Have the guest close its ends. What it has sent so far can still be read."""
        self.is_left = True
        for writer in self._writers.values():
            writer.write_eof()

    def close(self) -> None:
        self.is_left = True
        for writer in self._writers.values():
            writer.transport.abort()
