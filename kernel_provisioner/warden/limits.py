"""Enforces the limits while a kernel serves: it feeds the clocks, samples the cgroup and stops cells."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from ..errors import Code, SandboxError
from ..gates.channels.requests import Request, Stop
from ..policy import raising, remedy, show_size
from ..protocol.agent import Ping, StopCell
from ..protocol.base import Done
from ..protocol.launch import Claim
from .clocks import INTERRUPT, LOST, Trip
from .context import Context
from .lifecycle import Ending, Stopped
from .recorder import Recorder
from .starvation import Starvation

_TICK = 0.05  # Seconds between looks at the clocks while something runs.
_SAMPLE = 0.5  # Seconds between samples of the CPU and memory.
_PULSE = 10.0  # Seconds between pings of a microVM.
_BALLOON_PULSE = 2.0  # The same where the replies steer a balloon.


def boot_time() -> float:
    """The clock of ``lifetime``, which runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def out_of_memory(recorder: Recorder, limit: int | None) -> Stopped:
    """Log that the sandbox ran out of memory, and return the event that ends it."""
    what = f"its memory limit of {show_size(limit)}" if limit else "memory"
    text = f"The sandbox ran out of {what}. {LOST}" + (f" {raising('memory', limit)}" if limit else "")
    recorder.limit("memory", limit, "destroyed", text)
    return Stopped(Ending("memory", Stop("SandboxOutOfMemory", text)))


def with_lower_memory(claim: Claim, limit: int | None) -> Claim:
    """The claim of a microVM that has less than the default ``memory``. All that shows the limit reads it."""
    default = claim.policy.memory
    if not limit or not default or default <= limit:
        return claim
    claim.remedies.use()
    note = (
        f"This microVM has {show_size(limit)} of memory, and not half the machine's, to keep its snapshot "
        f"small. {remedy('memory', show_size(default >> 30 << 30), purpose='To choose its size')}"
    )
    return structs.replace(claim, policy=replace(claim.policy, memory=limit), notes=[*claim.notes, note])


class Limits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._woken = asyncio.Event()
        self._stopping: dict[Request, asyncio.Future[Done]] = {}
        self._starvation: dict[Request, Starvation] = {}
        self._told_of: float | None = None  # The lifetime whose end a cell has been told of.

    def wake(self) -> None:
        self._woken.set()

    async def stopped(self, request: Request) -> None:
        """If a limit stopped ``request``, wait until the agent has ended the processes that it started."""
        try:
            if stopping := self._stopping.pop(request, None):
                await stopping
        finally:
            self._starvation.pop(request, None)

    def _starved(self, request: Request) -> float:
        return self._starvation[request].lost() if request in self._starvation else 0.0

    async def keep_time(self) -> None:
        context, lifetime, sampled = self._context, self._context.lifetime, time.monotonic()
        while not context.lifecycle.ending:
            self._woken.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK if context.gate.running else _SAMPLE):
                    await (asyncio.Future() if context.gate.running else self._woken.wait())
            self.advance()
            if warning := lifetime.warning(boot_time()):
                context.recorder.limit("lifetime", lifetime.limit, "warned", warning)
            self.tell_of_lifetime()
            if expired := lifetime.trip(boot_time()):
                self._trip(expired)
            if (now := time.monotonic()) - sampled >= _SAMPLE and not context.lifecycle.ending:
                sampled = now
                self._sample(now)

    async def keep_pinging(self) -> None:
        """A runtime that hangs does not exit, and would hold a cell until its time limit, if it has one."""
        sandbox = self._context.sandbox
        pause = 0.0 if sandbox.balloon else _PULSE  # A balloon must know what was free before the first cell.
        while not self._context.lifecycle.ending:
            await asyncio.sleep(pause)
            await self._context.checkpoints.settled()
            pause = _BALLOON_PULSE if sandbox.balloon else _PULSE
            try:
                pong = await sandbox.agent.ask(Ping(time.time()), sandbox.patience / 4)
                if sandbox.balloon:
                    with suppress(OSError):  # The balloon is busy, or the guest has no driver for it.
                        sandbox.balloon.send(b"%d" % pong.free_mib)
            except SandboxError as error:  # If the guest has ended instead, the warden knows that already.
                if error.code is Code.TIMEOUT and self._context.checkpoints.is_settled:
                    text = f"{sandbox.prepared.title} has not answered for {sandbox.patience / 4:g} s."
                    self._context.feed(Stopped(Ending.lost("lost", text)))

    def tell_of_lifetime(self) -> None:
        """Only a cell that runs now is told. A note that waited for the next cell would be out of date."""
        gate, lifetime = self._context.gate, self._context.lifetime
        is_due = self._told_of != lifetime.limit and any(each.shows_output for each in gate.running)
        if is_due and (notice := lifetime.notice(boot_time())):
            self._told_of = lifetime.limit
            gate.note(notice)

    def advance(self) -> None:
        if not self._context.lifecycle.ending:
            running, asking = self._context.gate.running, self._context.questions.waiting_cells
            for trip in self._context.clocks.advance(time.monotonic(), running, asking, self._starved):
                self._trip(trip)

    def _sample(self, now: float) -> None:
        context, cgroup, limit = (
            self._context,
            self._context.sandbox.cgroup,
            self._context.claim.policy.memory,
        )
        for trip in context.clocks.charge(now, cgroup.cpu_seconds()):
            self._trip(trip)
        if "memory" in cgroup.weaker and limit and cgroup.usage().memory > limit:
            context.feed(out_of_memory(context.recorder, limit))
        context.sandbox.charge_scratch()

    def _trip(self, trip: Trip) -> None:
        context = self._context
        if trip.setting == INTERRUPT:
            context.recorder.record("policy", {"action": INTERRUPT, "detail": trip.stop.text})
        else:
            action = "interrupted" if trip.request else "destroyed"
            context.recorder.limit(trip.setting, trip.value, action, trip.stop.text)
        if trip.request is None:
            return context.feed(Stopped(Ending(trip.setting, trip.stop, stays=trip.setting == "lifetime")))
        trip.request.stop, trip.request.waiting = trip.stop, False
        self._starvation[trip.request] = Starvation(context.sandbox)
        self._stopping[trip.request] = context.sandbox.agent.request(StopCell())
