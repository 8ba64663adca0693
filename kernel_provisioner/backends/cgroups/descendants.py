"""What a process's descendants use, from /proc: the estimate for where no cgroup counts it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_TICKS = os.sysconf("SC_CLK_TCK")


def _stats(ancestor: int) -> Iterator[tuple[int, list[bytes]]]:
    """Each descendant's pid and the fields of its stat file that follow its name."""
    children: dict[int, list[tuple[int, list[bytes]]]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError):
            fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
            children.setdefault(int(fields[1]), []).append((int(pid), fields))
    waiting = children.pop(ancestor, [])
    while waiting:
        descendant = waiting.pop()
        waiting += children.pop(descendant[0], [])
        yield descendant


def cpu_seconds(ancestor: int) -> float:
    """User and system time, with that of the children that each has waited for."""
    return sum(int(ticks) for _, fields in _stats(ancestor) for ticks in fields[11:15]) / _TICKS


def memory(ancestor: int) -> int:
    """Anonymous and shared memory, each page counted once however many of them map it."""
    total = 0
    for pid, _ in _stats(ancestor):
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_bytes().splitlines():
                if line.startswith((b"Pss_Anon:", b"Pss_Shmem:")):
                    total += int(line.split()[1]) * 1024
    return total
