"""The three time limits, as state machines. No I/O: the time and the CPU's use are passed in.

- A request that has run for ``cell_timeout`` is interrupted. If it runs on for ``GRACE``, the sandbox goes.
  Time that a busy host took from the guest is not part of that, up to ``MAX_GRACE`` in all.
- A *task* is code that follows other code with no pause over ``task_gap``. When its running time reaches
  ``task_timeout``, what runs is stopped in the same way, and new code is refused until such a pause.
- A program that owns the sandbox may give one request another limit, stop it, or begin a new task.
- While a person is asked about a cell's connection, only the CPU that is used counts as its running
  time, for up to ``MAX_ASKING`` in all.
- CPU that no running request accounts for counts as running time of the task, above ``IDLE_CPU``.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from ..gates.channels.requests import Request, Stop, ticking
from ..policy import Policy, raising, show_duration

GRACE, MAX_GRACE = 4.0, 30.0
MAX_ASKING = 300.0  # Seconds. The guest decides when to ask, so it must not gain time without end.
IDLE_CPU = 0.15  # Of one core. A kernel that polls for input or sits at a breakpoint stays below it.
_BRIEF = 1.0  # Seconds. Completions and the like belong to a task only if they take longer.
_OVERRUN = 1.0  # Seconds of CPU after the task's limit that may be a blip, such as a garbage collection.
_WARNING = 300.0  # Seconds before the end of the lifetime, or a tenth of a short one.
_AUTOMATIC = 60.0  # Seconds after a crash within which a restart is taken to be Jupyter's own.
_NAMED = 64  # Requests that are remembered by id. A limit for one may arrive before the request does.

INTERRUPT = "interrupt"  # This stands for the setting of a trip that no limit caused.
SURVIVED = "The kernel's variables survived."
LOST = "The sandbox was destroyed, and its variables are lost."


Starved = Callable[[Request], float]  # How long the guest was kept from running since that was interrupted.


class SavedTask(NamedTuple):
    used: float
    last_active: float


class SavedLifetime(NamedTuple):
    saved: float
    began: float
    limit: float | None


@dataclass(frozen=True)
class Trip:
    """A limit has been reached. With a ``request``, interrupt that one; without, destroy the sandbox."""

    setting: str
    value: float
    stop: Stop
    request: Request | None = None
    if_ignored: Stop | None = None  # What the cell is told if the interrupt does not stop it.


def _trip(setting: str, value: float, name: str, what: str, advice: str, request: Request | None) -> Trip:
    def stop(fate: str) -> Stop:
        return Stop(name, f"{what} {fate} {advice}".strip())

    if request is None:
        return Trip(setting, value, stop(f"Code ran on in the background. {LOST}"))
    return Trip(
        setting, value, stop(SURVIVED), request, stop(f"It did not stop when it was interrupted. {LOST}")
    )


class Clocks:
    def __init__(
        self, policy: Policy, cpus: int, now: float, cpu_seconds: float, task: SavedTask | None = None
    ) -> None:
        self.cpu = 0.0  # Cores in use, over the last sample.
        self.task_used = 0.0
        self.task_timeout = policy.task_timeout
        self._policy = policy
        self._cpus = cpus
        self._now = self._active = now
        self._over_since: float | None = None
        self._stopped: dict[Request, tuple[float, Trip]] = {}
        self._graces: dict[Request, float] = {}  # Those that a busy host has lengthened.
        self._sample = now, cpu_seconds
        self._asking: dict[Request, float] = {}  # For how long each has waited for answers.
        self._paused: set[Request] = set()  # Those that have, since the last sample of the CPU.
        self._counted = 0.0  # Running time since the last sample of the CPU.
        self._overrun = 0.0  # Unaccounted CPU time since the task's limit and its grace.
        self._limits: deque[tuple[str, float]] = deque(maxlen=_NAMED)
        self._interrupted: deque[str] = deque(maxlen=_NAMED)
        if task:
            self.task_used, self._active = task

    def carried(self) -> SavedTask:
        """What lets the next sandbox go on with this task."""
        return SavedTask(self.task_used, self._active)

    def set_limit(self, request_id: str, seconds: float) -> None:
        self._limits.append((request_id, seconds))

    def interrupt(self, request_id: str) -> None:
        self._interrupted.append(request_id)

    def limit(self, request: Request) -> float | None:
        """How long ``request`` may run in all."""
        limit = self._own_limit(request) or self._policy.cell_timeout
        return limit and limit + request.extra

    def _own_limit(self, request: Request) -> float | None:
        return dict(self._limits).get(request.message.id) if self._limits else None

    def new_task(self) -> None:
        self.task_used, self._over_since, self.task_timeout = 0.0, None, self._policy.task_timeout
        self._overrun = 0.0

    def refusal(self, request: Request) -> Stop | None:
        """Why no new code may start, if none may."""
        if request.message.id in self._interrupted:  # It waited behind another caller's cell.
            return Stop("KeyboardInterrupt", "The cell was stopped before it began.")
        return None if self._over_since is None else self._task_trip(request).stop

    def exhaustion(self) -> str | None:
        """What to say if the task has no time left. Any use of the CPU then ends the sandbox."""
        if self._over_since is None:
            return None
        gap = show_duration(self._policy.task_gap)
        return f"The task has used up `task_timeout`. Extend it, or try again after a pause of {gap}."

    def extend_task(self, seconds: float) -> None:
        if self.task_timeout is not None:
            self.task_timeout += seconds
            self._over_since, self._overrun = None, 0.0

    def advance(
        self,
        now: float,
        running: Collection[Request],
        asking: Collection[int | None] = (),
        starved: Starved = lambda _: 0.0,
    ) -> list[Trip]:
        """Count the time since the last call, in which ``running`` ran and the cells ``asking`` waited."""
        passed, self._now = now - self._now, now
        self._asking = {each: waited for each, waited in self._asking.items() if each in running}
        timed = []
        for request in ticking(running):
            if request.cell in asking and (waited := self._asking.get(request, 0.0)) < MAX_ASKING:
                self._asking[request] = waited + passed
                self._paused.add(request)
            else:
                timed.append(request)
        for request in timed:
            request.elapsed += passed
        if any(map(_in_task, timed)):
            self.task_used += passed
        if timed:
            self._counted += passed
        if any(map(_in_task, running)):
            self._active = now
        elif now - self._active > self._policy.task_gap:
            self.new_task()
        return self._trips(running, starved)

    def charge(self, now: float, cpu_seconds: float) -> list[Trip]:
        """Take a sample of the sandbox's CPU time. The host cannot tell who used it, only when."""
        (then, before), self._sample = self._sample, (now, cpu_seconds)
        self.cpu = max(0.0, cpu_seconds - before) / (now - then)
        excess = cpu_seconds - before - self._counted * self._cpus - (now - then) * IDLE_CPU
        self._counted, paused, self._paused = 0.0, self._paused, set()
        if excess <= 0:
            return []
        for request in paused:
            request.elapsed += min(excess, now - then)
        self.task_used += excess
        self._active = now
        if self._over_since is None or then - self._over_since < GRACE - 1:
            return []
        self._overrun += excess
        return [self._task_trip(None)] if self._overrun > _OVERRUN else []

    def _trips(self, running: Collection[Request], starved: Starved) -> list[Trip]:
        self._stopped = {each: how for each, how in self._stopped.items() if each in running}
        self._graces = {each: grace for each, grace in self._graces.items() if each in running}
        for request, (since, trip) in self._stopped.items():
            if self._now - since >= self._graces.get(request, GRACE):
                self._graces[request] = min(GRACE + starved(request), MAX_GRACE)
            if self._now - since >= self._graces.get(request, GRACE):
                return [Trip(trip.setting, trip.value, trip.if_ignored or trip.stop)]
        if self._over_since is None and self.task_timeout is not None and self.task_used >= self.task_timeout:
            self._over_since = self._now
        trips = []
        for request in running:
            if request not in self._stopped and (due := self._due(request)):
                self._stopped[request] = self._now, due
                trips.append(due)
        return trips

    def _due(self, request: Request) -> Trip | None:
        if self._over_since is not None and _in_task(request):
            return self._task_trip(request)
        if self._interrupted and request.message.id in self._interrupted:
            return _trip(INTERRUPT, 0, "KeyboardInterrupt", "The cell was stopped.", "", request)
        if (limit := self.limit(request)) is None or request.elapsed < limit:
            return None
        what = f"The cell ran for longer than its limit of {show_duration(limit)}."
        advice = raising("cell_timeout", limit)
        if self._own_limit(request):
            advice = "Raise the call's `timeout`, which stands in for `cell_timeout`, to allow more time."
        return _trip("cell_timeout", limit, "CellTimeout", what, advice, request)

    def _task_trip(self, request: Request | None) -> Trip:
        limit, gap = self.task_timeout or 0.0, show_duration(self._policy.task_gap)
        what = f"This run of cells used up its limit of {show_duration(limit)}."
        advice = f"Cells run again after a pause of {gap} or a restart. {raising('task_timeout', limit)}"
        return _trip("task_timeout", limit, "TaskTimeout", what, advice, request)


def _in_task(request: Request) -> bool:
    return request.executes or request.is_comm or request.elapsed > _BRIEF


class Lifetime:
    """Takes a clock that runs on while the machine sleeps."""

    def __init__(
        self, limit: float | None, now: float, carried: SavedLifetime | None = None, kept: bool = False
    ) -> None:
        self.limit = limit
        self._began = now
        self._warned_of: float | None = None
        if carried and (kept or now - carried.saved < _AUTOMATIC):
            _, self._began, self.limit = carried

    def carried(self, now: float) -> SavedLifetime:
        """What lets the next sandbox go on with this lifetime, if it is ``kept`` or follows a crash."""
        return SavedLifetime(now, self._began, self.limit)

    def left(self, now: float) -> float | None:
        return None if self.limit is None else max(0.0, self._began + self.limit - now)

    def notice(self, now: float) -> str | None:
        """What is to be said at this moment, if the end is near."""
        left = self.left(now)
        if self.limit is None or not left or left > min(_WARNING, self.limit / 10 + 1):
            return None
        return (
            f"This sandbox reaches its lifetime ({show_duration(self.limit)}) in "
            f"{show_duration(max(1, round(left)))}, and its variables are then lost. Save what you need."
        )

    def warning(self, now: float) -> str | None:
        """The notice, once, when it is first due."""
        if self._warned_of == self.limit or not (notice := self.notice(now)):
            return None
        self._warned_of = self.limit
        return notice

    def trip(self, now: float) -> Trip | None:
        if self.limit is None or self.left(now):
            return None
        text = (
            f"The sandbox reached its lifetime of {show_duration(self.limit)}. {LOST} Restart the kernel to "
            f"go on. {raising('lifetime', self.limit)}"
        )
        return Trip("lifetime", self.limit, Stop("SandboxExpired", text))
