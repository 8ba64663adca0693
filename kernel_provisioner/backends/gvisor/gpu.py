"""gVisor with GPUs. Its nvproxy passes the guest's calls on to NVIDIA's driver on the host.

The devices are named in the spec, so runsc needs none of NVIDIA's container tools and runs no hook. runsc
cannot save a guest that has a GPU open. So each snapshot is tried once, and where it fails starts are cold.
"""

import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...errors import Code, SandboxError
from ...images import stamps
from ...images.host import Image
from ...ipc.link import Link
from ...protocol.agent import OpenDevices
from ...system import linux
from ...system.paths import private_directory, remove_tree
from ..base import Shape
from ..oci.exec_monitor import MonitorProcess
from . import drivers, nvidia, spec, stage
from .backend import Gvisor, NotSaved
from .exec_monitor import RunscMonitor

_MAJOR, _CONTROL_MINOR = 195, 255  # Fixed by the driver. runsc picks the major of nvidia-uvm for itself.
_VERSION = "driver"  # In a snapshot's folder: the version whose definition it runs under.
_UNDEFINED = b"unsupported Nvidia driver version"
_IN_USE = "runsc could not save one. If a module in `preload` opens the GPU, take it out."


class GpuGvisor(Gvisor):
    search_paths = {"PATH": f"{spec.GPU}/bin", "LD_LIBRARY_PATH": f"{spec.GPU}/lib"}  # noqa: RUF012
    why_unsaved = "A sandbox with a GPU cannot be saved, because the GPU's memory would be left out."

    def __init__(
        self,
        state: Path,
        wanted: int | str | Sequence[str],
        root: Path = Path("/"),
        allow_unlisted: bool = False,
    ) -> None:
        if not (driver := nvidia.find_driver(root)):
            raise SandboxError(
                f"This kernel's settings ask for a GPU. {nvidia.why_none(root)} To do without, pick "
                "a kernel that has no `gpus` setting."
            )
        self._picked = driver.pick(wanted)
        self._files = driver.files()
        runsc, self._versions, self.caveat = drivers.match(state, driver.version, allow_unlisted)
        super().__init__(state, runsc)
        self.unlisted_driver = bool(self.caveat)
        self._flags = (*self._flags, "--nvproxy", *[drivers.UNLISTED_FLAG] * self.unlisted_driver)
        self._version = self._versions[0]  # A snapshot names the one that it was built with.
        self._numbers = {nvidia.CONTROL: (_MAJOR, _CONTROL_MINOR), nvidia.MEMORY: (0, 0)}
        self._numbers |= {gpu.device: (_MAJOR, gpu.minor) for gpu in self._picked}
        self.gpus = tuple(map(str, self._picked))

    def describe(self) -> str:
        return (
            f"gVisor, with {', '.join(self.gpus)}" + " on an unlisted driver (weaker)" * self.unlisted_driver
        )

    def identity(self, image: Image, shape: Shape) -> object:
        driver = self._versions, self._files, stamps.versions(self._files.values())
        return [super().identity(image, shape), *driver]

    def _command(self, *arguments: str) -> list[str]:
        # Why gVisor's kernel did not boot is written only to this log.
        log = ["--log=/proc/self/fd/2"] if self.unlisted_driver and arguments[0] == "run" else []
        return super()._command(f"--nvproxy-driver-version={self._version}", *log, *arguments)

    def _start(self, shape: Shape, snapshot: Path, memory: Path | None = None) -> Callable[[], None]:
        self._version = (snapshot / _VERSION).read_text()
        return super()._start(shape, snapshot, memory)

    def sources(self, shape: Shape) -> list[str]:
        return [*super().sources(shape), *self._files.values()]

    def _oci(self, image: Image) -> dict[str, Any]:
        oci = spec.oci(image)
        oci["linux"]["devices"] = [
            {"path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666, "uid": 0, "gid": 0}
            for path, (major, minor) in self._numbers.items()
        ]
        return oci

    def _enter(self, image: Image, snapshot: Path, ports: Path | None) -> None:
        super()._enter(image, snapshot, ports)
        dev, folder = Path(f"{spec.ROOT}/dev"), Path(f"{spec.ROOT}{spec.GPU}")
        for each in (dev, folder):
            linux.mount("tmpfs", each, "tmpfs", data="mode=755")
        for device in self._numbers:  # runsc binds each onto a file, which it cannot make in our root.
            (dev / os.path.basename(device)).touch()
        for name, source in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()
            linux.mount(source, folder / name, flags=linux.MS_BIND)
        for each in (dev, folder):
            stage.make_read_only(each)

    def build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        # runsc does not tell which unlisted drivers it has a definition of, except by refusing to boot.
        for version in self._versions:
            self._version = version
            (snapshot / _VERSION).write_text(version)
            try:
                return self._build(image, shape, snapshot, warm)
            except SandboxError:
                log = snapshot / "runsc.log"
                if not log.exists() or _UNDEFINED not in log.read_bytes():
                    raise
            remove_tree(snapshot)
            private_directory(snapshot)
        driver = self._versions[0]
        raise SandboxError(
            f"{self._runsc} does not know NVIDIA's driver {driver}, and lists none of the "
            f"{driver.partition('.')[0]} series, so no setting can make it work. Install one of those that "
            f"`{self._runsc} nvproxy list-supported-drivers` prints."
        )

    def _build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        try:
            super().build(image, shape, snapshot, warm)
        except NotSaved:
            why = _IN_USE
        else:
            if not (failure := self._trial(image, shape, snapshot)):
                return
            why = f"a restored one cannot open the GPU: {failure}"
        remove_tree(snapshot / "memory")
        self.mark_cold(snapshot, f"This GPU kernel starts cold, without a snapshot, because {why}")
        if failure := self._trial(image, shape, snapshot):
            raise SandboxError(f"A sandbox cannot open the GPU: {failure}")

    def _trial(self, image: Image, shape: Shape, snapshot: Path) -> str | None:
        """Start a sandbox as a kernel would, and have it open each device. Returns what went wrong."""
        control, stdin = socket.socketpair()
        start = self._start(shape, snapshot)

        def run_monitor(log: int) -> int:
            self._enter(image, snapshot, None)
            return RunscMonitor(None, log).run(start, stdin.detach())

        process = MonitorProcess(snapshot / "runsc.log", run_monitor, (stdin.fileno(),))
        stdin.close()
        try:
            with control:
                Link(control, "guest").call(OpenDevices(list(self._numbers)), self.patience)
            return None
        except SandboxError as error:
            return (
                f"{error}." if error.code is Code.FAILED else process.diagnosis() or "runsc did not answer."
            )
        finally:
            process.kill()
            process.wait()
