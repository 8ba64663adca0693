"""Reads pip's configuration as `pip install` would, without the half second that running pip takes."""

import configparser
import netrc
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...errors import SandboxError


def read_settings(python: str, environ: Mapping[str, str]) -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}, "environment": {}}
    for path in _files(python, environ):
        parser = configparser.RawConfigParser()
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            # The parser's message would quote a line, which may hold a password.
            raise SandboxError(f"@pip cannot read {path}. `pip config list` shows what is wrong.") from None
        for name in sections.keys() & {"global", "install"} & set(parser.sections()):
            sections[name].update({_key(key): value for key, value in parser.items(name)})
    for variable, value in environ.items():
        if variable.startswith("PIP_"):
            sections["environment"][_key(variable[4:])] = value
    return {key: value for section in sections.values() for key, value in section.items() if value}


def read_netrc(environ: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The user and password for each machine that is named. As in pip, a broken file counts as none."""
    path = environ.get("NETRC") or Path(environ["HOME"], ".netrc")
    with suppress(OSError, UnicodeError, netrc.NetrcParseError):
        hosts = netrc.netrc(path).hosts
        return {host: (user or account or "", word or "") for host, (user, account, word) in hosts.items()}
    return {}


def _key(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _files(python: str, environ: Mapping[str, str]) -> list[Path]:
    """In pip's order: later files win."""
    chosen = environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    shared = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    if not (chosen and os.path.exists(chosen)):
        own = environ.get("XDG_CONFIG_HOME") or Path(environ["HOME"], ".config")
        files += [Path(environ["HOME"], ".pip/pip.conf"), Path(own, "pip/pip.conf")]
    prefix = Path(python).parent.parent
    if not (prefix / "pyvenv.cfg").exists():
        prefix = Path(os.path.realpath(python)).parent.parent
    return [*files, prefix / "pip.conf", *([Path(chosen)] if chosen else [])]
