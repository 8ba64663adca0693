"""User namespaces under Ubuntu's AppArmor rule.

There a process with no profile that makes a user namespace is moved to the profile ``unprivileged_userns``,
which denies every capability. A profile that says ``userns`` prevents that. It attaches when a file is
executed, by that file's resolved path, and every descendant inherits it.

So root gives a user a *launcher*: a script that only executes its arguments, with such a profile. It names no
Python and none of our files, so it serves every environment and release. Each process that makes a user
namespace descends from a supervisor, the service, ``setup`` or ``doctor``, and those start through it.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

RESTRICTED = "unprivileged_userns"

# Users have these files on their machines, so the names never change.
_NAME = "jupyter-sandbox-userns-{uid}"
_LAUNCHERS = Path("/usr/local/lib")

_RESTARTED = "_JUPYTER_SANDBOX_RESTARTED"


def grant_command(uid: int) -> str:
    """The one line that gives a user a launcher. Root reads and runs nothing that the user could change.

    The user owns the script, because that admits one user where a group would admit many. To rewrite it gains
    them nothing, since it already runs whatever they name. They cannot replace it, as its folder is root's.
    """
    steps = (
        f"n={_NAME.format(uid=uid)}",
        "p=/etc/apparmor.d/$n",
        f"f={_LAUNCHERS}/$n",
        'echo "abi <abi/4.0>, profile $n $f flags=(unconfined) { userns, }" > $p',
        "apparmor_parser -r $p",
        "rm -f $f",
        r'printf "#!/bin/sh\nexec \"\$@\"\n" > $f',
        "chmod 500 $f",
        f"chown {uid} $f",
    )
    return f"sudo sh -ec '{'; '.join(steps)}'"


def _launcher() -> Path | None:
    """This user's launcher. A file that somebody else could have written is never run."""
    uid = os.geteuid()
    path = _LAUNCHERS / _NAME.format(uid=uid)
    with suppress(OSError):
        status = path.lstat()
        if status.st_uid == uid and not status.st_mode & 0o022 and os.access(path, os.X_OK):
            return path
    return None


def permitted(argv: Sequence[str]) -> list[str]:
    """The command, through this user's launcher if there is one. It keeps its pid and descriptors."""
    return [str(launcher), *argv] if (launcher := _launcher()) else list(argv)


def grant_stamp() -> str:
    """It changes each time that the launcher is granted, so that what failed before is not kept."""
    with suppress(OSError):
        if launcher := _launcher():
            return f"-{launcher.stat().st_mtime_ns:x}"[:-6]
    return ""


def is_permitted() -> bool:
    """Whether this process descends from a launcher. For a worker of the service, that is root's."""
    return current_profile().startswith(_NAME.format(uid=""))


def restart_permitted() -> None:
    """Start this program again through the launcher, unless there is none or that has been done."""
    if os.environ.pop(_RESTARTED, None) != str(os.getpid()) and (launcher := _launcher()):
        argv = [str(launcher), sys.executable, *sys.orig_argv[1:]]
        os.execve(launcher, argv, os.environ | {_RESTARTED: str(os.getpid())})


def current_profile() -> str:
    """Such as ``unconfined`` or ``unprivileged_userns (enforce)``. It is empty where AppArmor is off."""
    try:
        return Path("/proc/self/attr/apparmor/current").read_text(errors="replace").strip()
    except OSError:
        return ""
