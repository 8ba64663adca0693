"""The calling side of wardens' control sockets."""

import asyncio
import logging
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from ..errors import Code, SandboxError
from ..protocol.base import Failed, R, Request
from ..protocol.control import GetStatus, OpenStream, Status
from . import sockets
from .framing import MAX_MESSAGE, decode, encode, take_frame
from .link import Link

TIMEOUT = 15.0

_log = logging.getLogger(__name__)


def _connect(address: Path) -> Link[None]:
    try:
        return Link(sockets.connect(address), "kernel's warden")
    except OSError as error:
        raise SandboxError("The kernel's warden has ended.", code=Code.GONE) from error


def call(address: Path, request: Request[R], timeout: float = TIMEOUT) -> R:
    with closing(_connect(address)) as link:
        return link.call(request, timeout)


async def ask(address: Path, request: Request[R]) -> R:
    """As ``call``, for a reply that may take a while."""
    with closing(_connect(address)) as link:
        link.watch(lambda _: None, lambda _: None)
        return await link.ask(request, TIMEOUT)


async def open_stream(address: Path, request: OpenStream) -> socket.socket:
    """The guest's bytes follow the reply, so this reads no further than the reply's end."""
    loop, connection, received = asyncio.get_running_loop(), _connect(address).socket, bytearray()
    with ExitStack() as failing:
        failing.enter_context(connection).setblocking(False)
        try:
            await loop.sock_sendall(connection, encode(request)[0])
            while (fields := take_frame(received, MAX_MESSAGE)) is None:
                wanted = 4 if len(received) < 4 else 4 + int.from_bytes(received[:4])
                if not (more := await loop.sock_recv(connection, wanted - len(received))):
                    raise ConnectionResetError
                received += more
        except OSError as error:
            raise SandboxError("The kernel's warden has ended.", code=Code.GONE) from error
        if fields.get("event") != "done" and isinstance(failed := decode(fields, Failed, []), Failed):
            raise SandboxError(failed.text, code=failed.code)
        failing.pop_all()
    return connection


def statuses(
    addresses: Iterable[Path], timeout: float = TIMEOUT
) -> tuple[dict[Path, Status], list[SandboxError]]:
    """Ask wardens at once. Returns their answers, and the errors of those that are alive and gave none."""
    found, errors, request = {}, [], GetStatus()
    with ExitStack() as opened:
        links = {}
        for address in addresses:
            try:
                links[address] = opened.enter_context(closing(_connect(address)))
                links[address].tell(request)
            except SandboxError as error:
                errors.append(error)
        deadline = time.monotonic() + timeout
        for address, link in links.items():
            try:
                found[address] = link.reply_to(request, round(max(0.1, deadline - time.monotonic()), 1))
            except SandboxError as error:
                _log.debug("%s gave no status: %s", address, error)
                errors.append(error)
    return found, [error for error in errors if error.code is not Code.GONE]
