"""Predicts whether a save is quick enough to be taken unasked. No I/O."""

BUDGET = 0.45  # Seconds. A cell that arrives during a save waits for it, and should not wait over 0.5 s.

_FIXED = 0.1  # Seconds that a save takes on a quick machine, whatever its size.
_RATE = 1 << 30  # Bytes a second, there.
_RECOVERY = 0.8  # A slow save may have had a passing cause, so each refusal lets the estimate fall by this.


class Pace:
    def __init__(self) -> None:
        self._slowness = 1.0  # How many times longer than on a quick machine a save takes here.

    def allows(self, memory: int) -> bool:
        if self._slowness * (_FIXED + memory / _RATE) <= BUDGET:
            return True
        self._slowness = max(min(1.0, self._slowness), self._slowness * _RECOVERY)
        return False

    def took(self, seconds: float, memory: int) -> None:
        self._slowness = seconds / (_FIXED + memory / _RATE)
