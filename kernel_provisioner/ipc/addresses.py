"""Where supervisors and wardens listen, and keep what lasts only while they run.

    run/NAME/lock             held by the supervisor and its wardens
    run/NAME/socket
    run/NAME/log              the diagnostic log of the supervisor and all that it forks
    run/NAME/sandboxes/ID/    one sandbox: its ports, its control socket and, once claimed, its kernel's id
    run/NAME/scratch/ID/      one lease's scratch space
    run/carried/KERNEL.json   what a kernel's next sandbox inherits

Each installation of this package has its own supervisor, so an upgrade never sends a launch to old code.
"""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

from ..system import apparmor
from ..system.atomic import write_file


@cache
def _installation() -> str:
    package = Path(__file__).resolve().parents[1]
    sources = (
        os.path.join(at, name) for at, _, names in os.walk(package) for name in names if name[-3:] == ".py"
    )
    newest = max(os.stat(source).st_mtime_ns for source in sources)
    # A home may be shared between machines, and a state directory between containers.
    where = os.uname().nodename, os.stat("/proc/self/ns/mnt").st_ino
    return hashlib.sha256(repr((str(package), sys.prefix, newest, where)).encode()).hexdigest()[:12]


def own_supervisor(state: Path) -> Path:
    # One that started before AppArmor allowed it user namespaces could never start a sandbox.
    return state / "run" / f"{_installation()}{apparmor.grant_stamp()}"


def supervisors(state: Path) -> list[Path]:
    return sorted(lock.parent for lock in state.glob("run/*/lock"))


def carried(state: Path, kernel_id: str) -> Path:
    return state / "run" / "carried" / f"{kernel_id}.json"


def control_socket(sandbox: Path) -> Path:
    return sandbox / "warden"


def label(sandbox: Path, kernel_id: str) -> None:
    """Write the kernel's id beside its control socket, so that finding one warden disturbs no other."""
    write_file(sandbox / "kernel-id", kernel_id.encode())
    (sandbox / "kernel-id").chmod(0o644)  # The permissions of its parent folders limit who can read it.


def control_sockets(state: Path, prefix: str | None = None) -> list[Path]:
    """Every control socket, or with ``prefix`` those of the kernels whose id may begin so."""
    found = sorted(state.glob("run/*/sandboxes/*/warden"))
    return [each for each in found if prefix is None or _may_hold(each.parent, prefix)]


def kernel_of(control_socket: Path) -> str | None:
    try:
        return (control_socket.parent / "kernel-id").read_text()
    except OSError:
        return None


def _may_hold(sandbox: Path, prefix: str) -> bool:
    try:
        return (sandbox / "kernel-id").read_bytes().startswith(prefix.encode(errors="replace"))
    except FileNotFoundError:
        return False
    except OSError:
        return True
