"""One kernel id's life: its lease, its sandboxes one after another, and whose turn it is to run a cell."""

import asyncio
import logging
import os
import signal
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..client.lease import Lease
from ..client.settings import temporary_parent
from ..control import sandboxes
from ..errors import SandboxError
from ..policy import PolicyError
from .asking import Asker, OnAsk
from .channels import Cell, Channels
from .history import History
from .settings import Launch
from .temporary import TemporaryProject

T = TypeVar("T")

CLOSED = "This sandbox has been closed. Make a new one."
_BEGINNING = 1.0  # Seconds to wait for a cell to begin before stopping it: an idle kernel ignores SIGINT.
_ENDING = 20.0  # Seconds that a sandbox has to end in an orderly way, and then once more when it is killed.
# A control request can fail because the sandbox has just ended. Its channels then close within this time.
_NOTICE = 2.0
_KILLED = "Sandbox %s did not exit in time and was killed. Files that it had open may lack their last writes."

_log = logging.getLogger(__name__)


class Kernel:
    launch: Launch
    history: History

    def __init__(self, settings: Mapping[str, Any], on_ask: OnAsk = None) -> None:
        self.id = str(uuid.uuid4())
        self.started = False
        self._settings = settings
        self._on_ask = on_ask
        self._asker: Asker | None = None
        self._key = os.urandom(16).hex().encode()
        self._temporary: TemporaryProject | None = None
        self._lease: Lease | None = None
        self._channels: Channels | None = None
        self._used: Channels | None = None
        self._cell: Cell | None = None
        self._turn = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None
        # What goes on even if its caller is cancelled, and what the next cell must wait for.
        self._chores: set[asyncio.Task[None]] = set()
        self._launching = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None

    @property
    def answers(self) -> bool:
        """Whether the sandbox that got the latest cell is still there."""
        return bool(self._used and not self._used.closed.is_set())

    async def control(self, act: Callable[[sandboxes.RunningSandbox], T]) -> T:
        self.check_open()
        return await asyncio.to_thread(lambda: act(sandboxes.get(self.id, self.launch.state)))

    def check_open(self) -> None:
        if self._closing:
            raise SandboxError(CLOSED)
        self.check_started()

    def check_started(self) -> None:
        if not self.started:
            raise SandboxError("This sandbox has not been started. Use `async with`, or await its start().")

    def _chore(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._chores.discard(task)
            if not task.cancelled():
                task.exception()  # It is for the caller, if that still waits.

        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(done)
        return task

    async def _see_through(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.wait([task := self._chore(work)])
        if task.cancelled():
            raise SandboxError(CLOSED)
        task.result()

    # Sandboxes

    async def start(self) -> None:
        if self._closing:
            raise SandboxError(CLOSED)
        try:
            await self._see_through(self._start())
        except BaseException:
            await self.close()
            raise

    async def _start(self) -> None:
        async with self._launching:
            if self.started:
                return
            if "project" not in self._settings:
                if self._settings.get("persist"):
                    raise PolicyError("persist: a temporary project does not come back. Name a `project`.")
                self._settings = {**self._settings, "persist": False}
                self._temporary = TemporaryProject(await asyncio.to_thread(temporary_parent))
            self._folder = self._temporary.path if self._temporary else Path(self._settings["project"])
            launch = await asyncio.to_thread(Launch, self.id, self._key, self._folder, self._settings)
            self.history = History(launch.state, self.id)
            self._lease = Lease(launch.state)
            await self._begin_sandbox(self._lease, launch, keep_clocks=False)
            self.started = True

    async def restart(self, keep_clocks: bool) -> None:
        self.check_open()
        await self._see_through(self._restart(keep_clocks))

    async def _restart(self, keep_clocks: bool) -> None:
        async with self._launching:
            assert self._lease
            launch = await asyncio.to_thread(Launch, self.id, self._key, self._folder, self._settings)
            await self._end_sandbox()
            await asyncio.to_thread(self.history.restarting)
            await self._begin_sandbox(self._lease, launch, keep_clocks)

    async def _begin_sandbox(self, lease: Lease, launch: Launch, keep_clocks: bool) -> None:
        self._channels = channels = Channels(self._key)
        try:
            await channels.connect()
            await lease.launch(
                launch.order,
                msgspec.structs.replace(launch.claim, keep_clocks=keep_clocks),
                channels.listeners,
            )
            await channels.ready()
            if self._on_ask and launch.claim.policy.unlisted_hosts == "ask":
                self._asker = Asker(
                    await asyncio.to_thread(sandboxes.get, self.id, launch.state), self._on_ask
                )
                await self._asker.start()
        except BaseException:
            channels.close()
            raise
        self.launch = launch

    async def _end_sandbox(self) -> None:
        if self._asker:
            self._asker.stop()
        if (lease := self._lease) and await lease.poll() is None:
            lease.shut_down()
            if (status := await lease.poll(_ENDING)) is None:
                lease.signal(signal.SIGKILL)
                await lease.poll(_ENDING)
            if status in (None, -signal.SIGKILL):
                _log.warning(_KILLED, self.id)
        if self._channels:
            self._channels.close()

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            for task in self._chores:
                task.cancel()
            if self._chores:
                await asyncio.wait(self._chores)
            await self._end_sandbox()
        finally:
            if self._lease:
                self._lease.close()
        if self._temporary:
            await asyncio.to_thread(self._temporary.remove)

    # Cells

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait until the calls before this one are over, with a cancelled one stopped."""
        self.check_open()
        if self._holder is asyncio.current_task():
            raise SandboxError("A callback cannot wait for another call, which waits for the callback's own.")
        async with self._turn:
            while self._chores:
                await asyncio.wait(self._chores)
            self.check_open()
            self._holder = asyncio.current_task()
            try:
                yield
            finally:
                self._holder, cell, self._cell = None, self._cell, None
                if cell and not cell.over.is_set() and not self._closing:
                    self._chore(self._stop(cell))

    async def begin(self, cell: Cell, timeout: float | None) -> None:
        """Send a cell, in one's turn."""
        self._used = channels = self._channels
        assert channels
        if timeout is not None and not channels.closed.is_set():
            try:
                await self.control(lambda sandbox: sandbox.set_timeout(cell.id, timeout))
            except SandboxError:
                if not await _set_within(channels.closed, _NOTICE):
                    raise
        self._cell = cell
        channels.send(cell)

    async def interrupt(self) -> None:
        if self._cell:
            await self._stop(self._cell)

    async def _stop(self, cell: Cell) -> None:
        await _set_within(cell.begun, _BEGINNING)
        if not cell.over.is_set():
            with suppress(SandboxError):  # The sandbox has ended, and the cell with it.
                await self.control(lambda sandbox: sandbox.interrupt(cell.id))
        await cell.over.wait()


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
