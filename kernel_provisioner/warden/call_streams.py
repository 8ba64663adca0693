"""Joins a caller of the control socket to a socket in the guest, for as long as one call lasts.

The bytes are a file, a command's input and output, or a question about a background process. The warden
reads none of them. Only a caller can open a stream, and a stream leads nowhere but to that caller.
"""

import asyncio
import logging
import socket
from contextlib import suppress

from ..errors import Code, SandboxError
from ..gates.network.streams import SocketStream, copy, together
from ..gates.network.wire import Malformed
from ..gates.ports import GuestStreams
from ..ipc.framing import encode
from ..protocol.base import Done, Failed

MAX_STREAMS = 32  # Each costs two descriptors, and a chunk of memory in each direction.

_log = logging.getLogger(__name__)


class CallStreams:
    def __init__(self, streams: GuestStreams) -> None:
        self._streams = streams
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def count(self) -> int:
        return len(self._tasks)

    def cut(self) -> None:
        for task in self._tasks:
            task.cancel()

    def check_room(self) -> None:
        if self.count >= MAX_STREAMS:
            text = f"{MAX_STREAMS} calls have a stream to this sandbox, which is the limit. Try again later."
            raise SandboxError(text, code=Code.REFUSED)

    def join(self, name: str, connection: socket.socket) -> None:
        """Take ``connection`` over. The caller first gets its reply, and then the guest's bytes."""
        self._tasks.add(task := asyncio.create_task(self._serve(name, SocketStream(connection))))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: connection.close())

    async def _serve(self, name: str, caller: SocketStream) -> None:
        failure: Failed | None = None
        try:
            async with self._streams.open(name) as guest:
                await caller.write(encode(Done())[0])
                await together(copy(caller, guest), copy(guest, caller))
        except ConnectionRefusedError:
            failure = Failed("Nothing in the sandbox takes this stream.", Code.NOT_FOUND)
        except TimeoutError:
            failure = Failed("The sandbox does not answer.", Code.TIMEOUT)
        except (OSError, Malformed) as error:  # The caller sees its stream end early.
            _log.debug("A call's stream was cut: %s", error)
        if failure and not caller.sent:
            with suppress(OSError):
                await caller.write(encode(failure)[0])
