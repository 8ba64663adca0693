"""A running sandbox of runsc or runc."""

import os
import random
import socket
from collections.abc import Collection
from pathlib import Path

from ...errors import SandboxError
from ...images.host import HOME, LAYER, Image
from ...ipc.link import Link, LinkClosed
from ...protocol.agent import MachineSetup
from ...protocol.gates import AttachFiles, Share
from ...storage.scratch_folders import ScratchFolders
from ...system.paths import private_directory
from ..base import Backend, Machine
from .exec_monitor import MonitorProcess

_SCRATCH = {"tmp": "/tmp", "home": HOME, "env": LAYER}


def some_cpus(count: int) -> list[int]:
    """The CPUs for a guest that is held to ``count`` of them. They are random, to spread the load."""
    ours = sorted(os.sched_getaffinity(0))
    return sorted(random.SystemRandom().sample(ours, min(count, len(ours))))


def blank_scratch(folder: Path) -> Path:
    """Where the sandbox with this folder prepares its scratch space."""
    return private_directory(folder / "scratch")


class OciMachine(Machine):
    """The first message on ``monitor`` is the files gate's ``AttachFiles``, with the mounted device."""

    monitor: socket.socket

    def __init__(
        self,
        process: MonitorProcess,
        image: Image,
        folder: Path,
        control: socket.socket,
        monitor: socket.socket,
    ) -> None:
        self._process = process
        self._image = image
        self._scratch = ScratchFolders(blank_scratch(folder), _SCRATCH)
        self._scratch_is_direct = self._has_blank = False
        self._control = control
        self.pid = process.pid
        self.monitor = monitor

    def files(self) -> AttachFiles:
        link: Link[AttachFiles] = Link(self.monitor, "exec monitor", AttachFiles)
        try:
            request = link.receive(Backend.patience)
        except (LinkClosed, TimeoutError) as error:
            raise SandboxError("The project cannot be mounted.") from error
        self._scratch_is_direct = len(request.fds) > 1
        return request

    def connect(self) -> socket.socket:
        """Also makes new scratch space, while the runtime starts and before anybody waits for a claim."""
        self._make_blank()
        return self._control

    def _make_blank(self) -> None:
        if not self._has_blank:
            self._image.write(self._scratch.make_blank() / "env", beneath=LAYER)
        self._has_blank = True

    def attach_scratch(
        self, folder: Path, limit: int | None, without: Collection[str]
    ) -> tuple[list[Share], MachineSetup]:
        self._make_blank()
        direct = self._scratch_is_direct
        shares = [
            each for each in self._scratch.shares(folder, direct) if direct or each.target not in without
        ]
        binds = tuple((name, target) for name, target in _SCRATCH.items() if direct and target not in without)
        return shares, MachineSetup(binds=binds)

    def kill(self) -> None:
        self._process.kill()

    def diagnosis(self) -> str:
        return self._process.diagnosis()
