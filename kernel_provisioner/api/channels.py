"""A client of one sandbox's channels gate.

It speaks ZMTP on Unix sockets in the kernel's record, which only its user can reach. Each sandbox gets new
ones, so there is no reconnecting to wait for: when a socket closes, that sandbox has ended.
"""

import asyncio
import os
import select
import socket
import uuid
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self

from ..errors import Code, SandboxError
from ..gates.channels import replay, zmtp
from ..gates.channels.clients import CHANNELS
from ..gates.channels.messages import Malformed, Message, Signer
from ..ipc import sockets

# Seconds of silence after which a cell that has its reply or its `idle` is taken to be over. The gate sends
# no reply where the kernel sent none, and drops messages for a client that is far behind.
_STRAGGLER = 5.0
_WELCOME = 60.0  # Seconds for a warden to take a new connection.
_USED = ("shell", "iopub")


class Cell:
    """One request, and what has come back for it."""

    def __init__(self, code: str, history: bool, buffers: Sequence[bytes] = ()) -> None:
        self.id = uuid.uuid4().hex
        header = {
            "msg_id": self.id,
            "msg_type": "execute_request",
            "username": "",
            "session": "python",
            "date": datetime.now(UTC).isoformat(),
            "version": "5.3",
        }
        content = {
            "code": code,
            "silent": False,
            "store_history": history,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        self.request = Message(header, {}, {"cellId": self.id}, content, list(buffers))
        self.reply: Message | None = None
        self.begun = asyncio.Event()  # The kernel has taken it up, or never will.
        self.over = asyncio.Event()
        self._published: deque[Message] = deque()
        self._changed = asyncio.Event()
        self._idle = False
        self._straggler: asyncio.TimerHandle | None = None

    def keep(self, kind: str) -> Self:
        """Have the gate keep this cell's messages, for a ``Replayed``."""
        self.request.metadata[replay.KEEP] = kind
        return self

    def take(self, message: Message) -> None:
        if self.over.is_set():
            return
        if message.type == "execute_reply":
            self.reply = message
        elif message.type == "status":
            self._idle |= message.content["execution_state"] == "idle"
        elif message.type == "execute_input":
            self.begun.set()
        else:
            self._published.append(message)
            self._changed.set()
        if self._straggler:
            self._straggler.cancel()
        if self.reply and self._idle:
            self.end()
        elif self.reply or self._idle:
            self._straggler = asyncio.get_running_loop().call_later(_STRAGGLER, self.end)

    def end(self) -> None:
        for event in (self.begun, self.over, self._changed):
            event.set()

    async def published(self) -> AsyncIterator[Message]:
        while self._published or not self.over.is_set():
            if self._published:
                yield self._published.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()


class Replayed(Cell):
    """The messages of a cell that any caller has sent, by its id or else the latest. It runs nothing."""

    def __init__(self, cell_id: str | None) -> None:
        super().__init__("", history=False)
        self.kind: str | None = None  # It stays None if the gate has no such cell.
        self.request = Message(self.request.header | {"msg_type": replay.REPLAY}, content={"id": cell_id})

    def take(self, message: Message) -> None:
        if message.type != replay.REPLAYING:
            super().take(message)
        elif message.content:
            self.id, self.kind = message.content["id"], message.content["kind"]
        else:
            self.reply = Message(message.header, content={"status": "ok"})
            self.end()


class _Channel(asyncio.Protocol):
    def __init__(self, on_frames: Callable[[zmtp.Frames], None], on_close: Callable[[], None]) -> None:
        self._decoder = zmtp.Decoder()
        self._on_frames = on_frames
        self._on_close = on_close

    def data_received(self, data: bytes) -> None:
        for frames in self._decoder.feed(data):
            self._on_frames(frames)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()


class Channels:
    """For a new sandbox: ``listen``, ``connect``, hand ``listeners`` to the launch, and wait for ``ready``.

    One cell runs at a time.
    """

    def __init__(self, key: bytes, folder: Path) -> None:
        self.listeners: list[socket.socket] = []
        self.closed = asyncio.Event()
        self.on_close: Callable[[], None] = lambda: None
        self._signer = Signer(key)
        self._folder = folder
        self._sockets: list[socket.socket] = []
        self._transports: list[asyncio.Transport] = []
        self._open = 0
        self._pid = os.getpid()
        self._subscribed = asyncio.Event()
        self._cell: Cell | None = None

    @property
    def is_up(self) -> bool:
        """This knows of an end that the event loop has not come to yet."""
        if self.closed.is_set() or not self._sockets or self._sockets[0].fileno() < 0:
            return False
        poller = select.poll()
        poller.register(self._sockets[0], select.POLLRDHUP)
        return not poller.poll(0)

    def listen(self) -> None:
        for name in CHANNELS:
            (self._folder / name).unlink(missing_ok=True)
            self.listeners.append(sockets.listen(self._folder / name))
            if name not in _USED:
                (self._folder / name).unlink()

    async def connect(self) -> None:
        greetings = zmtp.hello(b"DEALER"), zmtp.hello(b"SUB") + zmtp.encode([b"\x01"])
        for name, greeting in zip(_USED, greetings, strict=True):
            self._sockets.append(each := sockets.connect(self._folder / name))
            each.sendall(greeting)
            transport, _ = await asyncio.get_running_loop().create_unix_connection(
                partial(_Channel, partial(self._received, name), self._lost), sock=each
            )
            self._transports.append(transport)
            self._open += 1

    async def ready(self) -> None:
        """Wait until no output can be missed."""
        self._close_listeners()
        try:
            async with asyncio.timeout(_WELCOME):
                await self._subscribed.wait()
        except TimeoutError:
            raise SandboxError(f"The sandbox did not answer in {_WELCOME:g} s.", code=Code.TIMEOUT) from None

    def abandon(self) -> None:
        """Have the event loop close the channels. Any thread may call this."""
        for each in self._sockets if os.getpid() == self._pid else ():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def send(self, cell: Cell) -> None:
        self._cell = cell
        if self.closed.is_set():
            cell.end()
        elif not (shell := self._transports[0]).is_closing():
            shell.write(zmtp.encode(self._signer.pack(cell.request)))
        cell.request.buffers = []

    def close(self) -> None:
        self._close_listeners()
        for each in self._transports:
            each.abort()
        self._end()

    def _close_listeners(self) -> None:
        while self.listeners:
            self.listeners.pop().close()

    def _received(self, channel: str, frames: zmtp.Frames) -> None:
        with suppress(Malformed):
            message = self._signer.unpack(frames)
            if message.type == "iopub_welcome":
                self._subscribed.set()
            elif isinstance(self._cell, Replayed) and channel != "shell":
                pass  # A replay comes whole on the shell channel.
            elif self._cell and message.parent.get("msg_id") == self._cell.id and not message.cut:
                self._cell.take(message)

    def _lost(self) -> None:
        self._open -= 1
        if self._open <= 0:  # Until then the other may have the last cell's error on its way.
            self._end()

    def _end(self) -> None:
        self.closed.set()
        self._subscribed.set()
        self.on_close()
        if self._cell:
            self._cell.end()
