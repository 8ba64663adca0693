"""Byte streams that stack: TLS over a tunnel over a socket. A read can be cancelled and loses nothing."""

import asyncio
import socket
import ssl
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

CHUNK = 1 << 18  # One read. A stream is read again only once its last chunk is written, which bounds memory.
TLS_HANDSHAKE = 20  # Seconds.
_TURN = 4  # Reads.


class Stream(ABC):
    _unread = b""

    async def read(self) -> bytes:
        """The next bytes; empty at the end, and ever after."""
        data, self._unread = self._unread, b""
        return data or await self._read()

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def peek(self) -> bytes:
        self.unread(await self.read())
        return self._unread

    async def read_until(self, mark: bytes, limit: int) -> bytes:
        """What comes before ``mark``. Raises EOFError, or ValueError after ``limit`` bytes."""
        data = b""
        while (end := data.find(mark, 0, limit + len(mark))) < 0:
            if len(data) >= limit + len(mark):
                raise ValueError(f"more than {limit} bytes")
            if not (more := await self.read()):
                raise EOFError
            data += more
        self.unread(data[end + len(mark) :])
        return data[:end]

    @abstractmethod
    async def _read(self) -> bytes: ...

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def end(self) -> None:
        """Say that nothing more will be written."""


class SocketStream(Stream):
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.sent = self.received = self._reads = 0
        self._loop = asyncio.get_running_loop()

    async def _read(self) -> bytes:
        self._reads += 1
        if not self._reads % _TURN:  # A peer that never pauses must not keep the loop to itself.
            await asyncio.sleep(0)
        while True:
            try:
                data = self.socket.recv(CHUNK)
            except BlockingIOError:
                await self._until(self._loop.add_reader, self._loop.remove_reader)
            else:
                self.received += len(data)
                return data

    async def write(self, data: bytes, prefix: bytes = b"") -> None:
        head, body = memoryview(prefix), memoryview(data)
        while head or body:
            try:
                count = self.socket.sendmsg([head, body])
            except BlockingIOError:
                await self._until(self._loop.add_writer, self._loop.remove_writer)
            else:
                self.sent += count
                head, body = head[count:], body[max(0, count - len(head)) :]

    async def _until(self, add: Callable[..., object], remove: Callable[[int], object]) -> None:
        ready, fd = asyncio.Event(), self.socket.fileno()
        add(fd, ready.set)
        try:
            await ready.wait()
        finally:
            remove(fd)

    async def end(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self, abort: bool = False) -> None:
        if abort:
            with suppress(OSError):
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()


class TlsStream(Stream):
    def __init__(self, inner: Stream, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """We are the client of ``server_name``, or without one the server."""
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._writing = asyncio.Lock()
        self._ended = False
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)

    async def handshake(self) -> None:
        async with asyncio.timeout(TLS_HANDSHAKE):
            while True:
                try:
                    self.tls.do_handshake()
                except ssl.SSLWantReadError:
                    await self._flush()
                    await self._fill()
                except ssl.SSLError:
                    await self._flush()  # The alert that tells the peer why.
                    raise
                else:
                    return await self._flush()

    async def _fill(self) -> None:
        if data := await self._inner.read():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        async with self._writing:
            if self._outgoing.pending:
                await self._inner.write(self._outgoing.read())

    async def _read(self) -> bytes:
        while not self._ended:
            records = []
            try:
                while record := self.tls.read(1 << 14):
                    records.append(record)
            except ssl.SSLWantReadError:
                if not records:
                    # What reading has to answer, such as a key update, leaves with the next write.
                    if self._outgoing.pending > CHUNK:
                        raise ConnectionError("the peer floods us with TLS messages") from None
                    await self._fill()
                    continue
            except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
                self._ended = True
            return b"".join(records)
        return b""

    async def write(self, data: bytes) -> None:
        if data:
            self.tls.write(data)
            await self._flush()

    async def end(self) -> None:
        with suppress(ssl.SSLError):
            self.tls.unwrap()
        with suppress(OSError):
            await self._flush()
        await self._inner.end()


async def copy(source: Stream, sink: Stream) -> None:
    while data := await source.read():
        await sink.write(data)
    await sink.end()


async def together(*work: Coroutine[Any, Any, object], first: bool = False) -> int:
    """Run ``work`` until all of it is done, or with ``first`` any. Returns the index of one that is.

    The first failure cancels the rest, and is raised.
    """
    tasks = [asyncio.create_task(each) for each in work]
    try:
        when = asyncio.FIRST_COMPLETED if first else asyncio.FIRST_EXCEPTION
        done, _ = await asyncio.wait(tasks, return_when=when)
    finally:
        if cancelled := [task for task in tasks if task.cancel()]:
            await asyncio.wait(cancelled)
        errors = [task.exception() for task in tasks if not task.cancelled()]
    if error := next(filter(None, errors), None):
        raise error
    return min(map(tasks.index, done))
