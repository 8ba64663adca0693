"""A kernel's connection to its supervisor."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from ..backends.cgroups import delegated_command
from ..errors import Code, SandboxError
from ..ipc import addresses, sockets
from ..ipc.framing import BadMessage
from ..ipc.link import Link, LinkClosed
from ..protocol.base import Failed
from ..protocol.launch import (
    VERSION,
    Claim,
    Close,
    Detach,
    Exited,
    Join,
    Joined,
    Launch,
    Order,
    Shutdown,
    Signal,
    Started,
    ToClient,
)
from ..protocol.service import Hello, version
from ..system import apparmor
from ..system.locks import locked
from . import service

_START_PATIENCE = 60.0
_JOIN_PATIENCE = 30.0
_ENDED = "The sandbox has ended. Restart it, and then detach it."
# A supervisor inherits only these variables, because it outlives the client whose tokens it would hold.
_INHERITED = (
    "PATH",
    "HOME",
    "LANG",
    "LC_ALL",
    "LD_LIBRARY_PATH",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
)


class Lease:
    """If it began with a launch and is not detached, closing it ends the sandbox and its scratch space."""

    def __init__(self, state: Path) -> None:
        self.status: int | None = 0  # The last sandbox's exit status, or None while one runs.
        self.refusal: str | None = None  # Why the supervisor that it has joined would refuse a launch.
        self._detached = False
        self._state = state
        self._link: Link[ToClient] | None = None
        self._launched = self._asking = False

    @property
    def detached(self) -> bool:
        self._look()
        return self._detached

    @property
    def is_open(self) -> bool:
        self._look()
        return self._link is not None

    def _look(self) -> None:
        if not self._asking:  # The task that waits for an answer must be the one that reads it.
            self._arrived()

    async def join(self, kernel_id: str) -> bool:
        """Become a client of a kernel that has started. Returns whether some supervisor has it."""
        for home in addresses.supervisors(self._state):
            self.close()
            self._link = await asyncio.to_thread(_open_directly, home)
            if self._link and isinstance(answer := await self._ask(Join(kernel_id), _JOIN_PATIENCE), Joined):
                self._launched, self.refusal = True, answer.refusal
                return True
        self.close()
        return False

    async def detach(self) -> None:
        answer = await self._ask(Detach(), _JOIN_PATIENCE) if self.is_open else Failed(_ENDED, Code.GONE)
        if isinstance(answer, Failed):
            raise SandboxError(answer.text, code=answer.code)

    async def launch(self, order: Order, claim: Claim, listeners: Sequence[socket.socket]) -> Started:
        """Start a sandbox. If the supervisor of the last one has gone, another takes its place."""
        claim = msgspec.structs.replace(claim, restart=claim.restart or self._launched)
        command = Launch(VERSION, order, claim, [each.fileno() for each in listeners])
        self._arrived()
        is_old = self._link is not None
        answer = await self._ask(command)
        if is_old and isinstance(answer, Failed) and answer.code is Code.GONE:
            self.close()
            is_old = False
            answer = await self._ask(command)
        if isinstance(answer, Failed):
            raise SandboxError(f"Sandboxed Python cannot start. {answer.text}", code=answer.code)
        assert isinstance(answer, Started)
        self._launched = True
        self._detached = self._detached if is_old else claim.detached
        return answer

    async def _ask(
        self, command: Launch | Join | Detach, patience: float | None = None
    ) -> Started | Joined | Failed:
        """A lease's other clients see its events too, so only the right kind counts as the answer."""
        self._link = self._link or await _open(self._state)
        self._link.tell(command)
        self._asking = True
        try:
            async with asyncio.timeout(patience):
                while self._link:
                    await self._link.readable()
                    for event in self._arrived():
                        if isinstance(event, Failed) or (
                            isinstance(event, Started | Joined)
                            and isinstance(event, Started) == isinstance(command, Launch)
                        ):
                            return event
        except TimeoutError:
            text = f"The supervisor did not answer within {patience:g} s."
            raise SandboxError(text, code=Code.TIMEOUT) from None
        finally:
            self._asking = False
        return Failed("Its supervisor went away. Start the kernel again.", Code.GONE)

    def signal(self, number: int) -> None:
        if self._link:
            self._link.tell(Signal(int(number)))

    def shut_down(self, for_good: bool = False) -> None:
        if self._link:
            self._link.tell(Close() if for_good else Shutdown())

    async def poll(self, patience: float | None = 0) -> int | None:
        """The sandbox's exit status, waiting up to ``patience`` seconds for one."""
        self._arrived()
        if self._link and self.status is None and patience != 0:
            await self._link.readable(patience)
            self._arrived()
        return self.status

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link, self.status, self.refusal = None, self.status or 0, None

    def _arrived(self) -> list[ToClient]:
        arrived = []
        try:
            for event in _drained(self._link) if self._link else ():
                arrived.append(event)
                if isinstance(event, Started):
                    self.status = None
                elif isinstance(event, Joined):
                    self.status, self._detached = None if event.running else 1, event.detached
                elif isinstance(event, Exited):
                    self.status = event.status
                elif event.code is not Code.REFUSED or self.status is not None:
                    self.status = 1
        except (LinkClosed, BadMessage):
            self.status = 1 if self.status is None else self.status
            self.close()
        return arrived


def _drained(link: Link[ToClient]) -> Iterator[ToClient]:
    """All that has arrived. A hang-up behind the last message is noticed too."""
    while events := list(islice(link.ready(), 1)):
        yield from events


async def _open(state: Path) -> Link[ToClient]:
    """Connect to this installation's supervisor, starting it if need be; or to the service."""
    if service.socket_path():
        return await asyncio.to_thread(service.connect)
    try:
        connection = _connect(state) or await asyncio.to_thread(_start_supervisor, state)
    except OSError as error:
        raise SandboxError(
            f"The supervisor cannot be started in {state}: {error}. Check that folder's free space and "
            "permissions, or set JUPYTER_SANDBOX_HOME."
        ) from error
    return Link(connection, "supervisor", ToClient)


def _open_directly(home: Path) -> Link[ToClient] | None:
    """Connect to one supervisor, which may be another installation's. None if it has gone."""
    try:
        link: Link[ToClient] = Link(sockets.connect(home / "socket"), "supervisor", ToClient)
    except OSError:
        return None
    try:
        if service.socket_path():
            link.call(Hello(version()), _JOIN_PATIENCE)
    except SandboxError as error:
        link.close()
        if error.code is not Code.GONE:
            raise
        return None
    return link


def _connect(state: Path) -> socket.socket | None:
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return sockets.connect(addresses.own_supervisor(state) / "socket")
    return None


def _start_supervisor(state: Path) -> socket.socket:
    home = addresses.own_supervisor(state)
    with locked(state / "run" / "starting"):
        if connection := _connect(state):
            return connection
        # -P and / keep the working directory, which a sandbox may have written, off the import path.
        command = [sys.executable, "-P", "-m", "kernel_provisioner.supervisor", str(state), str(home)]
        environ = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        try:
            result = subprocess.run(
                delegated_command(apparmor.permitted(command)),
                env=environ,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                timeout=_START_PATIENCE,
            )
        except subprocess.TimeoutExpired as error:
            raise OSError("it took too long") from error
        if result.returncode:
            raise OSError(result.stdout.decode(errors="replace").strip().rpartition("\n")[2])
        return sockets.connect(home / "socket")
