"""The administrator's file, and what it comes to for one user. Values stay as they were written.

``[defaults]``, ``[ceilings]`` and ``[quotas]`` hold for everyone. The same three under ``[groups.NAME]``
replace them key by key, in the file's order, and those under ``[users.NAME]`` come last. Lists of
restrictions add up instead.
"""

import grp
import pwd
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import values
from .files import read_table
from .settings import IMPLIED_CEILINGS, SETTINGS, Order, canonical_names
from .values import PolicyError

QUOTAS = dict.fromkeys(("kernels", "memory"))
_SECTIONS: dict[str, Mapping[str, object]] = {
    "defaults": SETTINGS,
    "ceilings": {**SETTINGS, "detach": None},
    "quotas": QUOTAS,
}
_TABLES = dict.fromkeys([*_SECTIONS, "groups", "users", "service"])


@dataclass
class AdminSettings:
    file: str
    defaults: dict[str, Any] = field(default_factory=dict)
    ceilings: dict[str, Any] = field(default_factory=dict)
    quotas: dict[str, Any] = field(default_factory=dict)
    service: dict[str, Any] | None = None


class AdminFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tables = canonical_names(read_table(path, trusted=True) or {}, str(path), _TABLES)
        for name, table in self._tables.items():
            self._check_table(name, table)

    def settings_for(self, uid: int, groups: Collection[int]) -> AdminSettings:
        own = {
            "groups": {name for gid in groups for name in _names(gid, grp.getgrgid)},
            "users": set(_names(uid, pwd.getpwuid)),
        }
        return self._merged([(kind, name) for kind, name in self._parts() if name in own[kind]])

    def every_part(self) -> Iterator[AdminSettings]:
        """The settings of everyone, and of each group and user by itself: for finding mistakes early."""
        yield self._merged([])
        for kind, name in self._parts():
            settings = self._merged([(kind, name)])
            settings.file += f" [{kind}.{name}]"
            yield settings

    def _parts(self) -> list[tuple[str, str]]:
        return [(kind, name) for kind in ("groups", "users") for name in self._tables.get(kind, ())]

    def _merged(self, parts: list[tuple[str, str]]) -> AdminSettings:
        settings = AdminSettings(str(self._path), service=self._tables.get("service"))
        self._add(settings, "", {name: self._tables[name] for name in _SECTIONS if name in self._tables})
        for kind, name in parts:
            self._check_table(f"{kind}.{name}", part := self._tables[kind][name])
            where = f"{self._path} [{kind}.{name}]"
            self._add(settings, f"{kind}.{name}.", canonical_names(part, where, _SECTIONS))
        return settings

    def _add(self, settings: AdminSettings, prefix: str, part: Mapping[str, Any]) -> None:
        for section, table in part.items():
            self._check_table(prefix + section, table)
            if section == "ceilings":
                settings.ceilings = IMPLIED_CEILINGS | settings.ceilings
            merged, where = getattr(settings, section), f"{self._path} [{prefix}{section}]"
            for name, value in canonical_names(table, where, _SECTIONS[section]).items():
                if name in merged and name in SETTINGS and SETTINGS[name].order is Order.MORE:
                    value = [*_entries(merged[name]), *_entries(value)]
                merged[name] = value

    def _check_table(self, name: str, table: object) -> None:
        if not isinstance(table, dict):
            raise PolicyError(f"{self._path}: {name} must be a table. Write [{name}] above its settings.")


def _entries(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if values.is_off(value) or value == "" else [value]


def _names(number: int, look_up: Any) -> Iterator[str]:
    yield str(number)
    with suppress(KeyError):
        yield look_up(number)[0]
