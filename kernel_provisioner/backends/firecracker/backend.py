"""Snapshots and restores with Firecracker."""

import os
import socket
import time
from collections.abc import Callable, Collection
from pathlib import Path

from ...errors import SandboxError
from ...images import disk
from ...images.host import HOME, LAYER, Image
from ...ipc import sockets
from ...protocol.agent import MachineSetup
from ...protocol.gates import AttachFiles, Share
from ...runtimes.download import Progress
from ...runtimes.firecracker import find_runtime
from ...storage import scratch_disk
from ...system.paths import remove_tree
from ..base import Backend, Machine, Port, Shape
from .checkpoints import Saver
from .jail import Jail
from .vmm import SAVED, SCRATCH, Vmm, boot_files

_FORMAT = 2
_AGENT_SOCKET = "host_1000"  # Behind the port that guest/microvm dials for its control stream.
_KERNEL_USER = 1000
_MAX_CPUS = 32  # Firecracker's.
_BOOT_FACTOR = 5  # A boot takes that many times longer than any step of a restore.
_SETTLE = 0.2  # Seconds. A packet that is on its way at the pause can stall vsock before Firecracker 1.16.1.

# `memory` covers the VMM, the gates and the host's page tables too. A guest fills all that it has with cached
# files, so it must be given less than that.
_HOST_MIB = 64
_PAGE_TABLE_SHARE = 128
_MIN_GUEST_MIB = 176

# Linux describes each page of its memory in 64 bytes, used or not, and a snapshot and each checkpoint hold
# those descriptions. So half of a large machine would cost gigabytes.
_MOST_BY_DEFAULT = 16 << 30


def lower_default(default: int | None) -> int | None:
    """What a microVM has in place of a ``memory`` limit that nobody chose, if that is less."""
    return _MOST_BY_DEFAULT if default and default > _MOST_BY_DEFAULT else None


def guest_memory(limit: int | None) -> int:
    """The MiB that the guest has under a ``memory`` limit."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    total = min(limit or machine, machine) >> 20
    guest = total - _HOST_MIB - total // _PAGE_TABLE_SHARE
    if guest < _MIN_GUEST_MIB:
        raise SandboxError(f"A microVM cannot start in {total} MiB. Raise `memory` to 256MiB or more.")
    return guest - guest % 2


class Firecracker(Backend):
    name = "microvm"
    title = "Firecracker"
    patience = 120.0  # A microVM inside another virtual machine can be very slow.
    save_cuts_control = True

    def __init__(self, state: Path, progress: Progress | None = None) -> None:
        self._state = state
        self._runtime = find_runtime(state)
        self._progress = progress

    def identity(self, image: Image, shape: Shape) -> object:
        return [_FORMAT, self._runtime.identity(), disk.identity(shape.programs), os.uname().version]

    def lower_memory(self, shape: Shape) -> int | None:
        return shape.microvm_memory

    def sources(self, shape: Shape) -> list[str]:
        return disk.sources(shape.programs)

    def build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        memory = guest_memory(shape.microvm_memory or shape.memory)
        disk.build_layers(disk.plan(image, shape.programs), self._state, snapshot, self._progress)
        layers = disk.held_by(snapshot)
        saved = {name: snapshot / name for name in SAVED}
        ports = snapshot / "work" / "ports"
        ports.mkdir(parents=True)
        readable = boot_files(self._runtime) | {layer.name: layer for layer in layers}
        with sockets.listen(ports / _AGENT_SOCKET) as listener:
            vmm = Vmm(Jail(self._runtime, ports, readable, saved), self.patience * _BOOT_FACTOR)
            with vmm.ending():
                vmm.boot(layers, min(shape.cpus, _MAX_CPUS), memory)
                with vmm.accept(listener) as control:
                    warm(control)
                    time.sleep(_SETTLE)
                    vmm.save()
        remove_tree(ports.parent)
        disk.remove_unused(self._state)

    def restore(
        self, image: Image, shape: Shape, snapshot: Path, folder: Path, enter: Callable[[], None]
    ) -> Machine:
        return self._restore(snapshot, None, folder, enter)

    def restore_checkpoint(
        self,
        image: Image,
        shape: Shape,
        snapshot: Path,
        checkpoint: Path,
        folder: Path,
        enter: Callable[[], None],
    ) -> Machine:
        for name in SAVED:
            (checkpoint / name).chmod(0o444)  # A jailed VMM is another user. The folder keeps others out.
        return self._restore(snapshot, checkpoint, folder, enter)

    def _restore(
        self, snapshot: Path, checkpoint: Path | None, folder: Path, enter: Callable[[], None]
    ) -> Machine:
        saved = {name: (checkpoint or snapshot) / name for name in SAVED}
        readable = saved | {layer.name: layer for layer in disk.held_by(snapshot)}
        ports = Port.FILES.path(folder).parent
        files, agent = sockets.listen(Port.FILES.path(folder)), sockets.listen(ports / _AGENT_SOCKET)
        vmm = Vmm(Jail(self._runtime, ports, readable), self.patience, enter)
        saver = Saver(vmm, saved["memory"], folder / "saving")
        return _Microvm(vmm, saver, folder, files, agent, self._state, has_scratch=checkpoint is not None)


class _Microvm(Machine):
    """A guest from a checkpoint ``has_scratch``: Firecracker opens that disk as it loads the guest."""

    def __init__(
        self,
        vmm: Vmm,
        saver: Saver,
        folder: Path,
        files: socket.socket,
        agent: socket.socket,
        state: Path,
        has_scratch: bool,
    ) -> None:
        self._vmm = vmm
        self._saver = saver
        self._files_path = Port.FILES.path(folder)
        self._files = files
        self._agent = agent
        self._state = state
        self._has_scratch = has_scratch
        self.pid = vmm.pid
        self._figures: socket.socket | None = None
        if vmm.needs_steering():
            self.balloon, self._figures = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def files(self) -> AttachFiles:
        owner = _KERNEL_USER, _KERNEL_USER
        return AttachFiles("listener", owner, [self._files.detach()], path=str(self._files_path))

    def connect(self) -> socket.socket:
        self._vmm.load()
        if self._figures:
            self._vmm.steer_balloon(self._figures)
        return self._vmm.accept(self._agent)

    def attach_scratch(
        self, folder: Path, limit: int | None, without: Collection[str]
    ) -> tuple[list[Share], MachineSetup]:
        file = scratch_disk.provide(folder, limit, self._state)
        self._scratch = file, limit
        path = self._vmm.lend(file, scratch_disk.NAME)
        if not self._has_scratch:
            self._vmm.call("PATCH", f"/drives/{SCRATCH}", drive_id=SCRATCH, path_on_host=path)
        folders = tuple(each for each in ("/tmp", HOME, LAYER) if each not in without)
        return [], MachineSetup(file.stat().st_size, folders, seeded=(LAYER,))

    def descriptors(self) -> list[int]:
        return self._saver.descriptors()

    def save(self, folder: Path) -> None:
        self._saver.save(folder)

    def reconnect(self) -> socket.socket:
        self._vmm.resume()  # The process that was saving may have been killed.
        self._saver.check()
        return self._vmm.accept(sockets.listen_again(self._files_path.with_name(_AGENT_SOCKET)))

    def release(self) -> None:
        """Nothing runs until ``connect`` loads the guest. The scratch disk is now the checkpoint's."""
        if not scratch_disk.fits(*self._scratch):
            raise SandboxError("`disk` is now smaller than the checkpoint's scratch disk. Raise it again.")

    def kill(self) -> None:
        self._vmm.kill()

    def diagnosis(self) -> str:
        return self._vmm.diagnosis()
