"""What a supervisor asks before it starts a sandbox, and whom it tells afterwards."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from .. import records
from ..backends import snapshots
from ..protocol.launch import Order
from . import cleanup

Reservation = Callable[[], None]  # Calling it gives the place back.


class Admission(Protocol):
    log: str  # Where a person finds the diagnostic log.

    def reserve(self, order: Order, pooled: bool) -> Reservation:
        """A place for a kernel, or for a sandbox in the pool. Raises SandboxError if there is none."""

    def launched(self, isolation: str | None, seconds: float) -> None:
        """A launch is over. ``isolation`` is None if it failed."""

    def log_written(self, kernel_id: str) -> None: ...

    def keep_house(self, retention: float | None) -> object:
        """Remove what is stale or has expired. This runs as a chore."""


class OpenAdmission:
    """A user's own supervisor has no quotas, and nobody to report to."""

    def __init__(self, state: Path, home: Path) -> None:
        self.log = str(home / "log")
        self._state = state

    def reserve(self, order: Order, pooled: bool) -> Reservation:
        return lambda: None

    def launched(self, isolation: str | None, seconds: float) -> None: ...

    def log_written(self, kernel_id: str) -> None: ...

    def keep_house(self, retention: float | None) -> None:
        cleanup.collect(self._state)
        records.collect(self._state)
        cleanup.expire(self._state, retention)
        snapshots.collect(self._state)
