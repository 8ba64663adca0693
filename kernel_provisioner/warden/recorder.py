"""Writes a sandbox's audit log: which cell a record belongs to, what is masked, and when it is sealed."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ..audit import AuditError, AuditLog
from ..policy import raising
from ..protocol.gates import Record
from ..protocol.launch import Claim
from ..protocol.worker import Prepared
from ..system.logs import ignoring
from .scratch_notes import ScratchNotes

_SEAL_LAG = 1.0  # Seconds that a record may wait for its signature.
_GUEST_RECORDS = ("exec", "file", "limit")

_log = logging.getLogger(__name__)


class Recorder:
    """``on_failure`` is told when the log cannot be written, and must stop the sandbox."""

    def __init__(self, state: Path, claim: Claim, on_failure: Callable[[AuditError], None]) -> None:
        self.log = AuditLog.open(state, claim.id, max_size=claim.policy.audit_max_size)
        if limit := claim.policy.audit_max_size:
            self.log.when_full = raising("audit_max_size", limit)
        self.cells: list[int] = []  # The cells that are running, in the order in which they began.
        self.secrets: list[str] = []  # They are masked, because a person may paste one into a cell.
        self.scratch = ScratchNotes(claim.policy, claim.project, Path(claim.environ.get("HOME") or "/"))
        self._claim = claim
        self._last_cell = self.log.last_cell
        self._on_failure = on_failure
        self._sealing: asyncio.TimerHandle | None = None
        self._closed = self._refused_process = False

    @property
    def cell(self) -> int | None:
        return self.cells[-1] if self.cells else None

    @property
    def last_cell(self) -> int:
        return self._last_cell

    def next_cell(self) -> int:
        self._last_cell += 1
        self._refused_process = False
        return self._last_cell

    def start(self, prepared: Prepared, boot: str, weaker: list[str], user_files: list[str]) -> None:
        claim, policy = self._claim, self._claim.policy
        isolation = {
            "isolation": prepared.isolation,
            "boot": boot,
            "gpus": list(prepared.gpus),
            "weaker": weaker,
        }
        image = {"image": policy.image, "image_digest": prepared.image_digest, "python": prepared.python}
        settings = policy.to_json() | {"env": sorted(policy.env)}  # The variables' values may be secret.
        kernel: dict[str, Any] = {"project": claim.project, "notebook": claim.notebook, "policy": settings}
        kernel |= {"labels": claim.labels, "detached": claim.detached}
        self.record("sandbox", {"event": "start", **isolation, **image, **kernel, "user_files": user_files})

    def report(self, record: Record, source: Literal["host", "guest"]) -> None:
        """Log what a gate or the agent has sent."""
        if source == "guest" and record.type not in _GUEST_RECORDS:
            return
        if record.type == "limit" and record.fields.get("limit") == "processes":
            if self._refused_process:  # Each cell gets one such record.
                return
            self._refused_process, record.fields["value"] = True, self._claim.policy.processes
        elif record.type == "file":
            self.scratch.observe(record.fields)
        self.record(record.type, record.fields, source=source)

    def limit(self, setting: str, value: float | None, action: str, detail: str) -> None:
        self.record("limit", {"limit": setting, "value": value, "action": action, "detail": detail})

    def record(
        self,
        type: str,
        fields: dict[str, Any],
        *,
        cell: int | None = None,
        source: str = "host",
        closing: bool = False,
    ) -> None:
        if self._closed:
            return
        if self.secrets:
            fields = self._masked(fields)
        try:
            self.log.append(type, fields, cell=cell or self.cell, source=source, closing=closing)
        except AuditError as error:
            return self._on_failure(error)
        self._sealing = self._sealing or asyncio.get_running_loop().call_later(_SEAL_LAG, self.seal)

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            for secret in self.secrets:
                value = value.replace(secret, "[secret]")
        elif isinstance(value, list):
            return [self._masked(each) for each in value]
        elif isinstance(value, dict):
            return {name: self._masked(each) for name, each in value.items()}
        return value

    def seal(self) -> None:
        if self._sealing:
            self._sealing.cancel()
            self._sealing = None
        try:
            self.log.seal()
        except AuditError as error:
            self._on_failure(error)

    def close(self, reason: str, detail: str) -> None:
        self.cells.clear()
        self.record("sandbox", {"event": "end", "reason": reason, "detail": detail[:2000]}, closing=True)
        self._closed = True
        with ignoring(_log, "close the audit log", AuditError):  # It is left as a crash would leave it.
            self.log.close()
