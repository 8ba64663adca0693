"""Reads pip's configuration as `pip install` would, without the half second that running pip takes."""

import configparser
import netrc
import os
import runpy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ...errors import SandboxError
from .shares import shared_folder


def read_settings(python: str, environ: Mapping[str, str], shared: Sequence[str] = ()) -> dict[str, str]:
    """``shared`` are the guest's folders. It never sees an environment's own file, even in one of them."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}, "environment": {}}
    own = _prefix(python) / "pip.conf"
    for path in _files(own, environ):
        if path != own and os.path.exists(path) and (folder := shared_folder(path, shared)):
            raise SandboxError(
                f"@pip takes its hosts from {path}, inside {folder}, which the sandbox can reach."
                " Move it out, or name the index in allow_hosts."
            )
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


class PublicIndex(NamedTuple):
    url: str
    host: str
    file_host: str


@cache
def public_indexes() -> tuple[PublicIndex, ...]:
    """pip's default index and then its twin for tests, as our own pip has them. Empty if it does not say."""
    with suppress(OSError, KeyError, AttributeError, ImportError):
        if (pip := find_spec("pip")) and pip.origin:
            names = runpy.run_path(str(Path(pip.origin).with_name("_internal") / "models/index.py"))
            found = names["PyPI"], names["TestPyPI"]
            return tuple(PublicIndex(one.simple_url, one.netloc, one.file_storage_domain) for one in found)
    return ()


def read_netrc(environ: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The user and password for each machine that is named. As in pip, a broken file counts as none."""
    path = environ.get("NETRC") or Path(environ["HOME"], ".netrc")
    with suppress(OSError, UnicodeError, netrc.NetrcParseError):
        hosts = netrc.netrc(path).hosts
        return {host: (user or account or "", word or "") for host, (user, account, word) in hosts.items()}
    return {}


def _key(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _files(site: Path, environ: Mapping[str, str]) -> list[Path]:
    """In pip's order: later files win."""
    chosen = environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    shared = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [*(Path(folder, "pip/pip.conf") for folder in shared), Path("/etc/pip.conf")]
    if not (chosen and os.path.exists(chosen)):
        own = environ.get("XDG_CONFIG_HOME") or Path(environ["HOME"], ".config")
        files += [Path(environ["HOME"], ".pip/pip.conf"), Path(own, "pip/pip.conf")]
    return [*files, site, *([Path(chosen)] if chosen else [])]


def _prefix(python: str) -> Path:
    prefix = Path(python).parent.parent
    return prefix if (prefix / "pyvenv.cfg").exists() else Path(os.path.realpath(python)).parent.parent
