"""Measures how long a busy host has kept a guest from running, which does not count against its grace."""

import time

from ..protocol.agent import CountProcesses
from .sandbox import Sandbox


def lost_time(passed: float, ran: float, waited: float, silent: float) -> float:
    """The seconds of ``passed`` that the guest did not get.

    Its threads ``ran`` and ``waited`` for a CPU, and its agent was ``silent`` at first. Time in which it ran
    always counts, so a guest gains no CPU by keeping its own threads waiting.
    """
    return max(0.0, min(max(waited, silent), passed - ran))


class Starvation:
    """Create it just before the cell is told to stop."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._cgroup = sandbox.cgroup
        self._began, self._ran = time.monotonic(), self._cgroup.cpu_seconds()
        self._waited = self._cgroup.cpu_waits()
        self._answered: float | None = None
        sandbox.agent.request(CountProcesses()).add_done_callback(self._on_answer)

    def _on_answer(self, _: object) -> None:
        self._answered = time.monotonic()

    def lost(self) -> float:
        now, ran = time.monotonic(), self._cgroup.cpu_seconds() - self._ran
        waits = self._cgroup.cpu_waits().items()
        waited = sum(max(0.0, seconds - self._waited.get(thread, 0.0)) for thread, seconds in waits)
        return lost_time(now - self._began, ran, waited, (self._answered or now) - self._began)
