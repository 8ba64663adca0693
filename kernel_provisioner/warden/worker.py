"""The worker: each step that needs the user's own rights, such as probing their Python or forking a gate.

Without the machine's service it runs in the caller's process. The service runs it in a process of its own.
"""

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar, assert_never, cast

from .. import records
from ..backends import choice, obstacles, snapshots
from ..backends.base import Machine, Port, Shape
from ..backends.cgroups import Cgroup
from ..backends.firecracker import lower_default
from ..errors import SandboxError
from ..gates import files, network
from ..gates.channels.kernel import CHANNELS
from ..images import catalog, disk, host
from ..ipc import sockets
from ..ipc.link import Link
from ..protocol import worker as messages
from ..protocol.base import Done, R, Request
from ..protocol.gates import AttachFiles, AttachNetwork
from ..protocol.launch import Claim, Order
from ..runtimes import page_size
from ..system import linux
from ..system.logs import ignoring
from ..system.paths import private_directory, remove_tree
from ..system.processes import Process
from ..undo import forks
from . import checkpoint_job
from .checkpoint_save import Situation
from .shares import Shares
from .tools import Tools

T = TypeVar("T")

_PLANS = 3  # Times that the image is loaded for one sandbox, while an install changes the environment.
_BACKGROUND = 5  # Niceness.
_REAP = 5.0  # Seconds to wait for killed processes.

_log = logging.getLogger(__name__)


class Worker(Protocol):
    def call(self, request: Request[R]) -> R: ...

    def kill_guest(self) -> None:
        """Begin to end the guest, without waiting."""

    def kill(self) -> None:
        """Kill every process of the sandbox, without waiting."""

    def close(self) -> None:
        """Kill them, wait until they have gone, and remove the cgroup. It is safe to repeat."""


class Workers(Protocol):
    def start(self, order: Order, folder: Path, cgroup: Cgroup) -> Worker:
        """The worker of the sandbox whose warden has ``folder``."""

    def run(self, request: Request[R]) -> R:
        """Do one step that belongs to no sandbox."""

    def folder(self, folder: Path) -> Path:
        """Where the user's own files go, for a folder beneath the supervisor's."""


class LocalWorkers:
    def __init__(self, state: Path) -> None:
        self._state = state

    def start(self, order: Order, folder: Path, cgroup: Cgroup) -> Worker:
        return LocalWorker(self._state, cgroup)

    def run(self, request: Request[R]) -> R:
        return LocalWorker(self._state, Cgroup("")).call(request)

    def folder(self, folder: Path) -> Path:
        return folder


def plan(order: Order, state: Path) -> tuple[host.Image, Shape, choice.Choice]:
    """What an order comes to on this machine."""
    page_size.check(order.isolation)
    if order.image == "host":
        image = host.load(order.python, order.home, state)
    else:
        image = catalog.load(order.image, dict(order.engine), state)
    preload = image.preload if order.preload is None else order.preload
    shape = Shape(order.cpus, order.memory, preload, dict(order.env), order.programs)
    if order.memory_is_default:
        shape = replace(shape, microvm_memory=lower_default(order.memory))
    chosen = choice.choose(order.isolation, state, image, shape, order.gpus, order.unlisted_driver)
    if order.preload is None and not chosen.backend.saves:  # Each start would wait for the imports.
        shape = replace(shape, preload=())
    return image, shape, chosen


class LocalWorker:
    """Call it from the main thread only: it forks, and a child dies with the thread that made it."""

    def __init__(self, state: Path, cgroup: Cgroup) -> None:
        self._state = state
        self._cgroup = cgroup
        self._gates: list[Process] = []
        self._jobs: list[Process] = []
        self._machine: Machine | None = None
        self._layout: messages.Layout | None = None
        self._snapshot_is_open = False

    def call(self, request: Request[R]) -> R:
        return cast(R, self.handle(cast(messages.WorkerRequest, request)))

    def handle(self, request: messages.WorkerRequest) -> Done:
        match request:
            case messages.Prepare(order, folder):
                return self._prepare(order, Path(folder))
            case messages.Restore(checkpoint):
                return self._restore(checkpoint)
            case messages.ReleaseGuest():
                assert self._machine
                self._machine.release()
                return messages.Released([self._diagnosed(self._machine.connect).detach()])
            case messages.ReconnectGuest():
                assert self._machine
                return messages.Released([self._diagnosed(self._machine.reconnect).detach()])
            case messages.Clear():
                self._clear()
            case messages.StartJob(claim):
                return self._start_job(claim)
            case messages.LayOut(claim, scratch):
                assert self._machine
                layout = self._shares.lay_out(claim, self._machine, Path(scratch))
                self._layout = self._tools.add_to(layout, claim)
                return self._layout
            case messages.DescribeTools(claim):
                return self._tools.describe(claim)
            case messages.CheckSnapshot():
                image = self._image, self._order.image, dict(self._order.engine), self._state
                return messages.Freshness(self._snapshot.is_stale() or not catalog.is_current(*image))
            case messages.DiscardSnapshot():
                self._snapshot.discard()
            case messages.Diagnose():
                return messages.Lines([self._machine.diagnosis()] if self._machine else [])
            case messages.FindObstacles():
                return messages.Lines(obstacles.explain())
            case messages.Remove(paths):
                for path in paths:
                    remove_tree(Path(path))
            case messages.Forget(kernel_id, even_if_held):
                records.forget(self._state, kernel_id, even_if_held)
            case messages.PrepareMicrovm(order):
                os.nice(_BACKGROUND)
                os.environ.update(PATH=order.path, HOME=order.home)
                with ignoring(_log, "prepare a microVM", SandboxError):  # The next start reports the cause.
                    choice.prepare_microvm(self._state, *plan(order, self._state)[:2])
            case messages.DropUnused(images):
                forks.collect(self._state)
                # Removing an image makes its snapshots stale, and removing those frees its disks.
                lines = [f"image {digest[:12]}" for digest in catalog.collect(self._state, images)]
                lines += [f"leftovers of kernel {each}" for each in records.collect(self._state)]
                lines += [f"snapshot {folder.parent.name}" for folder in snapshots.collect(self._state)]
                return messages.Lines(
                    lines + [f"disk layer {each.stem}" for each in disk.remove_unused(self._state)]
                )
            case _:
                assert_never(request)
        return Done()

    def _prepare(self, order: Order, folder: Path) -> messages.Prepared:
        os.environ.update(PATH=order.path, HOME=order.home)
        for attempts_left in reversed(range(_PLANS)):
            image, shape, (backend, note, provisional) = plan(order, self._state)
            try:
                self._snapshot = snapshots.ensure(backend, image, shape, self._state)
                break
            except snapshots.ImageChanged:
                if not attempts_left:
                    raise
        self._order, self._folder, self._image, self._shape, self._backend = (
            order,
            folder,
            image,
            shape,
            backend,
        )
        self._snapshot_is_open, self._started = True, time.time_ns()
        self._key = snapshots.checkpoint_key(backend, image, shape)
        self._shares = Shares(image, Path(order.home), self._state)
        self._tools = Tools(order, image, shape, self._state, backend.search_paths.get("PATH"))
        self._why_cold = backend.why_cold(self._snapshot.folder)
        return messages.Prepared(
            isolation=backend.name,
            title=backend.title,
            description=backend.describe(),
            patience=backend.patience,
            caveat=backend.caveat,
            gpus=backend.gpus,
            unlisted_driver=backend.unlisted_driver,
            cpus=shape.cpus,
            cold=bool(self._why_cold),
            provisional=provisional,
            note=self._why_cold if self._why_cold and backend.saves else note,
            image_digest=image.id if image.root else None,
            python=image.python if image.root else order.python,
            why_unsaved=backend.why_unsaved,
            save_cuts_control=backend.save_cuts_control,
            lower_memory=backend.lower_memory(shape),
        )

    def _restore(self, checkpoint: str | None) -> messages.Restored:
        private_directory(Port.SHELL.path(self._folder).parent)
        ends = {name: sockets.listen(Port[name.upper()].path(self._folder)) for name in CHANNELS}
        ends["forward"] = sockets.listen(Port.FORWARD.path(self._folder))
        dialled = sockets.listen(Port.NETWORK.path(self._folder))
        guest, place = (self._image, self._shape), (self._folder, self._cgroup.enter)
        if checkpoint:
            machine = self._backend.restore_checkpoint(
                *guest, self._snapshot.folder, Path(checkpoint), *place
            )
        else:
            machine = self._backend.restore(*guest, self._snapshot.folder, *place)
        self._machine, died = machine, os.pidfd_open(machine.pid)
        gates = {"files": self._fork_gate("files gate", files.run)}
        requests: dict[str, AttachFiles | AttachNetwork] = {"files": self._diagnosed(machine.files)}
        gates["network"] = self._fork_gate("network gate", network.run)
        requests["network"] = AttachNetwork([dialled.detach()])
        for name, gate in gates.items():
            gate.tell(requests[name])
            for fd in requests[name].fds:
                os.close(fd)
        for name, gate in gates.items():
            gate.reply_to(requests[name], self._backend.patience)
            ends[name] = gate.socket
        if not checkpoint:
            ends["agent"] = machine.connect()
        if self._why_cold:
            self._diagnosed(lambda: self._snapshot.warm(self._backend, *guest, ends["agent"]))
        if machine.monitor:
            ends["monitor"] = machine.monitor
        if machine.balloon:
            ends["balloon"] = machine.balloon
        return messages.Restored([*ends, "died"], [*(each.detach() for each in ends.values()), died])

    def _diagnosed(self, step: Callable[[], T]) -> T:
        assert self._machine
        try:
            return step()
        except SandboxError as error:
            self._machine.kill()
            raise SandboxError(f"{error} {self._machine.diagnosis()}") from error

    def _fork_gate(self, name: str, run: Callable[[socket.socket], None]) -> Link[None]:
        ours, theirs = socket.socketpair()

        def main() -> None:
            self._cgroup.enter()
            run(theirs)

        with theirs:
            self._gates.append(Process(linux.fork(name.replace(" ", "-"), main, [theirs.fileno()])))
        return Link(ours, name)

    def _start_job(self, claim: Claim) -> messages.Job:
        for job in [each for each in self._jobs if each.has_exited()]:
            self._jobs.remove(job)
            with suppress(ChildProcessError):
                job.wait()
        ours, theirs = socket.socketpair()
        known = self._image, self._snapshot, self._key, self._started, self._machine, self._layout
        main = partial(checkpoint_job.run, theirs, Situation(self._state, claim, *known))
        with theirs:
            kept = theirs.fileno(), *(self._machine.descriptors() if self._machine else ())
            self._jobs.append(Process(linux.fork("checkpoint", main, kept)))
        return messages.Job([ours.detach()])

    def _clear(self) -> None:
        self.kill()
        if not self._reap():
            raise SandboxError("The sandbox's processes do not end.")
        self._gates, self._machine = [], None
        remove_tree(Port.SHELL.path(self._folder).parent)

    def _reap(self) -> bool:
        deadline = time.monotonic() + _REAP
        try:
            while self._machine or self._jobs:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    if time.monotonic() > deadline:
                        return False
                    time.sleep(0.002)
        except ChildProcessError:
            self._jobs = []
        return True

    def kill_guest(self) -> None:
        if self._machine:
            self._machine.kill()

    def kill(self) -> None:
        for each in (*self._gates, *self._jobs):  # They go first, because the guest may be waiting on one.
            each.signal(signal.SIGKILL)
        self.kill_guest()

    def close(self) -> None:
        self.kill()
        self._reap()
        self._cgroup.destroy()
        if self._snapshot_is_open:
            self._snapshot.close()
