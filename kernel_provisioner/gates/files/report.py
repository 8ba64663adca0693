"""What the gate tells the warden unasked: audit records, and notes for the cell to show.

A record is sent before its change is made, so a gate that is killed leaves no changed file unnamed.
All writes to one file in one cell fold into one record. Where the cell has just created or truncated
the file, a record already names it, and the write record waits so that it can give the total.
"""

import errno
import os
from typing import Any

from ...ipc.link import Link
from ...protocol.gates import FailCell, Grown, Note, Record, ToFilesGate
from .advice import Advice
from .guards.base import Refusal, quoted
from .tree import Share

MAX_NOTES = 10  # For each cell. The log has every refusal.
_MAX_FOLDED = 10_000  # Files remembered for folding; past this, folding starts afresh.


def _named(share: Share, path: str) -> str:
    is_mount = share.area == "mount"
    return quoted(os.path.join(share.target, path).rstrip("/") if is_mount else share.shown(path))


class Report:
    def __init__(self, link: Link[ToFilesGate]) -> None:
        self.advice: Advice | None = None  # It is set at the claim.
        self._link = link
        self._notes: set[str] = set()
        self._reason: str | None = None  # Why the request that is being answered was refused.
        self._said: set[tuple[object, ...]] = set()
        # Bytes that wait for their record; None where the record has gone ahead.
        self._written: dict[tuple[Share, str], int | None] = {}

    def change(self, share: Share, op: str, path: str, **fields: Any) -> None:
        if op in ("delete", "rename"):
            self._flush(share, path)
        if op == "rename":
            self._flush(share, fields["to"])
        if op in ("rename", "link"):
            fields["to"] = share.shown(fields["to"])
        if op == "create":
            self._flush(share, path)
            self._remember(share, path, 0)
        self._file(share, op, path, "allowed", fields)

    def truncate(self, share: Share, path: str, size: int) -> None:
        if self._is_new("truncate", share, path, size):
            self._file(share, "truncate", path, "allowed", {"bytes": size})
        if (share, path) not in self._written:
            self._remember(share, path, 0)

    def write(self, share: Share, path: str, size: int) -> None:
        if (share, path) not in self._written:
            self._remember(share, path, None)
            self._file(share, "write", path, "allowed", {})
        elif (total := self._written[share, path]) is not None:
            self._written[share, path] = total + size

    def refused(self, share: Share, op: str, path: str, refusal: Refusal, to: str | None = None) -> None:
        remedy = self.advice and self.advice.for_refusal(share, path, refusal)
        what = f"{_named(share, path)} {refusal.reason} (rule {quoted(refusal.rule)})."
        self._reason = f"{what} {remedy}" if remedy else what
        if not self._is_new(op, share, path, to, refusal.rule):
            return
        self._file(share, op, path, "denied", {"rule": refusal.rule} | ({"to": to} if to else {}))
        keys = self.advice.for_dotenv(share, path, refusal) if self.advice and op == "lookup" else None
        if keys:
            self.note(f"{what} {keys}")
        # Python tries to cache bytecode beside each module, and is content when it cannot.
        elif keys is None and "__pycache__" not in path:
            self.note(self._reason)

    def read_link(self, share: Share, path: str) -> None:
        if note := self.advice and self.advice.for_link(share, path):
            self.note(note)

    def take_reason(self) -> str | None:
        """The sentence that explains the latest refusal, if it has not been taken yet."""
        reason, self._reason = self._reason, None
        return reason

    def lost(self, share: Share, path: str, op: str, sentence: str, reason: str | int) -> None:
        """Fail the cell over a change that its code believes was made. A number is the host's own error."""
        if isinstance(reason, int):
            if self._is_new(op, share, path, reason):
                self._file(share, op, path, "denied", {"rule": errno.errorcode.get(reason, "host")})
            reason = f"The host's error was: {os.strerror(reason)}."
        self.fail(f"{sentence.format(_named(share, path))}. {reason}")

    def fail(self, text: str) -> None:
        if self._is_new("fail"):  # A cell has only one error. The log and the notes have the others.
            self._link.send(FailCell(text))

    def limit(self, setting: str, value: int | None, action: str, detail: str) -> None:
        if action == "refused":
            self._reason = detail
        if self._is_new(setting, action, detail):
            fields = {"limit": setting, "value": value, "action": action, "detail": detail}
            self._link.send(Record("limit", fields))
            self.note(detail)

    def note(self, text: str, urgent: bool = False) -> None:
        """An ``urgent`` note tells what the log does not, so it has room after a flood of refusals."""
        limit = MAX_NOTES * (2 if urgent else 1)
        if text in self._notes or len(self._notes) > limit:
            return
        self._notes.add(text)
        if len(self._notes) > limit:
            text = "There is more about this cell's files in `jupyter sandbox audit show`."
        self._link.send(Note(text))

    def grown(self, growth: int) -> None:
        self._link.send(Grown(growth))

    def end_cell(self) -> None:
        self._flush_all()
        self._notes.clear()
        self._said.clear()

    def _is_new(self, *key: object) -> bool:
        if key in self._said:
            return False
        if len(self._said) >= _MAX_FOLDED:
            self._said.clear()
        self._said.add(key)
        return True

    def _remember(self, share: Share, path: str, total: int | None) -> None:
        if len(self._written) >= _MAX_FOLDED:
            self._flush_all()
        self._written[share, path] = total

    def _flush(self, share: Share, path: str) -> None:
        if total := self._written.pop((share, path), None):
            self._file(share, "write", path, "allowed", {"bytes": total})

    def _flush_all(self) -> None:
        for share, path in list(self._written):
            self._flush(share, path)

    def _file(self, share: Share, op: str, path: str, verdict: str, more: dict[str, Any]) -> None:
        fields = {"op": op, "path": share.shown(path), "area": share.area, "verdict": verdict}
        self._link.send(Record("file", fields | more | {"staged": True} if share.staged else fields | more))
