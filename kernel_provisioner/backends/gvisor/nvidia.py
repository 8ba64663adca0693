"""What this machine has of NVIDIA's: the driver, its files and the GPUs. Finding them opens no device."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...errors import SandboxError

CONTROL, MEMORY = "/dev/nvidiactl", "/dev/nvidia-uvm"

_DRIVER = "proc/driver/nvidia"
_TIMEOUT = 30.0  # Seconds for a module to load.
# Where distributions, NVIDIA's installer and Kubernetes put the driver's files.
_LIBRARY_FOLDERS = (
    *(f"usr/lib/{platform.machine()}-linux-gnu{below}" for below in ("", "/nvidia/current")),
    *("usr/lib64", "usr/lib", "usr/local/nvidia/lib64", "run/opengl-driver/lib"),
)
_PROGRAM_FOLDERS = ("usr/bin", "usr/local/bin", "usr/local/nvidia/bin", "run/current-system/sw/bin")
# Those for computing and for nvidia-smi. nvproxy is not asked for graphics or video.
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvidia-(allocator|cfg|compiler|fatbinaryloader|gpucomp|ml|nvvm\d*|opencl"
    r"|pkcs11(-openssl3)?|ptxjitcompiler|tileiras))\.so(\.[0-9]+)*"
)


@dataclass(frozen=True)
class Gpu:
    index: int  # As nvidia-smi counts: in the order of the PCI bus.
    minor: int
    uuid: str
    model: str

    @property
    def device(self) -> str:
        return f"/dev/nvidia{self.minor}"

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.model})"


@dataclass(frozen=True)
class Driver:
    version: str
    gpus: tuple[Gpu, ...]
    root: Path = Path("/")

    def pick(self, wanted: int | str | Sequence[str]) -> tuple[Gpu, ...]:
        """The GPUs that a ``gpus`` setting names, with all that using them takes."""
        present = f"This machine has {', '.join(map(str, self.gpus))}."
        if isinstance(wanted, int) and wanted > len(self.gpus):
            raise SandboxError(f"gpus = {wanted} is more than there are. {present}")
        if isinstance(wanted, int | str):
            picked = self.gpus[: wanted if isinstance(wanted, int) else None]
        else:
            named = {key: gpu for gpu in self.gpus for key in (str(gpu.index), gpu.uuid.lower())}
            if unknown := [name for name in wanted if name.lower() not in named]:
                raise SandboxError(f"gpus: there is no GPU {unknown[0]}. {present}")
            picked = tuple(gpu for gpu in self.gpus if gpu in [named[name.lower()] for name in wanted])
        for device in (CONTROL, MEMORY, *(gpu.device for gpu in picked)):
            self._check_device(device)
        return picked

    def _check_device(self, device: str) -> None:
        path = self.root / device.lstrip("/")
        if device == MEMORY and not path.exists() and (loader := shutil.which("nvidia-modprobe")):
            # It is missing after a boot. CUDA would run this, but cannot from inside a sandbox.
            with suppress(OSError, subprocess.TimeoutExpired):
                subprocess.run([loader, "-u", "-c", "0"], capture_output=True, timeout=_TIMEOUT)
        if not path.exists():
            raise SandboxError(f"{device} is missing. As root, run `nvidia-smi; nvidia-modprobe -u -c 0`.")
        if not os.access(path, os.R_OK | os.W_OK):
            raise SandboxError(f"You may not open {device}. Join the group that owns it, and log in again.")

    def files(self) -> dict[str, str]:
        """The driver's libraries and nvidia-smi: each one's name for the guest, and its real path."""
        cuda = f"libcuda.so.{self.version}"
        folders = [self.root / name for name in _LIBRARY_FOLDERS]
        if not (folder := next((each for each in folders if (each / cuda).is_file()), None)):
            raise SandboxError(
                f"NVIDIA's driver {self.version} is loaded, but its library {cuda} is not installed. "
                "If the driver was upgraded, restart the machine."
            )
        found = {f"lib/{path.name}": path for path in folder.iterdir() if _LIBRARY.fullmatch(path.name)}
        for name in ("libcuda", "libnvidia-ml"):  # These must match the loaded driver, wherever links lead.
            for ending in ("so", "so.1"):
                found[f"lib/{name}.{ending}"] = folder / f"{name}.so.{self.version}"
        programs = (self.root / name / "nvidia-smi" for name in _PROGRAM_FOLDERS)
        if program := next(filter(Path.is_file, programs), None):
            found["bin/nvidia-smi"] = program
        return {name: str(path.resolve()) for name, path in sorted(found.items()) if path.is_file()}


def find_driver(root: Path = Path("/")) -> Driver | None:
    """The loaded driver, if it has a GPU."""
    try:
        said = (root / _DRIVER / "version").read_text(errors="replace").partition("\n")[0]
    except OSError:
        return None
    facts = []
    for path in sorted((root / _DRIVER).glob("gpus/*/information")):
        lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
        each = {name.strip(): value.strip() for name, _, value in lines}
        if each.get("Device Minor", "").isdecimal() and each.get("GPU Excluded") != "Yes":
            facts.append(each)
    # A container's /proc lists all of the machine's GPUs, and its /dev only those that it was given.
    facts = [each for each in facts if (root / f"dev/nvidia{each['Device Minor']}").exists()] or facts
    if not facts:
        return None
    if not (version := re.search(r"\s([0-9]{3,}(?:\.[0-9]+){1,2})(?:\s|$)", said)):
        raise SandboxError(f"/{_DRIVER}/version names no version of NVIDIA's driver: {said!r}.")
    gpus = tuple(
        Gpu(index, int(each["Device Minor"]), each.get("GPU UUID", ""), each.get("Model", "unknown model"))
        for index, each in enumerate(facts)
    )
    return Driver(version[1], gpus, root)


def why_none(root: Path = Path("/")) -> str:
    """What to say where ``find_driver`` finds nothing."""
    if (root / "dev/dxg").exists():  # Each WSL 2 has it, and `nvidia-smi` works there by way of it.
        return (
            "Under WSL a GPU is reached through Windows (/dev/dxg), and gVisor can pass on only NVIDIA's "
            "driver for Linux. So no sandbox can have a GPU here, even though `nvidia-smi` may work."
        )
    return "No NVIDIA GPU with a loaded driver was found on this machine: `nvidia-smi` has to work here."
