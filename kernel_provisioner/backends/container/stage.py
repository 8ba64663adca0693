"""The private namespaces that runc runs in, and the bundle that is mounted there."""

import json
import os
import resource
from pathlib import Path

from ... import linux
from ...images.host import Image
from ..base import Shape
from ..gvisor.spec import OPEN_FILES, PRIVATE
from ..gvisor.stage import make_read_only, mount_shares, mounts, write_root
from ..keeper import some_cpus
from . import spec

_CPUS = "sys/devices/system/cpu"


def enter(image: Image, shape: Shape, bundle: Path, ports: Path, user: int | None) -> int:
    """Enter the namespaces and fill ``bundle``. Returns the device on which the files gate must answer."""
    os.umask(0o022)
    linux.enter_namespaces(linux.CLONE_NEWPID | linux.CLONE_NEWIPC | linux.CLONE_NEWNET)
    make_read_only(Path("/sys/fs/cgroup"))  # Or runc would move the guest out from under its limits.
    linux.mount("tmpfs", bundle, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=700")
    root = bundle / spec.ROOT
    write_root(image, root)
    for folder in spec.EARLY_SCRATCH:  # runc gives a tmpfs the mode of the folder that it covers.
        Path(f"{root}{folder}").chmod(0o1777)
    _write_cpus(root / _CPUS, shape.cpus)
    for source, target in mounts(image):
        linux.mount(source, f"{root}{target}", flags=linux.MS_BIND | linux.MS_REC)

    # Only a capability opens this folder. It is read-only, so not even its owner can change its mode.
    private = Path(f"{root}{PRIVATE}")
    linux.mount("tmpfs", private, "tmpfs", data="mode=0")
    for name in ("shares", "ports", "image"):
        (private / name).mkdir()
    linux.mount(ports, private / "ports", flags=linux.MS_BIND)
    make_read_only(root)  # The mounts beneath it: the root itself is only a folder as yet.

    open_files = min(OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    tun = os.access(spec.TUN, os.R_OK | os.W_OK)
    config = spec.oci(image, shape, user=user, open_files=open_files, tun=tun)
    (bundle / "config.json").write_text(json.dumps(config))
    return mount_shares(private / "shares")


def _write_cpus(folder: Path, count: int) -> None:
    """All that the guest has of /sys. Libraries size their thread pools by it, and the agent keeps to it."""
    folder.mkdir(parents=True)
    (folder / "online").write_text(",".join(map(str, some_cpus(count))) + "\n")
    last = max(os.sysconf("SC_NPROCESSORS_CONF") - 1, *os.sched_getaffinity(0))
    for name in ("possible", "present"):
        (folder / name).write_text(f"0-{last}\n")
