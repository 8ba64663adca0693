"""What about this machine keeps a sandbox from starting, and the remedy for each.

``observe`` tries, in a process of its own, each thing that a sandbox needs. ``diagnose`` has no I/O.
"""

import errno
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..system import apparmor

if sys.platform == "linux":  # `doctor` imports this module on other systems too, to say that it needs Linux.
    from ..system import linux

TRIAL_TIMEOUT = 30.0  # The trial takes a tenth of a second on an idle machine.

_APPARMOR = "kernel.apparmor_restrict_unprivileged_userns"
_USERNS_CLONE = "kernel.unprivileged_userns_clone"
_MAX_USERNS = "user.max_user_namespaces"
_NOBODY = 65534
_CONTAINER_FLAGS = (
    "--device /dev/fuse --cap-add SYS_ADMIN --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined"
)


@dataclass(frozen=True)
class Facts:
    system: str = "Linux"
    machine: str = "x86_64"
    uid: int = 1000
    in_service: bool = False  # The trial stood for a worker of the machine's service.
    in_container: bool = False
    loads_profiles: bool = True  # Root can load AppArmor profiles here, as in LXD but not in Docker.
    profile: str = ""  # The AppArmor profile that the trial ended in.
    sysctls: Mapping[str, str] = field(default_factory=dict)
    failures: Mapping[str, int] = field(default_factory=dict)  # The trial's step -> its errno.


def explain(in_service: bool = False) -> list[str]:
    """One paragraph for each obstacle on this machine. For ``doctor``, and for a launch that has failed."""
    return diagnose(observe(in_service))


def explain_to_administrator() -> str | None:
    """What root must do, if AppArmor would stop the service's workers. Root's own trial would not show it."""
    facts = observe(in_service=True)
    return _apparmor_remedy(facts) if _is_apparmors_rule(facts) else None


def diagnose(facts: Facts) -> list[str]:
    if facts.system != "Linux":
        return [
            f"Sandboxes need Linux, and this is {facts.system}. Run Jupyter in a Linux virtual machine "
            "(WSL 2 on Windows), or on a Linux host."
        ]
    if facts.machine not in ("x86_64", "aarch64"):
        return [f"gVisor and Firecracker need an x86-64 or arm64 machine, and this is {facts.machine}."]
    failed = {step: os.strerror(code) for step, code in facts.failures.items()}
    found = []
    if "namespaces" in failed:
        found.append(f"Cannot make namespaces ({failed['namespaces']}). {_namespace_remedy(facts)}")
    if "open fuse" in failed:
        found.append(
            f"Cannot open /dev/fuse ({failed['open fuse']}), through which the project is shared. "
            + _fuse_remedy(facts)
        )
    for step in ("mount fuse", "mount proc"):
        if step in failed:
            found.append(f"Cannot {step} in a private namespace ({failed[step]}). {_namespace_remedy(facts)}")
    if "trial" in failed:
        found.append(f"The trial of namespaces and FUSE did not finish ({failed['trial']}). Try again.")
    return found


def _container_remedy(flags: str) -> str:
    return f"This is a container. With Docker or Podman, start it with `{flags}`."


def _namespace_remedy(facts: Facts) -> str:
    if facts.sysctls.get(_MAX_USERNS) == "0":
        return f"User namespaces are switched off. As root, run `sysctl -w {_MAX_USERNS}=15000`."
    if facts.uid and facts.sysctls.get(_USERNS_CLONE) == "0":
        return f"User namespaces are switched off. As root, run `sysctl -w {_USERNS_CLONE}=1`."
    if _is_apparmors_rule(facts):
        return _apparmor_remedy(facts)
    if facts.in_container:
        return _container_remedy(_CONTAINER_FLAGS)
    if facts.failures.get("namespaces") == errno.ENOSPC:
        return "A limit on their number has been reached. As root, raise user.max_*_namespaces with sysctl."
    return (
        "Something that confines this process forbids it: look for a chroot, a seccomp filter, an SELinux "
        "rule, a snap's AppArmor profile, or RestrictNamespaces= in the systemd unit that runs Jupyter."
    )


def _is_apparmors_rule(facts: Facts) -> bool:
    """Ubuntu moves the process to a profile without capabilities or, if that is not loaded, refuses it."""
    if not facts.uid or not facts.failures.keys() & {"namespaces", "mount fuse", "mount proc"}:
        return False
    refused = facts.failures.get("namespaces") == errno.EACCES and facts.profile == "unconfined"
    suspected = facts.sysctls.get(_APPARMOR) == "1" and (refused or not facts.profile)
    return suspected or apparmor.RESTRICTED in facts.profile


def _apparmor_remedy(facts: Facts) -> str:
    cause = "AppArmor keeps user namespaces from programs that have no profile, as Ubuntu does by default."
    if facts.in_container and not facts.loads_profiles:
        return (
            f"{cause} On this container's host, load the profile `abi <abi/4.0>, profile NAME "
            "flags=(unconfined) { userns, }`, and start the container with `--security-opt apparmor=NAME`."
        )
    if facts.in_service:
        return (
            f"{cause} This command allows them to the machine's service and all that it runs for its users. "
            f"An administrator runs it once, and then restarts the service:\n{apparmor.grant_command(0)}"
        )
    return (
        f"{cause} This command writes a profile, and a script through which any program of yours, and no "
        "other user's, can have them. To undo it, delete the two files. Run it once, and try again:\n"
        + apparmor.grant_command(facts.uid)
    )


def _fuse_remedy(facts: Facts) -> str:
    if facts.in_container and facts.failures["open fuse"] != errno.EACCES:
        return _container_remedy("--device /dev/fuse")
    if facts.failures["open fuse"] == errno.EACCES:
        return "As root, run `chmod 666 /dev/fuse`, which is its usual mode."
    return "As root, run `modprobe fuse`. Under systemd, look for PrivateDevices= in Jupyter's unit."


def observe(in_service: bool = False) -> Facts:
    if platform.system() != "Linux":
        return Facts(system=platform.system())
    uid = os.geteuid()
    argv = [sys.executable, "-P", "-m", __name__]
    if not (in_service and uid):  # A worker has the service's profile, whatever launcher its user has.
        argv = apparmor.permitted(argv)
    if in_service and not uid:
        uid, argv = _NOBODY, [*argv, str(_NOBODY)]
    failures, profile = _run_trial(argv)
    return Facts(
        machine=platform.machine(),
        uid=uid,
        in_service=in_service,
        in_container=(
            any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv", "/run/systemd/container")))
            or "KUBERNETES_SERVICE_HOST" in os.environ
        ),
        loads_profiles=os.path.isdir("/sys/kernel/security/apparmor"),
        profile=profile,
        sysctls={name: _sysctl(name) for name in (_APPARMOR, _USERNS_CLONE, _MAX_USERNS)},
        failures=failures,
    )


def _sysctl(name: str) -> str:
    try:
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    except OSError:
        return ""


def _run_trial(argv: list[str]) -> tuple[dict[str, int], str]:
    # Not a fork: the caller may have threads, and a process with threads cannot enter a user namespace.
    try:
        failures, profile = json.loads(
            subprocess.run(argv, capture_output=True, timeout=TRIAL_TIMEOUT).stdout
        )
        return failures, profile
    except subprocess.TimeoutExpired:
        return {"trial": errno.ETIMEDOUT}, ""
    except (OSError, ValueError):
        return {"trial": errno.ENOEXEC}, ""


def _trial() -> dict[str, int]:
    """Runs in its own process, whose mounts are private and end with it."""
    failures: dict[str, int] = {}

    def passes(step: str, action: Callable[[], object]) -> bool:
        try:
            action()
        except OSError as error:
            failures[step] = error.errno or errno.EIO
        return step not in failures

    def mount_fuse() -> None:
        options = f"fd={os.open('/dev/fuse', os.O_RDWR)},rootmode=40000,user_id=0,group_id=0"
        linux.mount("trial", "/tmp", "fuse", linux.MS_NOSUID | linux.MS_NODEV, options)

    def mount_proc() -> None:
        if child := os.fork():  # Only a child is in the new pid namespace.
            if code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
                raise OSError(code, "mount proc")
            return
        flags = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
        passes("mount proc", lambda: linux.mount("proc", "/proc", "proc", flags))
        os._exit(failures.get("mount proc", 0))

    has_fuse = passes("open fuse", lambda: os.close(os.open("/dev/fuse", os.O_RDWR)))
    was_root = os.geteuid() == 0
    others = linux.CLONE_NEWPID | linux.CLONE_NEWNET | linux.CLONE_NEWIPC
    if passes("namespaces", lambda: linux.enter_namespaces(others)):
        if has_fuse:
            passes("mount fuse", mount_fuse)
        passes("mount proc", mount_proc)
        if was_root:  # runsc confines itself in a user namespace even then.
            passes("namespaces", lambda: linux.checked(linux.libc.unshare(linux.CLONE_NEWUSER), "unshare"))
    return failures


if __name__ == "__main__":
    for user in map(int, sys.argv[1:]):
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    print(json.dumps([_trial(), apparmor.current_profile()]))
