"""Starts containers with runc."""

import os
import platform
import re
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

from ...errors import SandboxError
from ...images.host import Image
from ...ipc.link import Link
from ...protocol.gates import AttachFiles, ToExecMonitor
from ..base import Backend, Machine, Port, Shape
from ..firecracker.jail import jailed_user
from ..oci.exec_monitor import MonitorProcess
from ..oci.machine import OciMachine
from . import spec, stage
from .exec_monitor import RuncMonitor

_ADMIN_PATH = "/usr/local/sbin:/usr/sbin:/sbin"  # Debian keeps runc off an ordinary user's PATH.
_OLDEST_LINUX = (5, 14)  # From here on, each user namespace has its own count of processes.


def find_runc() -> str:
    release = tuple(map(int, re.findall(r"[0-9]+", platform.release())[:2]))
    if release < _OLDEST_LINUX:
        raise SandboxError(
            f'isolation = "container" needs Linux 5.14 or later, and this is {platform.release()}. '
            'Use isolation = "gvisor".'
        )
    if found := shutil.which("runc") or shutil.which("runc", path=_ADMIN_PATH):
        return found
    raise SandboxError(
        'isolation = "container" needs runc 1.1 or later, which is not installed. Install the package `runc` '
        '(Docker brings it too), or use isolation = "gvisor".'
    )


class Container(Backend):
    name = "container"
    title = "runc"
    caveat = (
        "A container is weaker than gVisor or a microVM: it shares this machine's Linux, so it is only for "
        "code that you trust."
    )
    saves = False
    why_unsaved = 'A container cannot be saved. Use isolation = "gvisor" for checkpoints.'

    def __init__(self) -> None:
        self._runc = find_runc()

    def describe(self) -> str:
        return "a container (weaker: it shares this machine's Linux)"

    def identity(self, image: Image, shape: Shape) -> object:
        return None

    def build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        self.mark_cold(snapshot, "A container has no snapshot.")

    def restore(
        self, image: Image, shape: Shape, snapshot: Path, folder: Path, enter: Callable[[], None]
    ) -> Machine:
        control, stdin = socket.socketpair()
        monitor, theirs = socket.socketpair()
        warden: Link[ToExecMonitor] = Link(theirs, "warden", ToExecMonitor)

        def run() -> None:
            os.dup2(0, spec.CONTROL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.execve(self._runc, [self._runc, *spec.ARGUMENTS], {"PATH": os.defpath})

        def run_monitor(log: int) -> int:
            enter()
            user = jailed_user(os.getpid()) or 0  # An ordinary user is root in the exec monitor's namespace.
            device = stage.enter(image, shape, Port.SHELL.path(folder).parent, user)
            warden.send(AttachFiles("device", (user, user), [device], direct=True))
            os.close(device)
            return RuncMonitor(warden, log).run(run, stdin.detach())

        process = MonitorProcess(folder / "runc.log", run_monitor, (stdin.fileno(), warden.fileno()))
        stdin.close()
        warden.close()
        return OciMachine(process, image, folder, control, monitor)
