"""One kernel id's life: one handle's hold on it, and whose turn it is to run a cell."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

from ..client.state import state_home
from ..control import checkpoints, sandboxes
from ..errors import Code, SandboxError
from ..records import Record
from ..system.paths import checked_name
from . import forking
from .asking import OnAsk
from .attachment import Attachment
from .channels import Cell, Channels, Replayed
from .forking import Plan
from .history import History
from .settings import Launch, new_record

T = TypeVar("T")

CLOSED = "This sandbox has been closed. Make a new one."
_BEGINNING = 1.0  # Seconds to wait for a cell to begin before stopping it: an idle kernel ignores SIGINT.
# A control request can fail because the sandbox has just ended. Its channels then close within this time.
_NOTICE = 2.0


class Kernel:
    def __init__(self, settings: Mapping[str, Any], labels: dict[str, str], on_ask: OnAsk = None) -> None:
        self.id = str(uuid.uuid4())
        self.labels = labels
        self.started = False
        self._settings = settings
        self.on_ask = on_ask
        self._attachment: Attachment | None = None
        self.stays = False  # This handle has detached the kernel, so the end of its block leaves it running.
        self._used: Channels | None = None
        self._cell: Cell | None = None
        self._turn = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None
        # What goes on even if its caller is cancelled, and what the next cell must wait for.
        self._chores: set[asyncio.Task[Any]] = set()
        self._starting = asyncio.Lock()
        self._closing: asyncio.Task[None] | None = None

    @property
    def attachment(self) -> Attachment:
        assert self._attachment
        return self._attachment

    @property
    def launch(self) -> Launch:
        return self.attachment.launch

    @property
    def history(self) -> History:
        return self.attachment.history

    @property
    def answers(self) -> bool:
        """Whether the sandbox that got the latest cell is still there."""
        return bool(self._used and not self._used.closed.is_set())

    async def restart_if_lost(self) -> None:
        """The clocks run on, as after a model's restart."""
        try:
            if await self.control(lambda sandbox: sandbox.status.state) != "ended":
                return
        except SandboxError as error:
            if error.code is not Code.NOT_FOUND:
                raise
        await self.restart(keep_clocks=True)

    async def control(self, act: Callable[[sandboxes.RunningSandbox], T]) -> T:
        self.check_open()
        await self._reach()
        return await asyncio.to_thread(lambda: act(sandboxes.get(self.id, self.launch.state)))

    def check_open(self) -> None:
        if self._closing:
            raise SandboxError(CLOSED)
        self.check_started()

    def check_started(self) -> None:
        if not self.started:
            raise SandboxError("This sandbox has not been started. Use `async with`, or await its start().")

    def _chore(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def done(task: asyncio.Task[T]) -> None:
            self._chores.discard(task)
            if not task.cancelled():
                task.exception()  # It is for the caller, if that still waits.

        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(done)
        return task

    async def _see_through(self, work: Coroutine[Any, Any, T]) -> T:
        await asyncio.wait([task := self._chore(work)])
        if task.cancelled():
            raise SandboxError(CLOSED)
        return task.result()

    # Sandboxes

    async def start(self, fork: Plan | None = None, detached: bool = False) -> None:
        if self._closing:
            raise SandboxError(CLOSED)
        try:
            await self._see_through(self._start(fork, detached))
        except BaseException:
            await self.close()
            raise

    async def _start(self, fork: Plan | None, detached: bool) -> None:
        async with self._starting:
            if not self.started:
                state = await asyncio.to_thread(state_home)
                record = (
                    fork.record if fork else await asyncio.to_thread(new_record, self._settings, self.labels)
                )
                self._attachment = Attachment(state, self.id, record, self.on_ask, made_it=not detached)
                await self._attachment.start(fork.origin if fork else None)
                self.started = True

    async def connect(self, kernel_id: str) -> None:
        """Become a handle of a kernel that exists, in place of ``start``."""
        state = await asyncio.to_thread(state_home)
        self.id = checked_name(kernel_id)
        self._attachment = attachment = Attachment(state, self.id, Record("", {}), self.on_ask, made_it=False)
        try:
            if not await attachment.reach():
                raise attachment.ended()
            if attachment.is_paused:  # Its owner's warden has stayed.
                await asyncio.to_thread(lambda: checkpoints.resume(sandboxes.get(self.id, state)))
        except BaseException:
            attachment.disconnect()
            raise
        self.labels, self.started = attachment.record.labels, True

    async def _reach(self) -> None:
        """Another caller may have restarted or paused the kernel, or this handle may have let go of it."""
        if not self.attachment.is_ready:
            await self._see_through(self.attachment.reach())

    async def restart(self, keep_clocks: bool) -> None:
        self.check_open()
        await self._see_through(self.attachment.restart(keep_clocks))

    async def detach(self) -> None:
        self.check_open()
        if not self.attachment.is_detached:
            await self._see_through(self.attachment.detach())
        self.stays = True

    async def pause(self) -> None:
        async with self.turn(resume=False), self.attachment.locked("calls"):
            await self._see_through(self.attachment.pause())

    async def plan_fork(self, point: str | int | None, labels: dict[str, str]) -> Plan:
        async with self.turn(resume=False), self.attachment.locked("calls", shared=True):
            return await asyncio.to_thread(forking.plan, self.attachment.state, self.id, point, labels)

    async def leave_block(self) -> None:
        if not self.stays:
            await self.close()
        elif not self._closing:
            async with self._turn:
                await self._after_chores()
                self.attachment.disconnect()

    @property
    def ends_with_handle(self) -> bool:
        return bool(self._attachment and self._attachment.ends_with_handle)

    async def close(self, for_good: bool = True) -> None:
        self._closing = self._closing or asyncio.create_task(self._close(for_good))
        await asyncio.shield(self._closing)

    async def _close(self, for_good: bool) -> None:
        for task in self._chores:
            task.cancel()
        await self._after_chores()
        if self._attachment and for_good:
            await self._attachment.close()
        elif self._attachment:
            self._attachment.disconnect()

    async def _after_chores(self) -> None:
        while self._chores:
            await asyncio.wait(self._chores)

    # Cells

    @asynccontextmanager
    async def turn(self, resume: bool = True) -> AsyncIterator[None]:
        """Wait until the calls before this one are over, with a cancelled one stopped."""
        self.check_open()
        if self._holder is asyncio.current_task():
            raise SandboxError("A callback cannot wait for another call, which waits for the callback's own.")
        async with self._turn, AsyncExitStack() as held:
            await self._after_chores()
            self.check_open()
            if resume:
                if not self.attachment.is_owner:  # No other caller may pause it under this call.
                    await held.enter_async_context(self.attachment.locked("calls", shared=True))
                await self._reach()
            self._holder = asyncio.current_task()
            try:
                yield
            finally:
                self._holder, cell, self._cell = None, self._cell, None
                if cell and not (cell.over.is_set() or self._closing or isinstance(cell, Replayed)):
                    self._chore(self._stop(cell))

    async def begin(self, cell: Cell, timeout: float | None) -> None:
        """Send a cell, in one's turn."""
        self._used = channels = self.attachment.channels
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
        elif self.started and not self._closing and self.attachment.is_detached and self.attachment.is_up:
            # The caller that sent the running cell may have died.
            with suppress(SandboxError):
                if start := await asyncio.to_thread(self.history.start_of):
                    await self.control(lambda sandbox: sandbox.interrupt(start["cell_id"]))

    async def _stop(self, cell: Cell) -> None:
        await _set_within(cell.begun, _BEGINNING)
        if not cell.over.is_set() and self.attachment.is_up:
            with suppress(SandboxError):  # The sandbox has ended, and the cell with it.
                await self.control(lambda sandbox: sandbox.interrupt(cell.id))
        await cell.over.wait()


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
