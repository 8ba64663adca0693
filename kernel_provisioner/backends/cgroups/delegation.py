"""Gets a delegated cgroup from systemd, and tests which limits can be enforced in it."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .homes import CONTROLLERS, homes, read, systemd_runs, unified_home

#: Seconds for a trial, which starts one Python process and asks systemd for one scope.
_TRIAL_WAIT = 30.0


class Report(NamedTuple):
    """What a supervisor started from this process could enforce."""

    #: Such as "cgroup v2, in a delegated systemd scope".
    how: str
    #: setting -> why it is not enforced
    weaker: dict[str, str]
    #: Advice on how to get the missing limits. It is empty when every limit is enforced.
    remedy: str


class _Trial(NamedTuple):
    home: str | None
    weaker: dict[str, str]


class _Scope(NamedTuple):
    #: The command prefix that runs a program in a scope, and the trial that showed that the prefix works.
    prefix: Sequence[str] = ()
    trial: _Trial | None = None
    #: Why no scope can be used. It is empty on a machine without systemd or cgroup v2.
    obstacle: str = ""


def delegated_command(argv: Sequence[str]) -> list[str]:
    """The supervisor's command, inside a delegated systemd scope where it needs one and one works.

    ``systemd-run --scope`` execs the command, so the pid, descriptors and environment are kept.
    """
    # Newer versions of systemd-run expand variables in the command unless told not to.
    options = ["--expand-environment=no"] if any("$" in word for word in argv) else []
    return [*_scope(options).prefix, *argv]


def report() -> Report:
    """Make a cgroup, limit a process in it and remove it, the way that the supervisor would."""
    prefix, tried, obstacle = _scope([])
    trial = tried or _try([])
    if isinstance(trial, str):
        weaker = {name: f"The {name} limit could not be tried: {trial}" for name in CONTROLLERS}
    else:
        weaker = trial.weaker
    versions = {home.version for name, home in homes().items() if name in CONTROLLERS.values()}
    how = "cgroup " + " and ".join(f"v{n}" for n in sorted(versions)) if versions else "no cgroups"
    if prefix:
        how += ", in a delegated systemd scope"
    return Report(how, weaker, _remedy(bool(prefix), obstacle, versions) if weaker else "")


def _remedy(in_scope: bool, obstacle: str, versions: set[int]) -> str:
    service = "run `jupyter sandbox serve` as the machine's service"
    if in_scope:
        return f"Add `Delegate=cpu memory pids` with `systemctl edit user@.service`, or {service}."
    if obstacle:
        return f"{obstacle} Or {service}."
    if "microsoft" in os.uname().release and os.geteuid():
        return (
            "In WSL, put `systemd=true` under [boot] in /etc/wsl.conf. In Windows, run `wsl --update` for "
            "cgroup v2, and then `wsl --shutdown`."
        )
    if 1 in versions and os.geteuid():
        return f"Only root can use cgroup v1. Boot with systemd.unified_cgroup_hierarchy=1, or {service}."
    return f"Give this container or service a writable cgroup of its own, or {service}."


def _scope(options: list[str]) -> _Scope:
    home, program = unified_home(), shutil.which("systemd-run")
    if home is None or program is None or not systemd_runs():
        return _Scope()
    user = ["--user"] if os.geteuid() else []
    prefix = [*_user_bus(), program, *user, "--scope", "--quiet", "--collect", "--property=Delegate=yes"]
    prefix += [*options, "--"]
    trial = _try(prefix)
    if isinstance(trial, str):
        advice = " Start your user manager with `loginctl enable-linger`." if user else ""
        return _Scope(obstacle=f"systemd gave no scope ({trial}).{advice}")
    if trial.home is None or CONTROLLERS.keys() <= trial.weaker.keys():
        return _Scope(
            obstacle="systemd delegates no controllers. Set `Delegate=cpu memory pids` for user@.service."
        )
    if limit := escaped_limit(home, Path(trial.home)):
        return _Scope(
            obstacle=f"A systemd scope would escape the limit in {limit}. Put that limit on the user's slice."
        )
    return _Scope(prefix, trial)


def _user_bus() -> list[str]:
    """A prefix that leads to this user's own manager.

    After cron, ``sudo -u`` or ``su``, and on a remote desktop, the environment names no bus or another one.
    """
    folder = Path(f"/run/user/{os.geteuid()}")
    if not os.geteuid() or not os.path.exists(folder / "bus"):
        return []
    return ["/usr/bin/env", f"XDG_RUNTIME_DIR={folder}", f"DBUS_SESSION_BUS_ADDRESS=unix:path={folder}/bus"]


def escaped_limit(home: Path, scope: Path) -> Path | None:
    """A memory or CPU limit that binds a process in ``home`` and would not bind one in ``scope``.

    Task limits do not count: systemd gives every unit one, the scope included.
    """
    for folder in (home, *home.parents):
        if scope.is_relative_to(folder):
            break
        for name in ("memory.max", "memory.high", "cpu.max"):
            with suppress(FileNotFoundError):
                if not read(folder / name).startswith("max"):
                    return folder / name
    return None


def _try(prefix: list[str]) -> _Trial | str:
    """Run the trial in a new process. Returns its result, or the reason that it failed."""
    command = [*prefix, sys.executable, "-P", "-m", f"{__package__}.trial"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TRIAL_WAIT)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            return lines[-1] if lines else f"exit status {done.returncode}"
        return _Trial(**json.loads(done.stdout))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return str(error)
