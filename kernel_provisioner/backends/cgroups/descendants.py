"""Estimates the CPU time and memory of a process's descendants from /proc, where no cgroup counts them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...system.linux import libc

_TICKS = os.sysconf("SC_CLK_TCK")
_KCMP = {"x86_64": 312, "aarch64": 272}.get(os.uname().machine, -1)
_KCMP_VM = 1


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
    """The user and system time of all descendants, including the children that they have waited for."""
    return sum(int(ticks) for _, fields in _stats(ancestor) for ticks in fields[11:15]) / _TICKS


def threads(ancestor: int) -> list[str]:
    found = []
    for pid, _ in _stats(ancestor):
        with suppress(OSError):
            found += os.listdir(f"/proc/{pid}/task")
    return found


def address_spaces(pids: Iterable[int]) -> Iterator[int]:
    """Yield one pid for each distinct address space.

    gVisor runs one guest process as several host processes that share their memory. If Linux refuses to
    compare two processes, both are yielded.
    """
    by_size: dict[bytes, list[int]] = {}
    for pid in pids:
        with suppress(OSError):
            alike = by_size.setdefault(Path(f"/proc/{pid}/statm").read_bytes().partition(b" ")[0], [])
            if all(libc.syscall(_KCMP, pid, other, _KCMP_VM, 0, 0) for other in alike):
                alike.append(pid)
                yield pid


def _memfds(pid: int) -> Iterator[os.stat_result]:
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if os.readlink(link).startswith("/memfd:"):
                    yield link.stat()


def memory(ancestor: int) -> int:
    """The descendants' anonymous and shared memory. A page that several of them map is counted once.

    gVisor keeps the guest's memory in a memfd, and at times maps little of it. PSS counts only mapped pages,
    so shared memory is the larger of its PSS and the size of the memfds that the descendants hold.
    """
    pss = dict.fromkeys((b"Pss_Anon", b"Pss_Shmem"), 0)
    memfds: dict[int, int] = {}
    for pid in address_spaces(pid for pid, _ in _stats(ancestor)):
        memfds |= {each.st_ino: each.st_blocks * 512 for each in _memfds(pid)}
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/smaps_rollup").read_bytes().splitlines():
                name, _, size = line.partition(b":")
                if name in pss:
                    pss[name] += int(size.split()[0]) * 1024
    return pss[b"Pss_Anon"] + max(pss[b"Pss_Shmem"], sum(memfds.values()))
