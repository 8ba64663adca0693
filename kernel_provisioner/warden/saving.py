"""The steps that take a checkpoint of a sandbox, and those that put a restored guest in its place.

The caller keeps clients' requests away meanwhile. A guest cannot be saved with a stream to the host open, so
each save closes the kernel's channels, and each save or restore ends by opening them again.
"""

import asyncio
import itertools
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from ..errors import Code, GuestFault, SandboxError
from ..gates.channels.kernel import Kernel
from ..gates.network.streams import together
from ..ipc.link import Link
from ..protocol import agent, gates
from ..protocol import checkpoints as messages
from ..protocol.base import R, Request
from ..protocol.worker import Diagnose, StartJob
from ..system.logs import ignoring
from .lifecycle import Ending, PartLost, Stopped

if TYPE_CHECKING:
    from .context import Context

JOB_PATIENCE = 3600.0  # Seconds. A job may copy many gigabytes.

_log = logging.getLogger(__name__)


class Saving:
    def __init__(self, context: "Context") -> None:
        self._context, self._sandbox = context, context.sandbox
        self.readers: list[asyncio.Task[None]] = []  # One for each of the kernel's channels.
        self._holds = itertools.count()

    @contextmanager
    def job(self) -> Iterator[Link[None]]:
        started = self._sandbox.worker.call(StartJob(self._context.claim))
        with closing(Link[None](socket.socket(fileno=started.fds[0]), "checkpoint's job")) as link:
            link.watch(lambda _: None, lambda _: None)
            yield link

    async def ask_job(self, request: Request[R]) -> R:
        with self.job() as job:
            return await job.ask(request, JOB_PATIENCE)

    @asynccontextmanager
    async def unpacked(self, origin: messages.Origin) -> AsyncIterator[messages.Unpacked]:
        with self.job() as job:
            yield await job.ask(messages.Unpack(origin.kernel, origin.checkpoint), JOB_PATIENCE)

    def read(self, kernel: Kernel, readers: list[asyncio.Task[None]]) -> None:
        def on_closed(_: object) -> None:
            if not kernel.is_left:
                self._context.feed(PartLost("The kernel closed its channels.", self._sandbox.dead.is_set()))

        self.readers = readers
        for reader in readers:
            reader.add_done_callback(on_closed)

    async def save(
        self,
        job: Link[None],
        asked: bool,
        keep: Callable[[messages.GateTables], Awaitable[None]] | None = None,
    ) -> messages.GateTables:
        """Returns the gates' tables. The guest goes on if this fails.

        A save that nobody ``asked`` for cuts no connection, and waits only briefly for a busy guest. Once
        ``keep`` has succeeded the guest stays frozen, and the caller must end it.
        """
        sandbox, patience = self._sandbox, self._sandbox.patience
        readiness = patience / 10 if asked else patience / 300
        sandbox.agent.hold()
        try:
            await self._hold_output(readiness)
            await self._needed(self._close_channels())
            try:
                await sandbox.agent.direct.ask(agent.Freeze(asked, readiness), patience)
                await sandbox.files.ask(gates.Cell(None), patience)
                await self._save_frozen(job)
                network = await sandbox.network.ask(gates.SaveNetwork(), patience)
                files = await sandbox.files.ask(gates.SaveFiles(), patience)
                tables = messages.GateTables(network, files, self._context.carried.growth)
                if keep:
                    await keep(tables)
                    return tables
            except SandboxError:
                await self._needed(self._thaw(None))
                raise
            await self._needed(self._thaw(None))
        finally:
            sandbox.agent.release()
        return tables

    async def _needed(self, step: Awaitable[None]) -> None:
        """Take a step without which the kernel cannot go on."""
        try:
            async with asyncio.timeout(self._sandbox.patience):
                await self._unless_broken(step)
        except (SandboxError, OSError) as error:
            text = f"The sandbox failed while it was being saved. {str(error) or 'It did not answer.'}"
            self._context.feed(Stopped(Ending.lost("lost", text)))
            raise GuestFault(text, code=Code.GONE) from error

    async def _unless_broken(self, step: Awaitable[None]) -> None:
        async def work() -> None:
            await step

        await together(work(), self._sandbox.until_broken(), first=True)

    async def _hold_output(self, patience: float) -> None:
        link, held, number = self._sandbox.agent.direct, asyncio.Event(), next(self._holds)
        self._context.gate.on_held = lambda said: held.set() if said == number else None
        link.request(agent.HoldOutput(number))
        try:
            await asyncio.wait_for(held.wait(), patience)
        except TimeoutError:
            link.request(agent.ReleaseOutput(None))
            raise SandboxError("Code in the background keeps the kernel busy.") from None

    async def _close_channels(self) -> None:
        self._sandbox.kernel.hang_up()
        await asyncio.wait(self.readers, timeout=self._sandbox.patience / 10)  # After that, the save fails.
        self._sandbox.kernel.close()

    async def _save_frozen(self, job: Link[None]) -> None:
        if self._sandbox.prepared.save_cuts_control:
            self._sandbox.expect_cut()
            try:
                await job.ask(messages.SaveFrozen(), JOB_PATIENCE)
            except SandboxError:
                await self._needed(self._sandbox.reconnect())
                raise
            return await self._needed(self._sandbox.reconnect())
        try:
            await job.ask(messages.SaveFrozen(), JOB_PATIENCE)
        except SandboxError as error:
            deleted = await self._sandbox.agent.direct.ask(agent.ListDeleted(), self._sandbox.patience)
            if not deleted.paths or "deleted" not in str(error):
                raise
            raise SandboxError(
                f"This release of gVisor cannot save a file that is deleted but still open: "
                f"{', '.join(map(repr, deleted.paths))}. Close it, and try again."
            ) from error

    async def _thaw(self, restored: agent.Restoration | None) -> None:
        sandbox = self._sandbox
        network = sandbox.routing.guest if restored else None
        thawing = sandbox.agent.direct.request(
            agent.Thaw(time.time(), os.urandom(32).hex(), bool(restored), network)
        )
        await together(sandbox.agent.direct.within(sandbox.patience, thawing), sandbox.accept_channels())
        if self._context.lifecycle.served:
            gate, publishes = self._context.gate, asyncio.Event()
            gate.on_held = lambda _: publishes.set()
            self.read(sandbox.kernel, gate.attach(sandbox.kernel))
            with suppress(TimeoutError):  # A thread that holds the interpreter's lock for long is no fault.
                await asyncio.wait_for(publishes.wait(), sandbox.patience / 6)
        await sandbox.agent.direct.request(agent.ReleaseOutput(restored))

    async def restore(self, origin: messages.Origin, unpacked: messages.Unpacked, project: bool) -> None:
        """Give a sandbox that has no guest the one of a checkpoint. ``project`` is as in ``PutBack``."""
        context, sandbox, claim = self._context, self._sandbox, self._context.claim
        served, carried = context.lifecycle.served, context.carried
        sandbox.agent.hold()
        try:
            sandbox.start(unpacked.image)
            sandbox.watch()
            sandbox.lay_out(claim, carried.scratch)
            await self.ask_job(messages.PutBack(origin, project))
            sandbox.claim_gates(claim, carried.growth, unpacked.tables)
            await sandbox.await_gates(claim, carried.rules)
            sandbox.release()
            shown = (context.gate.count, list(context.gate.comms)) if served else (0, [])
            restoration = agent.Restoration(*shown, sandbox.routing.env, forked=origin.kernel != claim.id)
            await self._wake(restoration)
        finally:
            sandbox.agent.release()
        context.recorder.secrets = list({*context.recorder.secrets, *sandbox.routing.secrets})

    async def _wake(self, restoration: agent.Restoration) -> None:
        sandbox = self._sandbox
        # A hostile guest runs while it keeps this answer back, and a new warden's clocks have not yet begun.
        memory = self._context.claim.policy.memory
        loading = min(JOB_PATIENCE, sandbox.patience * (2 + (memory >> 30))) if memory else JOB_PATIENCE
        try:
            await sandbox.agent.direct.ask(agent.Hello(), loading)
            async with asyncio.timeout(sandbox.patience):
                await self._unless_broken(self._thaw(restoration))
                if not self._context.lifecycle.served:
                    sandbox.info = await sandbox.kernel.introduce()
        except (SandboxError, OSError) as error:
            said = [str(error) or "The restored guest does not answer."]
            with ignoring(_log, "read the runtime's output", SandboxError):
                said += sandbox.worker.call(Diagnose()).lines
            raise SandboxError(
                "It could not be restored, perhaps because a file that it had open has gone or is now "
                f"hidden. {' '.join(said)[:600]}"
            ) from error
