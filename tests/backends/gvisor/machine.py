"""A made-up machine with NVIDIA's driver: its /proc, /dev and libraries, as a tree of files.

``python -m tests.backends.gvisor.machine FOLDER COMMAND...`` runs a command with such a tree in place, in a
mount namespace of its own. Each device there is /dev/random, which runsc opens but which computes nothing.
"""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

from kernel_provisioner.runtimes.runsc import find_runsc
from kernel_provisioner.system import linux
from tests.conftest import RUNTIMES

UUIDS = [f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "abc"]
MINORS = (2, 0, 1)  # In the order of the bus, which need not be that of the device files.
LIBRARIES = f"usr/lib/{platform.machine()}-linux-gnu"
MODULES = "/usr/share/doc"  # A folder of the `host` image that tests may cover with modules of their own.
_BANNER = (
    "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Fri May 31 09:35:42 UTC 2024\nGCC version:  12.2.0\n"
)


def a_supported_version():
    listed = subprocess.check_output([find_runsc(RUNTIMES), "nvproxy", "list-supported-drivers"], text=True)
    return max(re.findall(r"\S+", listed))


def write(root, version, libraries=LIBRARIES, programs="usr/bin"):
    files = {
        "proc/driver/nvidia/version": _BANNER.format(version),
        "proc/driver/nvidia/params": "ModifyDeviceFiles: 1\n",
        f"{programs}/nvidia-smi": "#!/bin/sh\necho made up\n",
        **dict.fromkeys(("dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia-modeset"), ""),
        **{f"{libraries}/{name}.so.{version}": name for name in ("libcuda", "libnvidia-ml", "libGLX_nvidia")},
        f"{libraries}/libnvidia-ptxjitcompiler.so.{version}": "compiler",
        f"{libraries}/libcudart.so.12": "not the driver's",
    }
    for index, minor in enumerate(MINORS):
        files[f"dev/nvidia{minor}"] = ""
        files[f"proc/driver/nvidia/gpus/0000:0{index}:00.0/information"] = (
            f"Model: \t\t Tesla T{index}\nIRQ:   \t\t 10\nGPU UUID: \t {UUIDS[index]}\n"
            f"Bus Location: \t 0000:0{index}:00.0\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
        )
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / programs / "nvidia-smi").chmod(0o755)
    (root / libraries / "libnvidia-ptxjitcompiler.so.1").symlink_to(f"libnvidia-ptxjitcompiler.so.{version}")
    return root


def change_driver(version):
    """Within ``main``'s command."""
    Path("/proc/driver/nvidia/version").write_text(_BANNER.format(version))
    Path(f"/run/opengl-driver/lib/libcuda.so.{version}").write_text("libcuda")


def main(folder, *command):
    linux.enter_namespaces()
    linux.mount("tmpfs", folder, "tmpfs", data="mode=755")
    root = write(Path(folder), a_supported_version(), "run/opengl-driver/lib", "run/current-system/sw/bin")
    for made_up in list((root / "dev").iterdir()):
        linux.mount("/dev/random", made_up, flags=linux.MS_BIND)
    for name in ("null", "zero", "random", "urandom", "fuse"):
        (root / "dev" / name).touch()
        linux.mount(f"/dev/{name}", root / "dev" / name, flags=linux.MS_BIND)
    for name in ("dev", "proc/driver", "run"):
        linux.mount(root / name, f"/{name}", flags=linux.MS_BIND | linux.MS_REC)
    linux.mount("tmpfs", MODULES, "tmpfs", data="mode=755")
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
