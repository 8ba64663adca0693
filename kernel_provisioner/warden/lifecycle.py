"""A sandbox's states, and what moves it between them. No I/O: events and the time go in, commands come out.

- An event that ``TRANSITIONS`` does not list for the present state is ignored.
- A sandbox ends once, and the first reason stands.
- When a part of a serving sandbox goes away, the end waits briefly for the cause, such as the kernel's exit.
- A serving kernel that is no longer wanted first gets a bounded time to exit, so that it flushes its files.
- After its end a sandbox still answers in the kernel's name, so that its clients learn the reason.
"""

import signal
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import Self, assert_never

from ..gates.channels.requests import Stop
from .clocks import LOST

GRACE = 8.0  # Seconds that a kernel has to exit when the warden asks it to.
_CAUSE = 0.3  # Seconds to wait for the cause after the whole machine has died.
_LINGER = 1.0  # Seconds that a client has to read why its cell stopped, before it sees the kernel dead.


class State(StrEnum):
    STARTING = auto()
    POOLED = auto()
    CLAIMED = auto()
    IDLE = auto()
    BUSY = auto()
    SAVING = auto()
    REWINDING = auto()  # The guest is being replaced, or ended for a pause.
    PAUSED = auto()
    RESTARTING = auto()  # The kernel has been asked to shut down, perhaps to start another.
    ENDED = auto()


@dataclass(frozen=True)
class Ending:
    reason: str  # For the audit log.
    stop: Stop  # For the cells that are open.
    cause: str = ""  # For a launch error, if the text of ``stop`` does not suit one.
    orderly: bool = False  # The guest gets a moment to write out its scratch disk.
    # The kernel seems to live on, so that whoever runs a cell later learns why it cannot.
    stays: bool = False

    @classmethod
    def lost(cls, reason: str, cause: str, orderly: bool = False) -> Self:
        return cls(reason, Stop("SandboxLost", f"{cause} {LOST}"), cause, orderly)


# The warden leaves, and the kernel lives on in its checkpoint.
PAUSED = Ending("paused", Stop("SandboxPaused", "The sandbox is paused, and can be resumed."))


class Progress(Enum):
    """The events that carry no data."""

    RESUMED = auto()
    CLAIMED = auto()
    OPENED = auto()  # The kernel is in its project and under its limits, and its channels are open.
    CELL_STARTED = auto()
    CELLS_FINISHED = auto()
    SAVE_BEGAN = auto()
    REWIND_BEGAN = auto()
    SETTLED = auto()  # After either of those, the kernel takes requests again.
    PAUSED = auto()
    SHUTDOWN_REQUESTED = auto()
    DRAINED = auto()  # The last messages of a kernel that exited have arrived.
    DEADLINE_PASSED = auto()
    DESTROYED = auto()


@dataclass(frozen=True)
class KernelExited:
    status: int


@dataclass(frozen=True)
class PartLost:
    """A gate, the agent, a channel or the machine has gone away."""

    text: str
    machine_dead: bool = False


@dataclass(frozen=True)
class Stopped:
    """A limit, a fault or a person has ended the sandbox."""

    ending: Ending


@dataclass(frozen=True)
class Released:
    """Nobody wants the sandbox any longer. ``status`` is the exit status to report, if a signal did this."""

    ending: Ending
    status: int | None = None


@dataclass(frozen=True)
class ShutdownOrdered:
    """This is like ``Released``, but a kernel that serves is first asked to exit."""

    ending: Ending


Event = Progress | KernelExited | PartLost | Stopped | Released | ShutdownOrdered
Kind = Progress | type[KernelExited | PartLost | Stopped | Released | ShutdownOrdered]


class Command(Enum):
    REPORT_READY = auto()
    REHEARSE = auto()
    TAKE_CLAIM = auto()
    REPORT_STARTED = auto()
    SHUT_DOWN_KERNEL = auto()
    DRAIN = auto()
    SET_TIMER = auto()  # For ``Lifecycle.deadline``, in place of any earlier timer.
    DESTROY = auto()
    LEAVE = auto()


def _ends(*kinds: Kind) -> dict[Kind, State]:
    return dict.fromkeys((*kinds, Stopped, Released, ShutdownOrdered), State.ENDED)


def _serving(state: State) -> dict[Kind, State]:
    ends = _ends(Progress.DRAINED, Progress.DEADLINE_PASSED)
    return ends | {KernelExited: state, PartLost: state, ShutdownOrdered: State.RESTARTING}


_SHUTDOWN: dict[Kind, State] = {Progress.SHUTDOWN_REQUESTED: State.RESTARTING}

TRANSITIONS: dict[State, dict[Kind, State]] = {
    State.STARTING: {Progress.RESUMED: State.POOLED, Progress.CLAIMED: State.CLAIMED, **_ends(PartLost)},
    State.POOLED: {Progress.CLAIMED: State.CLAIMED, **_ends(PartLost)},
    State.CLAIMED: {Progress.RESUMED: State.CLAIMED, Progress.OPENED: State.IDLE, **_ends(PartLost)},
    State.IDLE: {
        Progress.CELL_STARTED: State.BUSY,
        Progress.SAVE_BEGAN: State.SAVING,
        **_SHUTDOWN,
        **_serving(State.IDLE),
    },
    State.BUSY: {Progress.CELLS_FINISHED: State.IDLE, **_SHUTDOWN, **_serving(State.BUSY)},
    State.SAVING: {
        Progress.SETTLED: State.IDLE,
        Progress.REWIND_BEGAN: State.REWINDING,
        **_serving(State.SAVING),
    },
    State.REWINDING: {Progress.SETTLED: State.IDLE, Progress.PAUSED: State.PAUSED, **_ends()},
    State.PAUSED: {Progress.REWIND_BEGAN: State.REWINDING, **_ends()},
    State.RESTARTING: _serving(State.RESTARTING),
    State.ENDED: _ends(Progress.DESTROYED, Progress.SHUTDOWN_REQUESTED, Progress.DEADLINE_PASSED),
}


class Lifecycle:
    """``patience`` is the number of seconds that a healthy guest may take over one step."""

    def __init__(self, patience: float) -> None:
        self.state = State.STARTING
        self.ending: Ending | None = None
        self.ordered: Ending | None = None  # It is set while the kernel has its time to exit.
        self.deadline: float | None = None
        self.exit_status: int | None = None
        self.resumed = self.served = self.shutdown_requested = False
        self._patience = patience
        self._suspected = Ending.lost("lost", "")  # The ending if no better cause comes by the deadline.
        self._released = self._destroyed = self._left = False

    def handle(self, event: Event, now: float) -> list[Command]:
        before = self.state
        after = TRANSITIONS[before].get(event if isinstance(event, Progress) else type(event))
        if after is None or self._left or not self._is_expected(event, now):
            return []
        self.state = after
        commands = self._effects(event, before, now)
        if self._destroyed and (self._released or self.shutdown_requested or not self.served):
            self._left = True
            return [Command.LEAVE]
        return commands

    def _is_expected(self, event: Event, now: float) -> bool:
        """Whether the event can follow what has happened. A stale timer, for one, cannot."""
        match event:
            case Progress.RESUMED | Progress.OPENED:
                return self.resumed == (event is Progress.OPENED)
            case KernelExited() | Progress.DRAINED:
                return (self.exit_status is None) == isinstance(event, KernelExited)
            case Progress.DEADLINE_PASSED:
                return self.deadline is not None and now >= self.deadline
            case Progress.REWIND_BEGAN:  # A guest whose end is awaited cannot be replaced.
                return self.deadline is None and self.exit_status is None
        return not (event is Progress.DESTROYED and self._destroyed)

    def _effects(self, event: Event, before: State, now: float) -> list[Command]:
        match event:
            case Progress.RESUMED:
                self.resumed = True
                return [Command.REPORT_READY, *([Command.REHEARSE] if self.state is State.POOLED else [])]
            case Progress.CLAIMED:
                return [Command.TAKE_CLAIM]
            case Progress.OPENED:
                self.served = True
                return [Command.REPORT_STARTED]
            case Progress.CELL_STARTED | Progress.CELLS_FINISHED:
                return []
            case Progress.SAVE_BEGAN | Progress.REWIND_BEGAN | Progress.SETTLED | Progress.PAUSED:
                return []
            case Progress.SHUTDOWN_REQUESTED:
                self.shutdown_requested = True
                return []
            case KernelExited(status):
                self.exit_status = status
                return [Command.DRAIN]
            case Progress.DRAINED:
                return self._end(self._after_exit(before))
            case PartLost():
                if not self.served:
                    return self._end(Ending.lost("fault", event.text))
                return self._suspect(event, now)
            case ShutdownOrdered(ending):
                self._released = True
                return self._end(ending) if self.state is State.ENDED else self._order_exit(ending, now)
            case Progress.DEADLINE_PASSED:
                if self.ordered and not self.ending and self.exit_status is None:
                    self.exit_status = -signal.SIGKILL
                self._released |= self._destroyed
                return self._end(self._suspected)
            case Stopped(ending):
                return self._end(ending)
            case Released(ending, status):
                self._released, self.exit_status = True, status or self.exit_status
                return self._end(ending)
            case Progress.DESTROYED:
                self._destroyed = True
                return [] if self.ending and self.ending.stays else self._wait_until(now + _LINGER)
        assert_never(event)

    def _order_exit(self, ending: Ending, now: float) -> list[Command]:
        if self.ordered:
            return []
        self.ordered = replace(ending, orderly=True)
        late = f"The kernel did not exit within {GRACE:g} s, so its open files may lack their last writes."
        self._suspected = Ending.lost(ending.reason, f"{ending.cause} {late}", orderly=True)
        return [Command.SHUT_DOWN_KERNEL, *self._wait_until(now + GRACE)]

    def _after_exit(self, before: State) -> Ending:
        if self.ordered:
            return self.ordered
        if before is State.RESTARTING:
            return Ending.lost("shutdown", "The kernel was shut down.", orderly=True)
        status = self.exit_status or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return Ending.lost("exited", f"The kernel's process {how}.", orderly=True)

    def _suspect(self, lost: PartLost, now: float) -> list[Command]:
        wait = _CAUSE if lost.machine_dead else self._patience / 30
        if (
            self.shutdown_requested or self.ordered
        ):  # A kernel closes its channels before it runs its exit handlers.
            wait = self._patience
        if self.deadline is not None and self.deadline <= now + wait:
            return []
        self._suspected = Ending.lost("lost", lost.text)
        return self._wait_until(now + wait)

    def _wait_until(self, deadline: float) -> list[Command]:
        self.deadline = deadline
        return [Command.SET_TIMER]

    def _end(self, ending: Ending) -> list[Command]:
        if self.ending:
            return []
        self.ending, self.deadline = ending, None
        return [Command.DESTROY]
