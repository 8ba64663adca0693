"""One entry of a report."""

from typing import Literal, NamedTuple

Status = Literal["ok", "warn", "fail"]
Finding = tuple[Status, str]


class Step(NamedTuple):
    """Only ``text`` may hold something of the user's. A step that could not be tried is a warning."""

    part: str  # "doctor", "plain", or a backend's name.
    check: str
    status: Status
    text: str = ""
    figures: dict[str, float | list[float]] = {}  # noqa: RUF012

    def shown(self) -> tuple[str, Finding]:
        """As one of ``doctor``'s lines."""
        if self.part == "doctor":
            return self.check, (self.status, self.text)
        return self.part, (self.status, f"{self.check}: {self.text}" if self.text else self.check)
