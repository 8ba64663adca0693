"""Reports commands, scratch changes and a lack of memory to the warden, from a thread of the agent.

Nothing is dropped: while the reports are behind, the kernel and its children are frozen.
"""

from __future__ import annotations

import os
import select
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

from ..machine import Message
from .cgroup import Cgroup
from .commands import Commands
from .scratch import Scratch
from .writes import Writes

_BATCH = 64  # Records. More than this at once means that the reports are behind.
_MAX_CATCH_UP = 1000  # Reads in one flush, so that a process that keeps writing cannot hold a cell open.


class Monitor:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._commands = Commands()
        self._scratch: Scratch | None = None
        self._writes: Writes | None = None
        self._written = self._full = False
        self._reported_out_of_memory = False
        self._refused_processes = 0
        self._used: int | None = None
        self._reading = threading.RLock()
        self._poller = select.epoll()
        self._poller.register(self._commands, select.EPOLLIN)
        self._poller.register(cgroup, select.EPOLLPRI)

    def start(self, report: Callable[[Message], None]) -> None:
        self._report = report
        self._commands.catch_up()  # Discard the agent's own commands from before the snapshot.
        threading.Thread(target=self._run, daemon=True).start()

    def add_scratch(self, scratch: Scratch) -> None:
        self._scratch, self._writes = scratch, Writes(scratch.root)
        self._poller.register(self._writes, select.EPOLLIN)

    def flush(self) -> None:
        """Report all that has happened by now."""
        with self._reading:
            self._check_memory()
            self._check_processes()
            self._send(self._commands.catch_up(), [])
            for _ in range(_MAX_CATCH_UP):
                if (changes := self._read_changes()) is None:
                    break
                self._send([], changes)
            self._check_use()
            if self._scratch and self._writes and self._written:
                self._written = False
                self._writes.changes.unfold()
                self._scratch.save_soon()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Freeze the kernel and its children, report all that they did, and then report nothing."""
        with self._reading, self._cgroup.frozen():
            self._cgroup.wait_until_frozen()
            self.flush()
            yield

    def _run(self) -> None:
        try:
            while True:
                self._poller.poll()
                with self._reading:
                    self._check_memory()
                    if self._report_batch() >= _BATCH:
                        with self._cgroup.frozen():
                            while self._report_batch():
                                pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # No code may run unmonitored. Linux stops when its init exits.

    def _report_batch(self) -> int:
        commands, changes = self._commands.read(_BATCH), self._read_changes() or []
        self._send(commands, changes)
        return len(commands) + len(changes)

    def _read_changes(self) -> list[dict[str, Any]] | None:
        changes = self._writes.read() if self._writes else None
        if changes is not None and self._scratch:
            self._written = True
            self._check_use()
            was_full, self._full = self._full, self._scratch.is_full()
            if self._full and not was_full:
                self._report_refusal("disk", value=self._scratch.size, detail="The scratch disk is full.")
        return changes

    def _send(self, commands: list[dict[str, Any]], changes: list[dict[str, Any]]) -> None:
        for fields in commands:
            self._report({"event": "record", "type": "exec", "fields": fields})
        for fields in changes:
            fields.update(area="scratch", verdict="allowed")
            self._report({"event": "record", "type": "file", "fields": fields})

    def _check_use(self) -> None:
        if self._scratch and (used := self._scratch.used()) != self._used:
            self._used = used
            self._report({"event": "scratch", "bytes": used})

    def _check_processes(self) -> None:
        if (refused := self._cgroup.refused_processes()) != self._refused_processes:
            self._refused_processes = refused
            self._report_refusal("processes")

    def _report_refusal(self, limit: str, **more: object) -> None:
        self._report(
            {"event": "record", "type": "limit", "fields": {"limit": limit, "action": "refused", **more}}
        )

    def _check_memory(self) -> None:
        if self._cgroup.out_of_memory() and not self._reported_out_of_memory:
            self._reported_out_of_memory = True
            self._report({"event": "out_of_memory"})
