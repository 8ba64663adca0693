"""What a log says of a kernel's rewinds, and of variables that a checkpoint could bring back. No I/O."""

from typing import Any

from ..audit import Record

_INTENDED = ("shutdown", "released", "killed", "lifetime", "paused")  # No variables are missed after these.


def is_automatic_checkpoint(record: Record) -> bool:
    return (
        record["type"] == "sandbox" and record.get("event") == "checkpoint" and bool(record.get("automatic"))
    )


class Rewinds:
    """Takes a log's ``sandbox`` records in order. The panel makes its two offers from what this keeps."""

    def __init__(self) -> None:
        #: The present sandbox's last rewind. Its ``previous`` checkpoint takes it back.
        self.last: dict[str, Any] | None = None
        #: Why the variables were lost, and the last ``checkpoint`` before that.
        self.loss: dict[str, Any] | None = None
        self._latest: str | None = None  # The checkpoint that the present sandbox last took or restored.
        self._is_running = False

    def add(self, record: Record) -> None:
        event, checkpoint = record.get("event"), _name(record.get("checkpoint"))
        if event == "start":
            if self._is_running:  # The last warden died before it could log its end.
                self._end(record["seq"], "lost")
            self._is_running = True
        elif event == "end":
            self._end(record["seq"], _name(record.get("reason")))
        elif event in ("checkpoint", "resume"):
            self._latest = checkpoint
        elif event == "rewind" and record.get("outcome") == "ok":
            self._latest, self.loss = checkpoint, None
            previous = _name(record.get("previous"))
            self.last = {"seq": record["seq"], "checkpoint": checkpoint, "previous": previous}

    def _end(self, seq: int, reason: str | None) -> None:
        if reason in _INTENDED:
            self.loss = None
        elif self._latest:
            self.loss = {"seq": seq, "reason": reason, "checkpoint": self._latest}
        self.last, self._latest, self._is_running = None, None, False


def _name(value: object) -> str | None:
    """A log that was tampered with may hold anything."""
    return value[:200] if isinstance(value, str) else None
