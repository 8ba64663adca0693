"""The service's ``Admission``: it holds a caller to the quotas, reports on them, and expires their logs."""

import logging
from pathlib import Path

from .. import audit
from ..errors import Code, SandboxError
from ..ipc import addresses
from ..ipc.link import Link
from ..protocol.launch import Order
from ..protocol.service import Launched, LogWritten, Refused
from ..protocol.worker import DropUnused, Remove
from ..storage import paused
from ..supervisor import cleanup
from ..supervisor.admission import Reservation
from ..system.logs import ignoring
from ..warden.worker import Workers
from .config import CallerConfig
from .forwarding import mark_of
from .quotas import Full, Ledger
from .root import Identity

_log = logging.getLogger(__name__)


class ServiceAdmission:
    log = "the service's log"

    def __init__(
        self, config: Path, caller: Identity, state: Path, workers: Workers, reporter: Link[None]
    ) -> None:
        self.caller = caller
        self._path, self._state, self._workers, self._reporter = config, state, workers, reporter
        self._ledger = Ledger(state.parent.parent / "ledger", caller.uid)

    def reload(self) -> CallerConfig:
        """Read the administrator's file again. Its quotas apply from now on."""
        self._config = CallerConfig.read(self._path, self.caller)
        return self._config

    def reserve(self, order: Order, pooled: bool) -> Reservation:
        try:
            if pooled:
                return self._ledger.enter_pool(self._config.options.max_pool).close
            return self._ledger.enter_kernel(order.memory, self._config).close
        except (Full, OSError) as error:
            if not pooled:
                self.refused(error.quota if isinstance(error, Full) else "ledger")
            raise SandboxError(str(error), code=Code.REFUSED) from error

    def refused(self, reason: str) -> None:
        self._reporter.tell(Refused(reason))

    def launched(self, isolation: str | None, seconds: float) -> None:
        self._reporter.tell(Launched(isolation, seconds))

    def log_written(self, kernel_id: str) -> None:
        self._reporter.tell(LogWritten(self.caller.uid, kernel_id))

    def keep_house(self, retention: float | None, images: bool = False) -> list[str]:
        removed = [f"paused kernel {each}" for each in cleanup.expire_paused(self._state, self._workers)]
        removed += cleanup.collect(self._state)
        for path in (self._state / "logs").glob("*.jsonl"):  # A service that was killed leaves logs open.
            with ignoring(_log, f"close {path}", SandboxError):
                if audit.close_abandoned(self._state, path.stem, "lost"):
                    self.log_written(path.stem)
        if expired := audit.expire(self._state, retention, spared=paused.read_all(self._state)):
            for kernel_id in expired:
                mark_of(audit.log_path(self._state, kernel_id)).unlink(missing_ok=True)
                addresses.carried(self._state, kernel_id).unlink(missing_ok=True)
            kinds = "undo", "staged"
            self._workers.run(Remove([str(self._state / kind / each) for each in expired for kind in kinds]))
        return [
            *removed,
            *self._workers.run(DropUnused(images)).lines,
            *(f"audit log {each}" for each in expired),
        ]
