"""The agent's part in a checkpoint: it reports what the guest holds, and freezes its processes."""

from __future__ import annotations

import os
import re
import signal
import time
from contextlib import suppress

from . import processes
from .machine import Message

_MAX_PATHS, _MAX_PATH = 1500, 300  # protocol/agent.py bounds the message that holds them.
_MAX_OPENED = 100
_MIN_LOOKS = 30  # On a very slow machine, one look at the processes can use up the time allowed.
_MAPPING = re.compile(rb"([ps]) [0-9a-f]+ [0-9a-f]+:[0-9a-f]+ [0-9]+ +(/.*)")
_DELETED = " (deleted)"
_IN_MEMORY = ("/dev/", "/run/", "/memfd:", "/SYSV")


def _others() -> list[int]:
    return sorted(processes.running(processes.listed() - {os.getpid()}))


def _mappings() -> set[tuple[bytes, bytes]]:
    found: set[tuple[bytes, bytes]] = set()
    for pid in _others():
        with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            found.update(_MAPPING.findall(file.read()))
    return found


def _opened(shares: list[str]) -> list[str]:
    paths = set()
    for pid in _others():
        paths |= processes.open_files(pid)
        with suppress(OSError):
            paths.add(os.readlink(f"/proc/{pid}/cwd"))
    folders = tuple(share + "/" for share in shares)
    return sorted(path for path in paths if path.startswith(folders) and len(path) <= _MAX_PATH)[:_MAX_OPENED]


def inspect(in_snapshot: set[str], shares: list[str]) -> Message:
    """``in_snapshot`` are the files whose changes the host watches for anyway."""
    mappings = [(kind, os.fsdecode(path)) for kind, path in _mappings()]
    mappings = [(kind, path) for kind, path in mappings if not path.startswith(_IN_MEMORY)]
    mapped = sorted({path for _, path in mappings} - in_snapshot)
    shared = sorted({path for kind, path in mappings if kind == b"s"})
    if sum(map(len, mapped + shared)) > _MAX_PATHS * _MAX_PATH // 2:
        raise RuntimeError(f"its processes have {len(mapped):,} files mapped, which is too many")
    with open("/proc/meminfo") as file:
        sizes = {name: int(rest.split()[0]) << 10 for name, _, rest in (line.partition(":") for line in file)}
    memory = sizes["AnonPages"] + sizes["Shmem"]
    return {"memory": memory, "mapped": mapped, "shared": shared, "opened": _opened(shares)}


def deleted_files() -> list[str]:
    """The files that are deleted and still open. Releases of gVisor from 2024 cannot save those."""
    paths = {os.fsdecode(path) for _, path in _mappings()}
    for pid in _others():
        paths |= processes.open_files(pid)
    deleted = (path for path in paths if path.endswith(_DELETED) and not path.startswith(_IN_MEMORY))
    return sorted(path[: -len(_DELETED)][:_MAX_PATH] for path in deleted)[:3]


def _is_stopped(pid: int) -> bool:
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/stat", "rb") as file:
                if file.read().rpartition(b")")[2].split()[0] not in b"TtZX":
                    return False
    return True


class Freezer:
    """Parents stop first and continue last, so that no shell sees its job stop."""

    def __init__(self) -> None:
        self._stopped: list[int] = []

    def freeze(self, patience: float) -> None:
        deadline, looks = time.monotonic() + patience, 0
        while busy := [pid for pid in _others() if not _is_stopped(pid)]:
            looks += 1
            if looks > _MIN_LOOKS and time.monotonic() > deadline:
                raise RuntimeError(f"process {busy[0]} does not come to a stop")
            self._stopped += [pid for pid in busy if pid not in self._stopped]
            processes.send(busy, signal.SIGSTOP)
            time.sleep(0.001)

    def thaw(self) -> None:
        processes.send(reversed(self._stopped), signal.SIGCONT)
        self._stopped = []
