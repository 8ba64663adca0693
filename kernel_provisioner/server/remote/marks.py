"""The gateway's marks on notebooks. They apply here where the two machines share the project."""

import asyncio
import hashlib
import os
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ...errors import SandboxError
from ..route import Refusal
from . import connection

# Jupyter asks whether to trust a notebook from a plain function on its event loop, which then waits for us.
_PATIENCE = 5.0  # Seconds for an answer.
_PAUSE = 15.0  # Seconds without a request after one that took so long.
_LAST_TIME = 2.0**35  # Seconds since the epoch. Every system can show a date before this.
_MAX_UNSENT = 1_000  # Renames and copies that are kept for a gateway that does not answer.


class _Unanswered(SandboxError):
    pass


class GatewayMarks:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(max_workers=4, thread_name_prefix="jupyter-sandbox-marks")
        self._stalled: tuple[float, str] | None = None
        self._unsent: deque[dict[str, str]] = deque(maxlen=_MAX_UNSENT)

    def written(self, path: str) -> float | None:
        self._send_carries()
        for spelling in _spellings(path):
            written = self._ask("marks", query={"path": spelling}).get("written")
            if isinstance(written, int | float) and 0 < written < _LAST_TIME:
                return written
            if written is not None:
                raise SandboxError(str(connection.not_understood()))
        return None

    def clear(self, path: str) -> None:
        if self.written(path) is None:
            return
        with open(path, "rb") as file:  # The gateway checks that its file is the one that was reviewed.
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        for spelling in _spellings(path):
            self._ask("marks/clear", body={"path": spelling, "sha256": digest})

    def carry(self, old: str, new: str) -> None:
        for spell in (str, os.path.realpath)[: max(len(_spellings(old)), len(_spellings(new)))]:
            self._unsent.append({"old": spell(old), "new": spell(new)})
        if refusals := self._send_carries():
            raise refusals[0]

    def _send_carries(self) -> list[SandboxError]:
        """Returns the gateway's refusals. What it does not answer is sent again before the next question."""
        refusals = []
        for body in self._unsent.copy():
            try:
                self._ask("marks/carry", body=body)
            except _Unanswered:
                raise
            except SandboxError as refusal:
                refusals.append(refusal)
            with suppress(ValueError):  # Another thread has sent it too, which does no harm.
                self._unsent.remove(body)
        return refusals

    def _ask(
        self, route: str, query: Mapping[str, str] = {}, body: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        began = time.monotonic()
        if self._stalled and began < self._stalled[0]:
            raise _Unanswered(self._stalled[1])
        answer = self._threads.submit(lambda: asyncio.run(connection.fetch(route, query, body, _PATIENCE)))
        try:
            return connection.decode(*answer.result(_PATIENCE + 1))
        except connection.NotServed:
            return {}
        except (connection.Failure, TimeoutError) as error:
            text = str(error) or f"The gateway at {connection.place()} did not answer in time."
            if time.monotonic() - began > _PATIENCE / 2:
                self._stalled = time.monotonic() + _PAUSE, text
            raise _Unanswered(text) from None
        except Refusal as refusal:
            raise SandboxError(str(refusal)) from None


def _spellings(path: str) -> list[str]:
    """A link on this side may not exist on the other."""
    return list(dict.fromkeys([path, os.path.realpath(path)]))
