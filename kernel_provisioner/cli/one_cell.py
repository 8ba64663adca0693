"""A sandbox that runs a single cell, for ``jupyter sandbox run``.

It does without ``AsyncSandbox``, whose imports alone take longer than a plain kernel's start.
"""

import asyncio
import os
import signal
import socket
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..api.channels import Cell, Channels
from ..client.launch import describe
from ..client.lease import Lease
from ..errors import Code, SandboxError
from ..ipc import addresses, wardens
from ..protocol.control import OpenStream

_ENDING = 20.0  # Seconds that the sandbox has to end in an orderly way, and then once more when it is killed.
_PAUSE = 0.002  # Seconds between tries to reach a cell that does not listen yet.


class OneCell:
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.id, self._key = str(uuid.uuid4()), os.urandom(16).hex().encode()
        # The caller may be a notebook's kernel, and this sandbox is not that notebook's.
        environ = {name: value for name, value in os.environ.items() if name != "JPY_SESSION_NAME"}
        self.state, self._order, self.claim = describe(
            self.id, folder, environ, key=self._key, signature_scheme="hmac-sha256", kernelspec=settings
        )
        self._lease = Lease(self.state)
        self._channels: Channels | None = None

    async def start(self, cell: Cell) -> None:
        with tempfile.TemporaryDirectory(prefix="jupyter-sandbox-sockets-") as folder:
            self._channels = channels = Channels(self._key, Path(folder))
            channels.listen()
            await channels.connect()
        await self._lease.launch(self._order, self.claim, channels.listeners)
        await channels.ready()
        channels.send(cell)

    async def streams(self, cell: Cell, count: int) -> list[socket.socket]:
        """Streams to the cell, in the order in which it takes them. Fewer if the cell is over first."""
        found: list[socket.socket] = []
        await cell.begun.wait()
        candidates, pause = addresses.control_sockets(self.state, self.id), _PAUSE
        address = next((each for each in candidates if addresses.kernel_of(each) == self.id), None)
        while address and len(found) < count and not cell.over.is_set():
            try:
                found.append(await wardens.open_stream(address, OpenStream(cell.id)))
            except SandboxError as error:
                if error.code is not Code.NOT_FOUND:
                    break
                await asyncio.sleep(pause := min(1.0, 1.5 * pause))
        return found

    async def close(self) -> None:
        """Returns once nothing in the sandbox can change a file, and its log is complete."""
        if await self._lease.poll() is None:
            self._lease.shut_down()
            if not await self._has_ended():
                self._lease.signal(signal.SIGKILL)
                await self._has_ended()
        self._lease.close()
        if self._channels:
            self._channels.close()

    async def _has_ended(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_ENDING):
                while await self._lease.poll(None) is None:
                    pass
        return self._lease.status is not None
