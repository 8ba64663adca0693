"""Finds what a sandbox has on the host, to show that all of it goes."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from kernel_provisioner.control import sandboxes
from tests.kernels import eventually


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def own_processes(state, name):
    """The processes of that name which the supervisor of one state directory has forked."""
    found = psutil.process_iter(["name", "cmdline"])
    return [
        each for each in found if each.info["name"] == name and str(state) in (each.info["cmdline"] or ())
    ]


def all_cgroups():
    """Unlike a glob, this passes over one that is removed meanwhile."""
    return [Path(folder) for folder, _, _ in os.walk("/sys/fs/cgroup")]


@dataclass
class Footprint:
    warden: psutil.Process
    supervisor: psutil.Process
    processes: list
    paths: list

    @classmethod
    def of(cls, kernel_id, state):
        sandbox = sandboxes.get(kernel_id, state)
        warden, folder = psutil.Process(sandbox.status.pid), sandbox.address.parent
        lines = Path(f"/proc/{warden.children()[0].pid}/cgroup").read_text().splitlines()
        names = {Path(line.split(":", 2)[2]).name for line in lines if folder.name in line}
        cgroups = [path for path in all_cgroups() if path.name in names]
        scratch = list((folder.parent.parent / "scratch").iterdir())
        newest = max(scratch, key=lambda path: path.stat().st_ctime_ns)
        processes = [warden, *warden.children(recursive=True)]
        return cls(warden, warden.parent(), processes, [folder, newest, *cgroups])

    def named(self, name):
        return next(each for each in self.processes if each.name() == name)

    def wait_gone(self):
        eventually(lambda: not any(map(alive, self.processes)))
        eventually(lambda: not any(path.exists() for path in self.paths))
        assert "jupyter-sandbox /" not in Path("/proc/self/mounts").read_text()
