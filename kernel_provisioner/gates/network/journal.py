"""What the gate tells the warden: a record of every attempt, and for a cell a few notes."""

import re
import shlex
from contextlib import suppress

from ...errors import SandboxError
from ...ipc.link import Link
from ...policy.hosts import parse_rule
from ...protocol.gates import Note, Record, ToNetworkGate
from .mask import Mask
from .rules import ADMINISTRATOR, Denied, Rules

MAX_NOTES = 5  # In one cell.
_MAX_TEXT = 1024  # Of a name or a path that the guest chose.
_CONTROL = re.compile(rb"[^ -~]")


class Journal:
    def __init__(self, link: Link[ToNetworkGate]) -> None:
        self.kernel = "ID"
        self.mask = Mask({})
        self.rules = Rules()
        self._link = link
        self._noted: set[str] = set()

    def record(
        self, op: str, host: object, port: int | None, verdict: str, rule: str, **more: object
    ) -> None:
        fields: dict[str, object] = {
            "op": op,
            "host": str(host),
            "port": port,
            "verdict": verdict,
            "rule": rule,
        }
        fields |= {key: value for key, value in more.items() if value is not None}
        clean = {key: self._clean(each) if isinstance(each, str) else each for key, each in fields.items()}
        self._link.send(Record("net", clean))

    def blocked(self, what: str, denial: Denied) -> str:
        """Note a denial. Returns the note."""
        advice = self.how_to_allow(denial.remedy) if denial.remedy else denial.advice
        text = f"Blocked {what}: {denial}. {advice}".strip()
        if not denial.quiet:
            self.note(text)
        return self._clean(text)

    def how_to_allow(self, rule: str) -> str:
        """The command comes last, so that it can be copied with no full stop."""
        with suppress(SandboxError):  # The rule may still hold a word for the reader to replace.
            if not self.rules.may_allow(parse_rule(rule)):
                return ADMINISTRATOR
        command = f"jupyter sandbox allow {self.kernel} {shlex.quote(rule)}"
        return f"Allow it in the Sandbox panel, or on the host (--save keeps it) run: {command}"

    def note(self, text: str) -> None:
        if text in self._noted or len(self._noted) > MAX_NOTES:
            return
        self._noted.add(text)
        if len(self._noted) > MAX_NOTES:
            text = (
                f"More network attempts were blocked or failed. See: jupyter sandbox audit show {self.kernel}"
            )
        self._link.send(Note(self._clean(text)))

    def next_cell(self) -> None:
        self._noted.clear()

    def _clean(self, text: str) -> str:
        data = self.mask.whole(text.encode("ascii", "backslashreplace"))[:_MAX_TEXT]
        return _CONTROL.sub(lambda found: b"\\x%02x" % found[0][0], data).decode()
