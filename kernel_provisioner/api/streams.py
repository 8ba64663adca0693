"""Byte streams to the code behind a call, by way of the warden. Nothing that they carry is trusted."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from ..errors import Code, SandboxError
from ..ipc import wardens
from ..protocol.control import OpenStream
from .channels import Cell
from .kernel import Kernel

_AT_ONCE = 16  # Half of what a warden takes, which leaves room for another caller.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1  # Seconds between tries to reach a cell that does not listen yet.
_NOTICE = 2.0  # Seconds.

Pair = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Streams:
    def __init__(self, kernel: Kernel) -> None:
        self.room = asyncio.Semaphore(_AT_ONCE)  # For calls that are not cells, and so do not take turns.
        self._kernel = kernel
        self._address: Path | None = None
        self._stopping: asyncio.Task[None] | None = None

    async def connect(self, request: OpenStream) -> socket.socket | None:
        """None if nothing in the guest listens under that name."""
        self._kernel.check_open()
        while True:
            remembered, self._address = self._address, None
            address = remembered or await self._kernel.control(lambda sandbox: sandbox.address)
            try:
                connection = await wardens.open_stream(address, request)
            except SandboxError as error:
                if error.code is not Code.NOT_FOUND:
                    if remembered:  # It may have been restarted or paused since.
                        continue
                    raise
                connection = None
            self._address = address
            return connection

    async def to_cell(self, cell: Cell) -> socket.socket | None:
        """A stream to ``cell``, which listens under its id. None if the cell is over first."""
        pause = _FIRST_PAUSE
        await cell.begun.wait()
        while not cell.over.is_set():
            try:
                if connection := await self.connect(OpenStream(cell.id)):
                    return connection
            except SandboxError:
                with suppress(TimeoutError):  # If the sandbox has ended, the cell is about to say why.
                    await asyncio.wait_for(cell.over.wait(), _NOTICE)
                    return None
                self._stopping = asyncio.create_task(self._kernel.interrupt())  # It would wait in vain.
                raise
            await asyncio.sleep(pause)
            pause = min(_LONGEST_PAUSE, 2 * pause)
        return None


@asynccontextmanager
async def buffered(connection: socket.socket, limit: int) -> AsyncIterator[Pair]:
    """``limit`` bounds a line, and half of what is read ahead. The connection is closed afterwards."""
    with connection:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=limit)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()
            with suppress(OSError):
                await writer.wait_closed()
