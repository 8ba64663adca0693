"""The cgroup of the kernel and its children.

The cgroup runs out of memory before the machine does, so the agent survives to report it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .system import read, wait_until, write

_ROOT = "/sys/fs/cgroup"
_GROUP = f"{_ROOT}/kernel"
_MAX_TASKS = 4 << 20  # Linux takes no larger limit.
_RESERVE = 24 << 20  # Bytes kept for the agent and Linux's buffers, plus a 64th of the memory.


class Cgroup:
    def __init__(self) -> None:
        # With the cpu controller, a thousand busy processes weigh no more than one of the agent's threads.
        write(f"{_ROOT}/cgroup.subtree_control", "+memory +cpu +pids")
        os.mkdir(_GROUP)
        with open("/proc/meminfo") as file:
            available = next(int(line.split()[1]) << 10 for line in file if line.startswith("MemAvailable"))
        write(f"{_GROUP}/memory.max", available - _RESERVE - available // 64)
        write(f"{_GROUP}/memory.oom.group", 1)
        self._events = os.open(f"{_GROUP}/memory.events", os.O_RDONLY)
        self._refusals = os.open(f"{_GROUP}/pids.events", os.O_RDONLY)

    def limit_processes(self, count: int) -> None:
        write(f"{_GROUP}/pids.max", min(count, _MAX_TASKS))

    def refused_processes(self) -> int:
        return int(os.pread(self._refusals, 1024, 0).split()[1])

    def enter(self) -> None:
        write(f"{_GROUP}/cgroup.procs", 0)

    def fileno(self) -> int:
        """The descriptor signals EPOLLPRI after a memory event, until ``out_of_memory`` is called."""
        return self._events

    def out_of_memory(self) -> bool:
        return b"\noom_kill 0\n" not in os.pread(self._events, 1024, 0)

    def wait_until_frozen(self) -> None:
        wait_until(lambda: "frozen 1" in read(f"{_GROUP}/cgroup.events"), "a process could not be stopped")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        write(f"{_GROUP}/cgroup.freeze", 1)
        try:
            yield
        finally:
            write(f"{_GROUP}/cgroup.freeze", 0)
