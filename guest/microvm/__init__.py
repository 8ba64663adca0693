"""The machine in a Firecracker microVM, where the agent is the init of a real Linux.

Nothing outside can see into a microVM, so the agent also watches what gVisor's host would: the commands
that run, changes to scratch space, and memory. It does so as root, through Linux's own interfaces; the
kernel runs as another user, with no way to gain a privilege.
"""

from __future__ import annotations

import os
import socket
import time
from contextlib import ExitStack, suppress
from typing import Callable

from .. import linux
from ..machine import PORTS, UID, Machine, Message
from . import files, system, vsock
from .cgroup import Cgroup
from .monitor import Monitor
from .scratch import Scratch

_CONTROL_PORT = 1000
_REDIAL = 0.01  # Seconds between calls to a host that is still storing a checkpoint.


class Microvm(Machine):
    def __init__(self) -> None:
        self._control: socket.socket | None = None
        self._scratch: Scratch | None = None
        self._frozen: ExitStack | None = None

    def boot(self) -> None:
        system.prepare()
        self._cgroup = Cgroup()
        self._monitor = Monitor(self._cgroup)
        self._files = files.Relay()

    def connect(self) -> socket.socket:
        if self._control:
            # Firecracker resets every stream in a snapshot, which is how a clone learns that it is one.
            with self._control, suppress(OSError):
                self._control.recv(1)
        self._control = vsock.dial(_CONTROL_PORT)
        return self._control

    def reconnect(self) -> socket.socket | None:
        if not (self._frozen and self._control):
            return None
        self._control.close()
        while True:
            with suppress(ConnectionResetError):
                self._control = vsock.dial(_CONTROL_PORT)
                return self._control
            time.sleep(_REDIAL)

    def dial(self, port: int) -> socket.socket:
        return vsock.dial(port)

    def drop_privileges(self) -> None:
        self._cgroup.enter()
        linux.forbid_privileges()
        os.setgroups([])
        os.setresgid(UID, UID, UID)
        os.setresuid(UID, UID, UID)

    def resume(self, request: Message, report: Callable[[Message], None]) -> None:
        system.set_clock(request["time"])
        system.reseed(bytes.fromhex(request["seed"]))
        self._files.connect(vsock.dial(PORTS["files"]))
        self._monitor.start(report)

    def claim(self, request: Message) -> list[tuple[str, str]]:
        system.set_clock(request["time"])  # The host may have slept while this sandbox waited in the pool.
        self._scratch = Scratch(request["size"], request["folders"], request["seeded"])
        self._monitor.add_scratch(self._scratch)
        return self._scratch.binds

    def limit_processes(self, count: int) -> int:
        self._cgroup.limit_processes(count)
        return count + 1  # The cgroup's limit must be reached first, because it counts the refusals.

    def saved_memory(self, private: int) -> int:
        """Linux's own memory and its cache of files are saved too."""
        return (os.sysconf("SC_PHYS_PAGES") - os.sysconf("SC_AVPHYS_PAGES")) * os.sysconf("SC_PAGE_SIZE")

    def freeze(self) -> None:
        # A process can arrange to be woken from SIGSTOP, but not from the cgroup's freezer. So none of
        # them can dial the host in the agent's place.
        with ExitStack() as frozen:
            frozen.enter_context(self._monitor.paused())
            self._files.hang_up()
            frozen.callback(self._connect_files)
            if self._scratch:
                frozen.enter_context(self._scratch.frozen())
            self._frozen = frozen.pop_all()

    def thaw(self, request: Message) -> None:
        frozen, self._frozen = self._frozen, None
        with frozen or ExitStack():
            system.set_clock(request["time"])
            system.reseed(bytes.fromhex(request["seed"]))

    def _connect_files(self) -> None:
        self._files.connect(vsock.dial(PORTS["files"]))
        self._files.catch_up()

    def flush(self) -> None:
        self._monitor.flush()

    def close(self) -> None:
        self._monitor.flush()
        if self._scratch:
            self._scratch.save()


def machine() -> Machine:
    return Microvm()
