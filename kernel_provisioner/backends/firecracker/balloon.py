"""Takes back the memory that a guest has freed, under a Firecracker that has no free-page reporting.

A process watches the guest. When it has freed enough, the process inflates the guest's balloon over those
pages, which makes Firecracker drop them, and deflates it at once. So the balloon is empty nearly all the
time, and the guest keeps its whole memory.

The guest's figures are untrusted. A false one costs the sandbox memory or CPU time within its own limits.
"""

import mmap
import select
import socket
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from ...errors import SandboxError
from .api import Api

# Only the statistics show the balloon's real size, so they are on, but almost never asked of the guest. Its
# free memory comes from the agent, because these releases cannot read the statistics of Linux 6.12.
SETTINGS = {"stats_polling_interval_s": 65535}

_WINDOW = 3  # Consecutive samples in which memory must have stayed free.
_LEAST = 32  # MiB. Less is not worth taking.
_RESERVE = 48  # MiB of free memory that the balloon leaves to the guest.
_STEP = 16  # MiB by which the balloon grows at a time.
_POLL = 0.02  # Seconds between checks of the balloon's size while it changes.
_STALL = 10.0  # Seconds after which a balloon that does not change is given up.
_PATIENCE = 3600.0  # Seconds. Firecracker answers nothing while it saves a checkpoint.
# Each run of dropped pages splits a mapping, and Firecracker dies at Linux's limit of 65,530. One step can
# add 8,192.
_MAX_MAPPINGS = 40_000
_MAX_FIGURE = 16  # Bytes.


class _Statistics(msgspec.Struct):
    actual_mib: int


class Surplus:
    """Estimates the MiB that the host holds and the guest has freed.

    When a guest uses a new page, the host's figure rises as the guest's free memory falls. So their sum
    rises only when the guest frees something. The guest's figure may lag, which the window makes up for.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[int, int]] = deque(maxlen=_WINDOW)
        self._baseline: int | None = None

    def observe(self, resident: int, free: int) -> int:
        self._samples.append((resident, free))
        if self._baseline is None:
            self._baseline = resident + free
        if len(self._samples) < _WINDOW:
            return 0
        residents, frees = zip(*self._samples, strict=True)
        self._baseline = min(self._baseline, max(residents) + max(frees))
        return int(max(0, min(residents) + min(frees) - self._baseline))

    def start_again(self, out_of_reach: int) -> None:
        """Call after each use of the balloon, with what it failed to take and should not try for again."""
        self._samples.clear()
        self._baseline = (self._baseline or 0) + out_of_reach


class Balloon:
    """``process`` is Firecracker's folder in /proc. Each packet on ``figures`` is the guest's free MiB."""

    def __init__(self, api: Api, process: Path, figures: socket.socket) -> None:
        self._api, self._process, self._figures = api, process, figures
        self._free = 0

    def run(self) -> None:
        """Returns when the sandbox has ended, or at once if the guest has no driver for a balloon."""
        surplus, poller = Surplus(), select.poll()
        for each in (self._api, self._figures):
            poller.register(each, select.POLLIN)
        with suppress(SandboxError, OSError, msgspec.DecodeError):
            self._resize(0)  # A checkpoint may have been saved while it was inflated.
            while self._api.fileno() not in dict(poller.poll()):
                free = self._latest_free()
                if (found := surplus.observe(self._resident(), free)) >= _LEAST:
                    surplus.start_again(self.take(found, free))

    def _latest_free(self) -> int:
        with suppress(BlockingIOError):
            while packet := self._figures.recv(_MAX_FIGURE, socket.MSG_DONTWAIT):
                self._free = int(packet)
            raise ConnectionResetError("the warden has gone")
        return self._free

    def take(self, wanted: int, free: int) -> int:
        """Try for ``wanted`` MiB. Returns how many of them are out of reach."""
        resident = self._resident()
        goal = resident - wanted
        try:
            # Linux hands out first what was freed last, so there is no need to cover all free memory.
            for size in range(_STEP, min(2 * wanted, free - _RESERVE) + 1, _STEP):
                if resident <= goal or self._mappings() > _MAX_MAPPINGS or not self._resize(size):
                    break
                before, resident = resident, self._resident()
                if resident > before + _STEP // 4 or self._latest_free() < _RESERVE:
                    return 0  # The guest wants memory just now.
        finally:
            self._resize(0)
        return max(0, resident - goal)

    def _resize(self, size: int) -> bool:
        """Whether the guest complied."""
        self._api.call("PATCH", "/balloon", {"amount_mib": size}, _PATIENCE)
        distance, deadline = None, 0.0
        while now := abs(self._size() - size):
            if distance is None or now < distance:
                distance, deadline = now, time.monotonic() + _STALL
            elif time.monotonic() > deadline:
                return False
            time.sleep(_POLL)
        return True

    def _size(self) -> int:
        reply = self._api.call("GET", "/balloon/statistics", None, _PATIENCE)
        return msgspec.json.decode(reply, type=_Statistics).actual_mib

    def _resident(self) -> int:
        """The MiB that are this Firecracker's alone, and not a snapshot's."""
        resident, shared = map(int, (self._process / "statm").read_bytes().split()[1:3])
        return (resident - shared) * mmap.PAGESIZE >> 20

    def _mappings(self) -> int:
        return (self._process / "maps").read_bytes().count(b"\n")
