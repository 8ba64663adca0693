"""One handle's connection to a kernel: its record, its lease, and the channels of its present sandbox.

A kernel may have several handles, in any processes of its user. The one that made it is its *owner*, until
someone detaches it.
"""

import asyncio
import logging
import os
import signal
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from .. import records
from ..client.lease import Lease
from ..control import pausing, sandboxes
from ..errors import Code, SandboxError
from ..policy.bounds import check_detach
from ..protocol.checkpoints import Origin
from ..records import Record
from ..storage import paused
from ..system import locks
from .asking import Asker, OnAsk
from .channels import Channels
from .history import History
from .settings import Launch

_ENDING = 20.0  # Seconds that a sandbox has to end in an orderly way, and then once more when it is killed.
_GLANCE = 0.2  # Seconds between looks at an exit status, which another task may have read.
_RETRY = 0.005  # Seconds between attempts on a lock.
_KILLED = "Sandbox %s did not exit in time and was killed. Files that it had open may lack their last writes."
_RESTARTED = "Another caller has restarted this sandbox, so its variables are lost."

_log = logging.getLogger(__name__)


class Attachment:
    launch: Launch

    def __init__(self, state: Path, kernel_id: str, record: Record, on_ask: OnAsk, made_it: bool) -> None:
        self.state, self.id, self.record = state, kernel_id, record
        self.history = History(state, kernel_id)
        self.channels: Channels | None = None
        self.notes: list[str] = []  # For the next result.
        self._lease = Lease(state)
        self._on_ask = on_ask
        self._made_it = made_it
        self._hold: records.Hold | None = None
        self._folder = records.folder_of(state, kernel_id)

    @property
    def is_detached(self) -> bool:
        return self._lease.detached

    @property
    def is_owner(self) -> bool:
        return self._made_it and not self.is_detached

    @property
    def ends_with_handle(self) -> bool:
        """An owner whose supervisor has gone may find that another caller has since resumed the kernel."""
        is_anothers = not self._lease.is_open and pausing.has_warden(self.state, self.id)
        return self.is_owner and not self.is_paused and not is_anothers

    @property
    def is_up(self) -> bool:
        return bool(self.channels and self.channels.is_up)

    @property
    def is_paused(self) -> bool:
        return paused.exists(self.state, self.id)

    @property
    def is_ready(self) -> bool:
        """An owner's warden stays for a pause, and resumes by itself. That of a detached kernel leaves."""
        return self.is_up and not (self.is_detached and self.is_paused)

    @asynccontextmanager
    async def locked(self, name: str, shared: bool = False) -> AsyncIterator[None]:
        """Hold one of the locks in the record's folder. If that folder has gone, there is none to take."""
        try:
            fd = os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            fd = os.memfd_create(name)
        try:
            while not locks.acquire(fd, shared=shared, timeout=0):
                await asyncio.sleep(_RETRY)
            yield
        finally:
            locks.release(fd)  # A child that was forked meanwhile has the descriptor too.
            os.close(fd)

    # Getting a sandbox

    async def start(self, origin: Origin | None) -> None:
        await self._take_hold()
        async with self.locked("launching"):
            await self._begin(await self._describe(), checkpoint=origin)

    async def restart(self, keep_clocks: bool) -> None:
        if not self.is_owner and not records.read(self.state, self.id):
            raise self.ended()
        await self._take_hold()
        async with self.locked("launching"):
            self.record = records.read(self.state, self.id) or self.record
            launch = await self._describe()
            if not self._lease.is_open:
                await self._join()
            if self._lease.refusal:  # A refusal must come while the present sandbox still runs.
                raise SandboxError(self._lease.refusal, code=Code.REFUSED)
            if self.is_detached:
                check_detach(launch.claim.ceilings)
            await self._end_sandbox(for_good=False)
            await asyncio.to_thread(self.history.restarting)
            self.record = msgspec.structs.replace(self.record, restarts=self.record.restarts + 1)
            await self._begin(launch, restart=True, keep_clocks=keep_clocks)

    async def reach(self) -> bool:
        """Connect to the kernel's present sandbox, or resume it. Returns False if it has ended."""
        if (mark := paused.read(self.state, self.id)) and mark.has_expired:
            await asyncio.to_thread(pausing.end, self.state, self.id, "lifetime")
        if not records.read(self.state, self.id):
            return False
        await self._take_hold()
        async with self.locked("launching"):
            if self.is_ready:
                return True
            if not (record := records.read(self.state, self.id)):
                return False
            if self.channels and record.restarts != self.record.restarts:
                self.notes.append(_RESTARTED)
            self.record = record
            deadline = time.monotonic() + _ENDING
            while True:
                has_warden = pausing.has_warden(self.state, self.id)
                if not (mark := paused.read(self.state, self.id)):
                    return has_warden and await self._connect()
                if not has_warden:
                    await self._resume(mark)
                    return True
                if await self._has_staying_warden() and await self._connect():
                    return True
                if time.monotonic() > deadline:
                    raise SandboxError("The sandbox is still being paused. Try again.", code=Code.TIMEOUT)
                await asyncio.sleep(_RETRY)

    async def _has_staying_warden(self) -> bool:
        with suppress(SandboxError):
            status = (await asyncio.to_thread(sandboxes.get, self.id, self.state)).status
            return status.state != "ended" and not (status.detached and status.state == "paused")
        return False

    async def _resume(self, mark: paused.Mark) -> None:
        """The caller holds the lock for launches, so that of two who race, the other only connects."""
        launch = await self._describe()
        if not self._lease.is_open:
            await self._join()
        if self._lease.refusal:  # That lease is about to end, and this process's own supervisor can do it.
            self._lease.close()
        await self._begin(launch, checkpoint=Origin(self.id, mark.checkpoint))
        await asyncio.to_thread(self.history.skip_to_end)

    async def _take_hold(self) -> None:
        self._hold = await asyncio.to_thread(records.Hold, self.state, self.id)

    async def _describe(self) -> Launch:
        if self.record.key is None:
            self.record = msgspec.structs.replace(self.record, key=os.urandom(16).hex())
        return await asyncio.to_thread(Launch, self.id, self.record)

    async def _join(self) -> bool:
        if joined := await self._lease.join(self.id):
            self._made_it = False
        return joined

    async def _connect(self) -> bool:
        if self.record.key is None:
            raise SandboxError(
                f"{self.id} is the kernel of a notebook. Use it there, or fork it.", code=Code.REFUSED
            )
        launch = await self._describe()
        if not (self._lease.is_open or await self._join()):
            return False
        await asyncio.to_thread(self.history.skip_to_end)
        channels = Channels(self.record.key.encode(), self._folder)
        with suppress(FileNotFoundError, ConnectionError):  # The sandbox is ending.
            await channels.connect()
            await self._use(channels, launch)
        return channels.is_up

    async def _begin(self, launch: Launch, **claimed: object) -> None:
        assert self.record.key
        await asyncio.to_thread(records.write, self.state, self.id, self.record)
        channels = Channels(self.record.key.encode(), self._folder)
        self.channels = self.channels or channels
        try:
            channels.listen()
            await channels.connect()
            claim = msgspec.structs.replace(launch.claim, detached=not self.is_owner, **claimed)
            await self._lease.launch(launch.order, claim, channels.listeners)
        except BaseException:
            channels.close()
            raise
        await self._use(channels, launch)

    async def _use(self, channels: Channels, launch: Launch) -> None:
        if self.channels and self.channels is not channels:
            self.channels.close()
        self.channels, self.launch = channels, launch
        weakref.finalize(self, channels.abandon).atexit = False  # The event loop would keep them open.
        try:
            await channels.ready()
            if self._on_ask and launch.claim.policy.unlisted_hosts == "ask":
                asker = Asker(await asyncio.to_thread(sandboxes.get, self.id, self.state), self._on_ask)
                channels.on_close = asker.stop
                await asker.start()
        except BaseException:
            channels.close()
            raise

    def ended(self) -> SandboxError:
        detail = self.history.last_words()
        text = f"The sandbox {self.id} has ended. {detail}" if detail else f"There is no sandbox {self.id}."
        return SandboxError(text, code=Code.NOT_FOUND)

    # Letting it go

    async def detach(self) -> None:
        async with self.locked("launching"):
            if self.is_paused and not pausing.has_warden(self.state, self.id):  # Its supervisor has gone.
                check_detach(self.launch.claim.ceilings)
                self._made_it = False
                return self._lease.close()
            await self._lease.detach()
        with suppress(SandboxError):  # Once the warden has answered, the record of this is in the log.
            sandbox = await asyncio.to_thread(sandboxes.get, self.id, self.state)
            if self.is_paused:
                await asyncio.to_thread(pausing.wait_until_left, sandbox)

    async def pause(self) -> None:
        if not self.is_paused:
            sandbox = await asyncio.to_thread(sandboxes.get, self.id, self.state)
            await asyncio.to_thread(pausing.pause, sandbox, self.state)

    def disconnect(self) -> None:
        """An owner's sandbox ends with this. Any other handle can ``reach`` its kernel again."""
        if self._hold:
            self._hold.release()
        self._lease.close()
        if self.channels:
            self.channels.close()

    async def close(self) -> None:
        """End the kernel for all its handles, and remove what is kept of it."""
        try:
            if not self._lease.is_open and pausing.has_warden(self.state, self.id):
                await self._join()
            await self._end_sandbox(for_good=True)
        finally:
            self.disconnect()
        await asyncio.to_thread(self._remove)

    def _remove(self) -> None:
        pausing.end(self.state, self.id, "shutdown")
        records.forget(self.state, self.id, even_if_held=True)
        if self.record.temporary:  # Its record may have been deleted, or never written.
            records.remove_temporary(self.state, self.record.temporary, apart_from=self.id)

    async def _end_sandbox(self, for_good: bool) -> None:
        lease = self._lease
        if self.channels:
            self.channels.on_close()
        runs = await lease.poll() is None
        lease.shut_down(for_good)
        if runs:
            if (status := await self._exit_status()) is None:
                lease.signal(signal.SIGKILL)
                await self._exit_status()
            if status in (None, -signal.SIGKILL):
                _log.warning(_KILLED, self.id)
        if self.channels:
            self.channels.close()

    async def _exit_status(self) -> int | None:
        deadline = time.monotonic() + _ENDING
        while self._lease.status is None and (left := deadline - time.monotonic()) > 0:
            await self._lease.poll(min(left, _GLANCE))
        return self._lease.status
