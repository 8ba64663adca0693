"""The administrator's file as the service reads it: its own table, and each caller's settings and quotas."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import SandboxError
from ..policy import Policy, PolicyError, places, values
from ..policy.admin import AdminFile, AdminSettings
from ..policy.layers import parse_admin
from ..policy.settings import IMPLIED_CEILINGS, MIN_MEMORY, canonical_names
from .root import Identity

STDERR = "stderr"  # A value of `syslog` for machines that have none, such as containers.

# These apply where the administrator has set no ceiling of that name.
_CEILINGS: dict[str, Any] = IMPLIED_CEILINGS | {
    "allow_hosts": ["*:*"],  # Every public host, and nothing local.
    "isolation": "gvisor",
    "image": "host",
    "pool_size": Policy.pool_size,
    "audit_max_size": Policy.audit_max_size,
    "undo_max_size": Policy.undo_max_size,
    "checkpoint_max_size": Policy.checkpoint_max_size,
}


@dataclass(frozen=True)
class Quota:
    kernels: int | None = 32
    memory: int | None = None  # The sum of the kernels' limits.


@dataclass(frozen=True)
class Options:
    """The ``[service]`` table."""

    max_kernels: int | None = None
    max_memory: int | None = None
    max_pool: int | None = 32
    pythons: tuple[str, ...] | None = None
    metrics: tuple[str, int] | None = None
    syslog: str | None = None


def _address(value: object) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[?(.+?)\]?:)?([0-9]{1,5})", str(value).strip())
    if not found or not 0 < int(found[2]) < 1 << 16:
        raise PolicyError(f'{values.quoted(value)} is not an address such as "127.0.0.1:9464".')
    return found[1] or "127.0.0.1", int(found[2])


def _absolute(value: object) -> str:
    if not (path := values.text(value)).startswith("/"):
        raise PolicyError(f"{values.quoted(value)} is not an absolute path.")
    return path


def _count(value: object) -> int:
    return values.count(value, 0)


def _memory(value: object) -> int:
    return values.size(value, MIN_MEMORY)


_QUOTAS = {"kernels": _count, "memory": _memory}
_OPTIONS: dict[str, Callable[[object], object]] = {
    "max_kernels": _count,
    "max_memory": _memory,
    "max_pool": _count,
    "pythons": lambda value: tuple(map(_absolute, values.texts(value))),
    "metrics": _address,
    "syslog": lambda value: STDERR if value == STDERR else _absolute(value),
}


def _parsed(table: Mapping[str, Any], where: str, parsers: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, value in canonical_names(table, where, parsers).items():
        try:
            found[name] = None if values.is_off(value) else parsers[name](value)
        except SandboxError as error:
            raise PolicyError(f"{where}: {name}: {error}") from None
    return found


class CallerConfig:
    """``written`` is sent to the client, which lowers its own settings to those ceilings before a launch."""

    def __init__(self, written: AdminSettings, home: Path | None) -> None:
        self.options = Options(**_parsed(written.service or {}, f"{written.file} [service]", _OPTIONS))
        self.quota = Quota(**_parsed(written.quotas, f"{written.file} [quotas]", _QUOTAS))
        self.home = home
        self.written = AdminSettings(written.file, written.defaults, dict(written.ceilings))
        defaults, ceilings = parse_admin(self.written, home or Path("/"))
        # For these three numbers, a default that the administrator sets also raises the ceiling.
        raised = {
            name: defaults[name]
            for name in ("pool_size", "audit_max_size", "undo_max_size", "checkpoint_max_size")
            if name in defaults
        }
        implied = _CEILINGS | {name: "off" if value is None else value for name, value in raised.items()}
        self.written.ceilings = implied | written.ceilings
        if most := [
            each for each in (self.quota.memory, self.options.max_memory, ceilings.get("memory")) if each
        ]:
            self.written.ceilings["memory"] = min(most)
        for name in ceilings.keys() & {"project", "mounts"} if home else ():  # `~` is the account's home.
            self.written.ceilings[name] = list(ceilings[name])
        # A user's own, shorter retention would erase their logs.
        kept = [defaults.get("audit_retention", Policy.audit_retention), ceilings.get("audit_retention")]
        self.retention: float | None = min(filter(None, kept), default=None)

    @classmethod
    def read(cls, path: Path, caller: Identity) -> "CallerConfig":
        settings = _open(path).settings_for(caller.uid, {caller.gid, *caller.groups})
        return cls(settings, places.passwd_home(caller.uid))

    def ceilings(self, home: Path) -> dict[str, Any]:
        """``home`` is what ``~`` means for a caller who has no account."""
        return parse_admin(self.written, self.home or home)[1]


def _open(path: Path) -> AdminFile:
    if not path.exists():  # Going on without the file would lift every ceiling.
        raise PolicyError(
            f"The service's settings, {path}, are missing. It may hold just the line [service]."
        )
    return AdminFile(path)


def check(path: Path) -> Options:
    """Find any mistake in the file, whichever user it would affect."""
    everyone, *_ = [CallerConfig(settings, None) for settings in _open(path).every_part()]
    return everyone.options
