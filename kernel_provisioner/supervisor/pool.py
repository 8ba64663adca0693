"""The pool: which wardens wait for a claim, and when another is due. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

IDLE = 600.0  # Seconds after its last claim at which an order's sandboxes are dropped.
MAX_ORDERS = 4  # Kinds of sandbox that are kept waiting. The one that was claimed longest ago gives way.
# Seconds after a claim before a refill, which would compete with that kernel's first cells.
_QUIET, _QUIET_IF_EMPTY = 1.0, 0.25


@dataclass
class _Line(Generic[T]):
    size: int
    claimed: float
    waiting: list[T] = field(default_factory=list)


class Pool(Generic[T]):
    """Keyed by order. At most ``MAX_ORDERS`` times the largest ``pool_size`` wait at a time."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line[T]] = {}

    def __iter__(self) -> Iterator[T]:
        return (warden for line in list(self._lines.values()) for warden in list(line.waiting))

    def take(self, order: str) -> T | None:
        """The warden that has waited longest, which is the likeliest to be ready."""
        line = self._lines.get(order)
        return line.waiting.pop(0) if line and line.waiting else None

    def likeliest(self) -> T | None:
        """The warden that the next claim will take, if that has the order of the last."""
        return next((line.waiting[0] for line in reversed(self._lines.values()) if line.waiting), None)

    def want(self, order: str, size: int, now: float) -> None:
        """A sandbox of this order has started: keep ``size`` more waiting."""
        line = self._lines.pop(order, None) or _Line(size, now)
        line.size, line.claimed = size, now
        self._lines[order] = line

    def add(self, order: str, warden: T) -> None:
        self._lines[order].waiting.append(warden)

    def remove(self, warden: T) -> None:
        """It has died. Its order is not refilled until the next start, so that a failure cannot loop."""
        for line in self._lines.values():
            if warden in line.waiting:
                line.waiting.remove(warden)
                line.size = len(line.waiting)

    def drop(self, order: str) -> list[T]:
        line = self._lines.pop(order, None)
        return line.waiting if line else []

    def surplus(self, now: float) -> list[T]:
        """Take out the wardens that are no longer wanted."""
        dropped = []
        for order, line in list(self._lines.items()):
            crowded = sum(bool(each.size) for each in self._lines.values()) > MAX_ORDERS
            if crowded or not line.size or now - line.claimed > IDLE:
                dropped += self.drop(order)
            while order in self._lines and len(line.waiting) > line.size:
                dropped.append(line.waiting.pop())
        return dropped

    def lacking(self, now: float) -> tuple[str, float] | None:
        """An order that is short of a warden, and the seconds until it should get one."""
        for order, line in reversed(self._lines.items()):
            if len(line.waiting) < line.size:
                return order, max(0.0, line.claimed + (_QUIET if line.waiting else _QUIET_IF_EMPTY) - now)
        return None
