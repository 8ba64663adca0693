"""The guest's processes, as the agent sees them."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

_GRACE = 1.0  # Seconds that an interrupted child gets before it is killed.
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD


def listed() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def running(pids: Iterable[int]) -> list[int]:
    found = []
    for pid in pids:
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if fields[0] != b"Z" and not int(fields[6]) & _KERNEL_THREAD:
                found.append(pid)
    return found


def threads(pids: Iterable[int]) -> int:
    count = 0
    for pid in running(pids):
        with suppress(OSError):
            count += len(os.listdir(f"/proc/{pid}/task"))
    return count


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _family(pids: Iterable[int]) -> dict[int, tuple[int, int]]:
    """Each process's parent and session."""
    found = {}
    for pid in pids:
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            found[pid] = int(fields[1]), int(fields[3])
    return found


def stop_cell(kernel: int, older: set[int]) -> None:
    """Interrupt the kernel's process group, and end every process that is not among ``older``.

    A background process has a session of its own. What an older one has started meanwhile is spared too.
    """
    earlier = _family(older)
    sessions = {session for _, session in earlier.values()} - {kernel, os.getsid(0), 0}

    def started() -> list[int]:
        if not sessions:
            return running(listed() - older)
        family, found = earlier | _family(listed() - older), []
        for pid in family.keys() - older:
            ancestor, seen = pid, set(older)
            while ancestor in family and ancestor not in seen and family[ancestor][1] not in sessions:
                seen.add(ancestor)
                ancestor = family[ancestor][0]
            if ancestor not in family or family[ancestor][1] not in sessions:
                found.append(pid)
        return running(found)

    strays = []
    for pid in started():
        with suppress(OSError):
            if os.getpgid(pid) != kernel:
                strays.append(pid)
    send([-kernel, *strays], signal.SIGINT)
    deadline = time.monotonic() + _GRACE
    while started() and time.monotonic() < deadline:
        time.sleep(0.02)
    # The kill is repeated, because one round can miss processes that are forked during it.
    while (left := started()) and time.monotonic() < deadline + _GRACE:
        send(left, signal.SIGKILL)
        time.sleep(0.005)


def mapped_files(pid: int) -> list[str]:
    """The programs and libraries that a process has loaded."""
    with open(f"/proc/{pid}/maps", errors="surrogateescape") as file:
        fields = (line.rstrip("\n").split(None, 5) for line in file)
        return sorted({each[5] for each in fields if len(each) == 6 and each[5].startswith("/")})


def open_files(pid: int) -> set[str]:
    found = set()
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return found
