"""Snapshots and restores with runsc."""

import os
import resource
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...errors import SandboxError
from ...images import stamps
from ...images.host import Image
from ...ipc.link import Link
from ...protocol.base import Done
from ...protocol.checkpoints import SaveGuest
from ...protocol.gates import AttachFiles, ToExecMonitor
from ...runtimes.runsc import find_runsc, sentry
from ..base import Backend, Machine, Port, Shape
from ..oci.exec_monitor import MonitorProcess
from ..oci.machine import OciMachine, blank_scratch, some_cpus
from . import releases, spec, stage
from .exec_monitor import RunscMonitor

_SAVE_PATIENCE = 3600.0  # Seconds. The warden has a shorter limit of its own.
_RUNSC_ENV = {"PATH": os.defpath}
# The pid namespace lasts as long as its first process. A shell that reads a silent pipe is a cheaper one than
# a runsc that waits. The end of the sandbox shows in its trace.
_THEN_STAY = '"$@" 9<&- && exec <&9 && read line'


class NotSaved(SandboxError):
    """The guest started, and runsc could not save it."""


class Gvisor(Backend):
    name = "gvisor"
    title = "gVisor"
    fixes_memory = False

    def __init__(self, state: Path, runsc: Path | None = None) -> None:
        self._runsc = str(runsc or find_runsc(state))
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        self._flags: tuple[str, ...] = (*spec.FLAGS, spec.name_cache(descriptors))

    def identity(self, image: Image, shape: Shape) -> object:
        # gVisor keeps what it knows of the folders that running programs came from.
        programs = [path for path in (*image.system, *image.environment) if path.endswith("bin")]
        return [stamps.versions([self._runsc, *programs]), self._flags, self._oci(image), os.geteuid()]

    def sources(self, shape: Shape) -> list[str]:
        return [self._runsc, str(sentry(Path(self._runsc)))]

    def _oci(self, image: Image) -> dict[str, Any]:
        return spec.oci(image)

    def _enter(self, image: Image, snapshot: Path, ports: Path | None) -> None:
        stage.enter(image, snapshot / "root", ports, self._oci(image))

    def _command(self, *arguments: str) -> list[str]:
        return [self._runsc, *self._flags, *arguments, spec.CONTAINER]

    def build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        stage.write_root(image, snapshot / "root")
        (snapshot / "memory").mkdir()
        releases.note_flags(self._runsc, snapshot)
        control, stdin = socket.socketpair()
        warmed, say_warmed = os.pipe()

        def boot_and_save() -> int:
            # gVisor counts the CPUs that it may use as it boots, and the snapshot remembers the number.
            os.sched_setaffinity(0, some_cpus(shape.cpus))
            run = self._command("run", "--detach", f"--bundle={spec.STAGE}")
            if subprocess.call(run, env=_RUNSC_ENV):
                return 1
            os.close(0)  # Only the guest holds the control stream now, so its death shows.
            if not os.read(warmed, 1):
                return 1
            save = self._command("checkpoint", *spec.SAVING, f"--image-path={snapshot / 'memory'}")
            return subprocess.call(save, env=_RUNSC_ENV, stdin=subprocess.DEVNULL)

        def run_monitor(log: int) -> int:
            self._enter(image, snapshot, None)
            return RunscMonitor(None, log).run(boot_and_save, stdin.detach(), (warmed,))

        process = MonitorProcess(snapshot / "runsc.log", run_monitor, (stdin.fileno(), warmed))
        stdin.close()
        os.close(warmed)
        try:
            with control:
                warm(control)
                os.write(say_warmed, b".")
                if process.wait():
                    raise NotSaved(f"runsc could not save the snapshot. {process.diagnosis()}".strip())
        except NotSaved:
            raise
        except SandboxError as error:
            raise SandboxError(f"{error} {process.diagnosis()}".strip()) from error
        finally:
            os.close(say_warmed)
            process.kill()
            process.wait()

    def _start(self, shape: Shape, snapshot: Path, memory: Path | None = None) -> Callable[[], None]:
        """What the first process does to run the runsc of a new sandbox."""
        cold = self.why_cold(snapshot)
        flags = releases.noted_flags(snapshot)
        restore = (*flags.before, "restore", *flags.after, f"--image-path={memory or snapshot / 'memory'}")
        command = self._command(*(["run"] if cold else restore), "--detach", f"--bundle={spec.STAGE}")

        def start() -> None:
            if cold:
                os.sched_setaffinity(0, some_cpus(shape.cpus))
            releases.spare_waits(flags)
            silent = os.open(f"/proc/self/fd/{os.pipe()[0]}", os.O_RDWR)
            os.set_inheritable(os.dup2(silent, 9), True)
            os.execve("/bin/sh", ["sh", "-c", _THEN_STAY, "sh", *command], _RUNSC_ENV)

        return start

    def restore(
        self, image: Image, shape: Shape, snapshot: Path, folder: Path, enter: Callable[[], None]
    ) -> Machine:
        return self._restore(image, shape, snapshot, None, folder, enter)

    def restore_checkpoint(
        self,
        image: Image,
        shape: Shape,
        snapshot: Path,
        checkpoint: Path,
        folder: Path,
        enter: Callable[[], None],
    ) -> Machine:
        return self._restore(image, shape, snapshot, checkpoint, folder, enter)

    def _save(self, request: SaveGuest) -> Done:
        """This runs in the exec monitor, whose children are in runsc's namespaces."""
        command = self._command(
            "checkpoint", "--leave-running", *spec.SAVING, f"--image-path={request.folder}"
        )
        ran = subprocess.run(command, env=_RUNSC_ENV, stdin=subprocess.DEVNULL, capture_output=True)
        if ran.returncode:
            said = ran.stderr.decode(errors="replace").partition("goroutine")[0]
            raise SandboxError(f"The runtime says: {' '.join(said.split()).rstrip(':')[:400]}")
        return Done()

    def _restore(
        self,
        image: Image,
        shape: Shape,
        snapshot: Path,
        checkpoint: Path | None,
        folder: Path,
        enter: Callable[[], None],
    ) -> Machine:
        control, stdin = socket.socketpair()
        monitor, theirs = socket.socketpair()
        saver, saves = socket.socketpair()
        warden: Link[ToExecMonitor] = Link(theirs, "warden", ToExecMonitor)
        start = self._start(shape, snapshot, checkpoint)
        final_results = releases.noted_flags(snapshot).final_results

        def start_when_released() -> None:
            if not checkpoint or os.read(0, 1):
                start()

        def run_monitor(log: int) -> int:
            enter()
            self._enter(image, snapshot, Port.SHELL.path(folder).parent)
            fds = [stage.mount_shares(spec.SHARES), *stage.mount_scratch(blank_scratch(folder))]
            warden.send(AttachFiles("device", (0, 0), fds))
            for fd in fds:
                os.close(fd)
            watcher = RunscMonitor(warden, log, final_results)
            watcher.serve(Link(saves, "job", SaveGuest), self._save)
            return watcher.run(start_when_released, stdin.detach())

        kept = stdin.fileno(), warden.fileno(), saves.fileno()
        process = MonitorProcess(folder / "runsc.log", run_monitor, kept)
        for each in (stdin, warden, saves):
            each.close()
        return _Sandbox(process, image, folder, control, monitor, saver)


class _Sandbox(OciMachine):
    def __init__(
        self,
        process: MonitorProcess,
        image: Image,
        folder: Path,
        control: socket.socket,
        monitor: socket.socket,
        saver: socket.socket,
    ) -> None:
        super().__init__(process, image, folder, control, monitor)
        self._saver: Link[None] = Link(saver, "exec monitor")

    def descriptors(self) -> list[int]:
        return [self._saver.fileno()]

    def save(self, folder: Path) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._saver.tell(request := SaveGuest(str(folder), [theirs.fileno()]))
            Link[None](ours, "exec monitor").reply_to(request, _SAVE_PATIENCE)

    def release(self) -> None:
        self._control.send(b".")
