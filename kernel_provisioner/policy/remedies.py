"""The sentence with which a note tells the user what to write, and where."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import SandboxError
from .bounds import excess
from .settings import SETTINGS


@dataclass(frozen=True)
class Remedies:
    """What a remedy needs to know of one kernel's layers."""

    # By setting, where its value must be written to take effect. The key "" stands for all the others.
    places: dict[str, str] = field(default_factory=dict)
    ceilings: dict[str, Any] = field(default_factory=dict)
    admin_file: str = ""

    def use(self) -> None:
        """A warden and each gate serve one sandbox, so they call this once, at the claim."""
        global _in_use
        _in_use = self


_in_use = Remedies()


def remedy(setting: str, value: object, *, purpose: str = "", granted: object = None) -> str:
    """The whole line for ``setting``. For a list, pass the entries in force together with the new one.

    ``purpose`` begins the sentence, as "To keep them" does.
    ``granted`` is what the ceiling must allow, if that is not ``value`` itself, as for a path with ``~``.
    """
    line = f"`{setting} = {_toml(value)}`"
    if not is_grantable(setting, value if granted is None else granted):
        return f"That needs {line}, which the administrator's ceiling in {_in_use.admin_file} does not allow."
    place = _in_use.places.get(setting) or _in_use.places.get("", "~/.jupyter/sandbox.toml")
    return f"{f'{purpose}, put' if purpose else 'Put'} {line} in {place}, then restart the kernel."


def raising(setting: str, limit: float) -> str:
    """The remedy for a limit that was reached: twice as much, or as much as its ceiling allows."""
    ceiling = _in_use.ceilings.get(setting)
    if ceiling is not None and ceiling <= limit:
        return f"Only the administrator can raise `{setting}`, in {_in_use.admin_file}."
    more = 2 * limit if ceiling is None else min(2 * limit, ceiling)
    shown = SETTINGS[setting].show(more)
    return remedy(setting, int(shown) if shown.isdigit() else shown, purpose="To allow more")


def is_grantable(setting: str, value: object) -> bool:
    if setting not in _in_use.ceilings:
        return True
    try:
        return excess(setting, SETTINGS[setting].parse(value), _in_use.ceilings[setting]) is None
    except (SandboxError, ValueError):  # The value holds a placeholder for the user to fill in.
        return True


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_key(name)} = {_toml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)
