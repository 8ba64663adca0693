"""Moves files and folders on a stream while the cell at its other end runs. One frame is held at a time."""

import asyncio
import io
import os
import socket
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

from ..errors import SandboxError
from ..policy.mounts import Mount
from ..protocol.launch import Claim
from . import archive, arguments, calls
from .archive import HEAD, MAX_FRAME, Frame, Receiver, Tally
from .arguments import PathName
from .channels import Cell
from .results import Transfer
from .streams import Streams, buffered

T = TypeVar("T")

Place = PathName | IO[bytes]
Call = Callable[[Cell], Awaitable[int | None]]  # Runs a cell and returns its number, or raises its failure.

_LAG = 60.0  # Seconds for what is still on its way when the cell is over.


def frames_of(source: Place) -> Generator[Frame, None, None]:
    if isinstance(source, io.TextIOBase):
        raise TypeError("source must be open in binary mode.")
    if hasattr(source, "read"):
        return archive.frames_of_file(source)  # type: ignore[arg-type]
    return archive.frames_of_path(arguments.path(source, "source"))


def check_apart(source: Place, path: str, claim: Claim) -> None:
    """Where the sandbox writes to the host's own files, it would empty a source that is still being read."""
    mode, target = claim.policy.project_mode, Path(os.path.realpath(path))
    shared = [each.path for each in map(Mount.read, claim.policy.mounts) if each.writable]
    shared += [claim.project] if claim.project and mode == "rw" else []
    if mode == "staged" or not any(map(target.is_relative_to, shared)):
        return
    try:
        status = os.stat(source if isinstance(source, str | os.PathLike) else source.fileno())
    except (OSError, AttributeError):  # It is missing, which is raised later, or is no file of the host's.
        return
    for each in (target, *target.parents):
        with suppress(OSError):
            if os.path.samestat(status, each.stat()):
                raise ValueError(
                    f"path: the sandbox's {path} is the source itself, or lies in it. The sandbox sees the "
                    "project and the mounts as they are, so their files need no upload."
                )


def receiver_for(destination: Place, max_size: int, path: str) -> Receiver:
    if isinstance(destination, io.TextIOBase):
        raise TypeError("destination must be open in binary mode.")
    if hasattr(destination, "write"):
        return Receiver(destination, max_size, path)  # type: ignore[arg-type]
    return archive.Unpacker(os.path.abspath(arguments.path(destination, "destination")), max_size, path)


async def upload(streams: Streams, call: Call, frames: Generator[Frame, None, None], path: str) -> Transfer:
    cell, tally = _cell("upload", path), Tally()

    async def send(connection: socket.socket) -> bool:
        rest = chain([first], frames, [(b"E", b"")])
        async with buffered(connection, MAX_FRAME) as (reader, writer):
            while frame := await _blocking(next, rest, None):
                tally.count(*frame)
                writer.write(HEAD.pack(frame[0], len(frame[1])) + frame[1])
                try:
                    await writer.drain()
                except ConnectionError:  # The cell says why.
                    return False
            with suppress(ConnectionError):
                await reader.read(1)  # The cell closes the stream once it has read the end.
            return True

    with closing(frames):
        first: Frame = await _blocking(next, frames)  # A source that is missing raises before anything runs.
        return tally.result(await _beside(streams, call, cell, send))


async def download(streams: Streams, call: Call, receiver: Receiver, path: str) -> Transfer:
    cell = _cell("download", path, isinstance(receiver, archive.Unpacker), receiver.max_size)

    async def receive(connection: socket.socket) -> bool:
        async with buffered(connection, MAX_FRAME) as (reader, _):
            while (frame := await _next_frame(reader)) and frame[0] != b"E":
                await _blocking(receiver.take, *frame)
            return frame is not None

    with closing(receiver):
        number = await _beside(streams, call, cell, receive)
        await _blocking(receiver.finish)
        return receiver.tally.result(number)


def _cell(name: str, *given: str | int) -> Cell:
    return Cell(calls.code(name, *given), history=False)


async def _next_frame(reader: asyncio.StreamReader) -> Frame | None:
    """None if the stream was cut."""
    with suppress(ConnectionError, EOFError):
        kind, length = HEAD.unpack(await reader.readexactly(HEAD.size))
        if length > MAX_FRAME:
            raise calls.BadAnswer
        return kind, await reader.readexactly(length)
    return None


async def _beside(
    streams: Streams, call: Call, cell: Cell, move: Callable[[socket.socket], Awaitable[bool]]
) -> int | None:
    """Run ``cell`` and ``move``, which returns whether it got to the end. Returns the cell's number.

    A failure on the host is raised in place of the cell's, which then only finds its stream closed.
    """

    async def connect_and_move() -> bool:
        connection = await streams.to_cell(cell)
        return connection is not None and await move(connection)

    moving = asyncio.create_task(connect_and_move())
    try:
        try:
            number = await call(cell)
        except (OSError, SandboxError):
            if moving.done():
                moving.result()
            raise
        await asyncio.wait([moving], timeout=_LAG)
        if not (moving.done() and moving.result()):
            raise SandboxError("The stream to the sandbox was cut before its end.")
        return number
    finally:
        moving.cancel()
        await asyncio.gather(moving, return_exceptions=True)


async def _blocking(work: Callable[..., T], *given: Any) -> T:
    """Run ``work`` on a thread. A cancelled caller waits for it, because its files are closed next."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *given)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
