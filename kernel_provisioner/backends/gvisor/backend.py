"""Snapshots and restores with runsc."""

import os
import select
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ... import linux
from ...errors import SandboxError
from ...images import stamps
from ...images.host import HOME, LAYER, Image
from ...images.runtimes import find_runsc
from ...link import Link, LinkClosed, Message
from ..base import Backend, Machine, Port, Shape, Share
from . import spec, stage
from .keeper import Keeper

_SCRATCH = {"tmp": "/tmp", "home": HOME, "env": LAYER}
_RUNSC_ENV = {"PATH": os.defpath}
_LAST_WORDS = 1.0  # Seconds.


class Gvisor(Backend):
    name = "gvisor"
    title = "gVisor"

    def __init__(self, state: Path) -> None:
        self._runsc = str(find_runsc(state))

    def identity(self, image: Image, shape: Shape) -> object:
        # gVisor keeps what it knows of the folders that running programs came from.
        programs = [path for path in (*image.system, *image.environment) if path.endswith("bin")]
        return [stamps.take([self._runsc, *programs]), spec.FLAGS, spec.oci(image), os.geteuid()]

    def _command(self, *arguments: str) -> list[str]:
        return [self._runsc, *spec.FLAGS, *arguments, spec.CONTAINER]

    def build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        stage.write_root(image, snapshot / "root")
        (snapshot / "memory").mkdir()
        control, stdin = socket.socketpair()
        warmed, say_warmed = os.pipe()

        def boot_and_save() -> int:
            # gVisor counts the CPUs that it may use as it boots, and the snapshot remembers the number.
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: shape.cpus])
            run = self._command("run", "--detach", f"--bundle={spec.STAGE}")
            if subprocess.call(run, env=_RUNSC_ENV):
                return 1
            os.close(0)  # Only the guest holds the control stream now, so its death shows.
            if not os.read(warmed, 1):
                return 1
            save = self._command("checkpoint", "--compression=none", f"--image-path={snapshot / 'memory'}")
            return subprocess.call(save, env=_RUNSC_ENV, stdin=subprocess.DEVNULL)

        def keep(log: int) -> int:
            stage.enter(image, snapshot / "root", None)
            return Keeper(None, log).run(boot_and_save, stdin.detach(), (warmed,))

        keeper = _Process(snapshot / "runsc.log", keep, (stdin.fileno(), warmed))
        stdin.close()
        os.close(warmed)
        try:
            with control:
                warm(control)
                os.write(say_warmed, b".")
                if keeper.wait():
                    raise SandboxError("runsc could not save the snapshot.")
        except SandboxError as error:
            raise SandboxError(f"{error} {keeper.diagnosis()}".strip()) from error
        finally:
            os.close(say_warmed)
            keeper.kill()
            keeper.wait()

    def restore(
        self, image: Image, shape: Shape, snapshot: Path, folder: Path, enter: Callable[[], None]
    ) -> Machine:
        control, stdin = socket.socketpair()
        monitor, warden = Link.pair()
        command = self._command("restore", f"--bundle={spec.STAGE}", f"--image-path={snapshot / 'memory'}")

        def keep(log: int) -> int:
            enter()
            stage.enter(image, snapshot / "root", Port.SHELL.path(folder).parent)
            device = stage.mount_shares()
            warden.send({}, [device])
            os.close(device)
            return Keeper(warden, log).run(lambda: os.execve(command[0], command, _RUNSC_ENV), stdin.detach())

        keeper = _Process(folder / "runsc.log", keep, (stdin.fileno(), warden.fileno()))
        stdin.close()
        warden.close()
        return _Machine(keeper, image, control, monitor)


class _Process:
    """The keeper, seen from the process that forks it."""

    def __init__(self, log_path: Path, main: Callable[[int], int], keep: tuple[int, ...]) -> None:
        self._log_path = log_path
        self._status: int | None = None
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT, 0o600)

        def guarded() -> int:
            try:
                return main(log)
            except LinkClosed:  # The start was given up.
                return 1
            except OSError as error:
                os.pwrite(log, f"The sandbox's namespaces cannot be set up: {error}.".encode(), 0)
                return 1

        self.pid = linux.fork("sandbox-keeper", guarded, (log, *keep))
        os.close(log)

    def kill(self) -> None:
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def wait(self) -> int:
        if self._status is None:
            self._status = os.waitpid(self.pid, 0)[1]
        return self._status

    def diagnosis(self) -> str:
        with suppress(OSError):
            if self._status is None:  # The guest's end shows a moment before runsc has said why.
                ended = os.pidfd_open(self.pid)
                poller = select.poll()
                poller.register(ended)
                poller.poll(_LAST_WORDS * 1000)
                os.close(ended)
            return self._log_path.read_text(errors="replace").strip()[-1500:]
        return ""


class _Machine(Machine):
    monitor: Link

    def __init__(self, keeper: _Process, image: Image, control: socket.socket, monitor: Link) -> None:
        self._keeper = keeper
        self._image = image
        self._control = control
        self.pid = keeper.pid
        self.monitor = monitor

    def files(self) -> tuple[Message, int]:
        try:
            (device,) = self.monitor.receive(Gvisor.patience)["fds"]
        except (LinkClosed, TimeoutError) as error:
            raise SandboxError("The project cannot be mounted.") from error
        return {"op": "attach", "kind": "device", "owner": [0, 0]}, device

    def connect(self) -> socket.socket:
        return self._control

    def attach_scratch(self, folder: Path, limit: int | None) -> tuple[list[Share], Message]:
        """Scratch space is three host folders behind the files gate, which counts and logs what they hold."""
        if not (folder / "env").exists():
            for name in _SCRATCH:
                (folder / name).mkdir()
            self._image.write(folder / "env", beneath=LAYER)
        return [Share(str(folder / name), target, "scratch", True) for name, target in _SCRATCH.items()], {}

    def kill(self) -> None:
        self._keeper.kill()

    def diagnosis(self) -> str:
        return self._keeper.diagnosis()
