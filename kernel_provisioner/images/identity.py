"""The user's name and address, as git on the host resolves them for a project. No other setting is read."""

import logging
import os
import pwd
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress

from ..protocol.agent import GuestTools
from ..system.logs import ignoring
from .host import TOOLS, Image

_log = logging.getLogger(__name__)

# Jupyter's PATH is not searched for git, because it may name a folder that a sandbox can write.
_FOLDERS = ("/usr/local/bin", "/usr/bin", "/bin", "/run/current-system/sw/bin")
_KEYS = r"^(user|author|committer)\.(name|email)$"
_FINDS_SETTINGS = re.compile(r"HOME|XDG_CONFIG_HOME|GIT_CONFIG_\w+")
_OVERRIDES = ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL", "EMAIL")
_TIMEOUT = 5  # Seconds. An included file may be a pipe, or lie on a stalled disk.
_MAX_VALUE = 1024  # Characters.


def for_git(image: Image, project: str | None, environ: Mapping[str, str]) -> GuestTools:
    """The identity goes in git's system file, so that `git config --global` in the sandbox still wins."""
    found = _ask_git(image, project, environ)
    if "user.name" not in found and ("user.email" in found or environ.get("EMAIL")):
        with suppress(KeyError):
            if name := pwd.getpwuid(os.geteuid()).pw_gecos.partition(",")[0]:
                found["user.name"] = name
    env = {name: environ[name] for name in _OVERRIDES if environ.get(name)}
    if not found:
        return GuestTools(env=env)
    lines = ["[include]\n\tpath = /etc/gitconfig\n"] if image.root else []  # A Docker image keeps its own.
    for key, value in found.items():
        section, _, name = key.partition(".")
        quoted = re.sub(r'["\\]', r"\\\g<0>", value[:_MAX_VALUE]).replace("\n", r"\n")
        lines.append(f'[{section}]\n\t{name} = "{quoted}"\n')
    path = f"{TOOLS}/gitconfig"
    return GuestTools({path: "".join(lines)}, env | {"GIT_CONFIG_SYSTEM": path})


def _ask_git(image: Image, project: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    """`git config` only reads files, whatever a repository's settings say."""
    own = () if image.root else (f"{image.prefix}/bin",)
    if not (git := shutil.which("git", path=os.pathsep.join((*_FOLDERS, *own)))):
        return {}
    with ignoring(_log, "ask git for the user's name", OSError, ValueError, subprocess.TimeoutExpired):
        printed = subprocess.run(
            [git, "config", "--null", "--get-regexp", _KEYS],
            cwd=project or "/",
            env={name: value for name, value in environ.items() if _FINDS_SETTINGS.fullmatch(name)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
        ).stdout
        rows = (row.partition("\n") for row in printed.decode(errors="replace").split("\0"))
        return {key: value for key, _, value in rows if re.match(_KEYS, key)}  # The last one wins.
    return {}
