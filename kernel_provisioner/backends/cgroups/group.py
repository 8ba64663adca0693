"""One sandbox's cgroup."""

import errno
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from ...errors import SandboxError
from . import descendants, folders
from .folders import counters
from .homes import ACCOUNTING, CONTROLLERS, Home, homes, read, write
from .oom import WatchV1, WatchV2

_PERIOD_US = 100_000
#: The kernel takes no smaller CPU quota, and no larger number of tasks.
_MIN_QUOTA_US = 1000
_MAX_TASKS = 4 << 20
#: version -> the CPU weight's file and its default. A background sandbox gets a tenth of the default.
_WEIGHTS = {1: ("cpu.shares", 1024), 2: ("cpu.weight", 100)}
#: (controller, version) -> the file that holds its limit
_LIMIT_FILES = {
    ("memory", 1): "memory.limit_in_bytes",
    ("memory", 2): "memory.max",
    ("cpu", 1): "cpu.cfs_quota_us",
    ("cpu", 2): "cpu.max",
    ("pids", 1): "pids.max",
    ("pids", 2): "pids.max",
}


class Usage(NamedTuple):
    #: Bytes, without the file cache that the kernel can take back.
    memory: int
    cpu_seconds: float


class Cgroup:
    """Use ``create`` to get one. Where cgroups are unavailable, each method still works as far as it can."""

    def __init__(self, name: str) -> None:
        self.name = name
        #: setting -> why it is not enforced in full, for ``memory``, ``cpus`` and ``processes``
        self.weaker: dict[str, str] = {}
        self._partly_enforced: set[str] = set()
        self._owner = os.getpid()
        self._opened = ExitStack()
        self._folders: dict[Path, Home] = {}
        self._controls: dict[str, Home] = {}
        self._oom: WatchV1 | WatchV2 | None = None
        self._out_of_memory = False

    @classmethod
    def create(cls, name: str) -> Self:
        """Make an empty cgroup with no limits. ``name`` must be unique on the machine."""
        group = cls(name)
        found = homes()
        try:
            for setting, controller in CONTROLLERS.items():
                if lack := group._use_controller(controller, found.get(controller)):
                    group.weaker[setting] = f"The {setting} limit is not enforced by a cgroup: {lack}."
            group._use_controller(ACCOUNTING, found.get(ACCOUNTING))
            group._check_swap()
        except BaseException:
            group.destroy()
            raise
        return group

    @property
    def unenforced(self) -> list[str]:
        """The sentences of ``weaker`` for the limits that no cgroup enforces at all."""
        return [text for setting, text in self.weaker.items() if setting not in self._partly_enforced]

    def _use_controller(self, controller: str, home: Home | None) -> str:
        """Set up one controller. Returns the reason that it cannot be used, or "" on success."""
        if home is None:
            return f"no cgroup file system with the {controller} controller is mounted"
        try:
            place = self._folders.get(home.path) or self._make(home)
            if (
                controller != ACCOUNTING
                and not (place.path / _LIMIT_FILES[controller, home.version]).exists()
            ):
                return _why_absent(controller, home)
            if controller == "memory":
                self._oom = (WatchV1 if home.version == 1 else WatchV2)(place.path, self._opened)
        except OSError as error:
            return f"cgroups cannot be made in {home.path} ({error.strerror})"
        self._controls[controller] = place
        return ""

    def _make(self, home: Home) -> Home:
        folder = folders.folder_of(home.path, self.name)
        # On v2, moving a process also needs write access to cgroup.procs in the common ancestor cgroup.
        if home.version == 2:
            os.close(os.open(home.path / "cgroup.procs", os.O_WRONLY))
        self._opened.callback(os.close, folders.make(folder))
        self._folders[home.path] = Home(folder, home.version)
        return self._folders[home.path]

    def _check_swap(self) -> None:
        place = self._controls.get("memory")
        if place and place.version == 2 and not (place.path / "memory.swap.max").exists():
            with suppress(FileNotFoundError):
                if len(Path("/proc/swaps").read_bytes().splitlines()) > 1:
                    self._partly_enforced.add("memory")
                    self.weaker["memory"] = (
                        "The memory limit leaves out swap, which this kernel does not count."
                    )

    def add(self, pid: int) -> None:
        """Move a process into the cgroup. This can take 10 ms or more. Its present memory is not counted."""
        for place in self._folders.values():
            write(place.path / "cgroup.procs", pid)

    def enter(self) -> None:
        """Move the calling process into the cgroup. A child of the owner calls this before it starts others.

        Moving a process makes Linux wait for an RCU grace period. v1 skips that wait when a thread moves
        itself, and a freshly forked process has only one thread.
        """
        one_thread = len(os.listdir("/proc/self/task")) == 1
        for place in self._folders.values():
            write(place.path / ("tasks" if place.version == 1 and one_thread else "cgroup.procs"), 0)

    def limit(
        self, *, memory: int | None = None, cpus: float | None = None, tasks: int | None = None
    ) -> None:
        """Set all three limits; None lifts one. ``memory`` includes swap, and ``tasks`` counts threads."""
        try:
            if place := self._controls.get("memory"):
                _limit_memory(place, memory)
            if place := self._controls.get("cpu"):
                _limit_cpu(place, cpus)
            if place := self._controls.get("pids"):
                write(place.path / "pids.max", "max" if tasks is None else min(tasks, _MAX_TASKS))
        except OSError as error:
            raise SandboxError(f"The sandbox's limits cannot be set: {error}.") from error

    def set_background(self, background: bool) -> None:
        """Lower or restore the CPU weight. A sandbox that nobody waits for should yield to other work."""
        if place := self._controls.get("cpu"):
            name, weight = _WEIGHTS[place.version]
            write(place.path / name, weight // 10 if background else weight)

    def usage(self) -> Usage:
        """The memory and CPU time used. Without a cgroup, they are estimated from the owner's descendants."""
        return Usage(self._memory(), self.cpu_seconds())

    def cpu_seconds(self) -> float:
        place = self._controls.get(ACCOUNTING)
        if place is None:
            return descendants.cpu_seconds(self._owner)
        if place.version == 1:
            return int(read(place.path / "cpuacct.usage")) / 1e9
        return counters(place.path / "cpu.stat")["usage_usec"] / 1e6

    def cpu_waits(self) -> dict[int, float]:
        """For each thread, the seconds for which it has been ready to run and had no CPU."""
        if place := self._controls.get(ACCOUNTING):
            threads = read(place.path / ("tasks" if place.version == 1 else "cgroup.threads")).split()
        else:
            threads = descendants.threads(self._owner)
        waits = {}
        for thread in threads:
            with suppress(OSError, IndexError):
                waits[int(thread)] = int(Path("/proc", thread, "schedstat").read_bytes().split()[1]) / 1e9
        return waits

    def _memory(self) -> int:
        place = self._controls.get("memory")
        if place is None:
            return descendants.memory(self._owner)
        name, prefix = ("memory.usage_in_bytes", "total_") if place.version == 1 else ("memory.current", "")
        stat = counters(place.path / "memory.stat")
        cache = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
        return max(0, int(read(place.path / name)) - cache)

    def tasks_refused(self) -> int:
        """How many times a new process or thread was refused."""
        place = self._controls.get("pids")
        return counters(place.path / "pids.events")["max"] if place else 0

    @property
    def oom_fd(self) -> int | None:
        """Becomes readable when ``out_of_memory`` may have changed.

        Calling ``out_of_memory`` resets the descriptor, and ``destroy`` closes it.
        """
        return self._oom.fd if self._oom else None

    def out_of_memory(self) -> bool:
        """Whether the sandbox has ever hit its memory limit, or lost a process to the OOM killer."""
        if self._oom and self._oom.tripped():
            self._out_of_memory = True
        return self._out_of_memory

    def destroy(self) -> bool:
        """Kill what is left and remove the cgroup. Blocks until that is done, and is safe to repeat.

        Returns False if a process would not die; ``remove_stale`` then tries again later.
        """
        with suppress(OSError):
            self.out_of_memory()
        places, self._folders, self._controls, self._oom = self._folders, {}, {}, None
        with self._opened:
            return folders.remove(place.path for place in places.values())


def _why_absent(controller: str, home: Home) -> str:
    if home.version == 2:
        if controller not in read(home.path / "cgroup.controllers").split():
            return f"the {controller} controller is not delegated to {home.path}"
        if controller not in read(home.path / "cgroup.subtree_control").split():
            return f"the cgroup {home.path} is shared with other programs"
    return f"this kernel's {controller} controller cannot set limits"


def _limit_memory(place: Home, limit: int | None) -> None:
    if place.version == 2:
        with suppress(FileNotFoundError):
            write(place.path / "memory.swap.max", "max" if limit is None else 0)
        write(place.path / "memory.max", "max" if limit is None else limit)
        return
    # v1 requires the limit with swap to be at least the limit without it, so the former is lifted first. On
    # kernels that have no limit with swap, a swappiness of 0 keeps the sandbox from swapping.
    with_swap = place.path / "memory.memsw.limit_in_bytes"
    with suppress(FileNotFoundError):
        write(with_swap, -1)
    try:
        write(place.path / "memory.limit_in_bytes", -1 if limit is None else limit)
        if limit is not None:
            write(place.path / "memory.swappiness", 0)
            with suppress(FileNotFoundError):
                write(with_swap, limit)
    except OSError as error:
        if error.errno != errno.EBUSY or limit is None:
            raise
        raise SandboxError(
            f"The sandbox needs more than its memory limit of {limit / 2**20:g} MiB just to start. "
            "Raise `memory`."
        ) from None


def _limit_cpu(place: Home, cpus: float | None) -> None:
    quota = None if cpus is None else max(_MIN_QUOTA_US, round(cpus * _PERIOD_US))
    if place.version == 2:
        write(place.path / "cpu.max", f"{quota or 'max'} {_PERIOD_US}")
        return
    write(place.path / "cpu.cfs_quota_us", -1)
    write(place.path / "cpu.cfs_period_us", _PERIOD_US)
    try:
        write(place.path / "cpu.cfs_quota_us", quota or -1)
    except OSError as error:
        # v1 refuses a quota above that of an ancestor cgroup. The ancestor's lower quota then applies.
        if error.errno != errno.EINVAL:
            raise
