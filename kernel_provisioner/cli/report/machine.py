"""What a report says of the machine. Each value is a number, a version or a word from a list here."""

import os
import platform
import re
import sys
from collections.abc import Container
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ...locations import service_socket

_PACKAGES = ("jupyter-sandbox", "ipykernel", "jupyter_client", "jupyter_server", "jupyterlab", "pyzmq")
_SYSTEMS = ("Linux", "Darwin", "Windows", "FreeBSD")
_ARCHITECTURES = ("x86_64", "AMD64", "aarch64", "arm64", "ARM64")
_DISTRIBUTIONS = (
    *("almalinux", "alpine", "amzn", "arch", "centos", "debian", "fedora", "linuxmint", "nixos", "ol"),
    *("opensuse-leap", "opensuse-tumbleweed", "pop", "rhel", "rocky", "sles", "ubuntu"),
)
_VENDORS = ("GenuineIntel", "AuthenticAMD")


def facts() -> dict[str, object]:
    found: dict[str, object] = {
        "system": _listed(platform.system(), _SYSTEMS),
        "release": _version(platform.release()),
        "architecture": _listed(platform.machine(), _ARCHITECTURES),
        "cpus": os.cpu_count(),
        "python": _version(platform.python_version()),
    }
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = _version(metadata.version(name))
    if sys.platform == "linux":
        found |= _linux()
    return found


def _linux() -> dict[str, object]:
    distribution: dict[str, str] = {}
    cpu: dict[str, str] = {}
    with suppress(OSError):
        distribution = platform.freedesktop_os_release()
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        cpu = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", first))
    page = os.sysconf("SC_PAGE_SIZE")
    return {
        "distribution": _listed(distribution.get("ID", ""), _DISTRIBUTIONS),
        "distribution_version": _version(distribution.get("VERSION_ID", "")),
        "cpu_vendor": _listed(cpu.get("vendor_id", ""), _VENDORS),
        "cpu_family": _version(cpu.get("cpu family", "")),
        "cpu_model": _version(cpu.get("model", "")),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * page / 2**30),
        "page_size": page,
        "cgroup": 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1,
        "kvm_opens": os.access("/dev/kvm", os.R_OK | os.W_OK),
        "in_virtual_machine": "hypervisor" in cpu["flags"].split() if "flags" in cpu else None,
        "in_container": any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv"))),
        "in_wsl": "microsoft" in platform.release().lower(),
        "as_root": os.geteuid() == 0,
        "service": service_socket() is not None,
    }


def _listed(value: str, known: Container[str]) -> str:
    return value if value in known else "other"


def _version(text: str) -> str | None:
    """The leading numbers. Whoever built a Linux or a package may have put their name after them."""
    found = re.match(r"\d+(\.\d+){0,2}", text)
    return found[0] if found else None
