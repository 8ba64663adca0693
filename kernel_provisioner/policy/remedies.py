"""The sentence with which a note tells the user what to write, and where."""

import json
import re
from collections.abc import Mapping

DEFAULT_FILE = "~/.jupyter/sandbox.toml"

# A warden and each gate serve one sandbox, so they set this once, at the claim.
_places: dict[str, str] = {}


def use_places(places: Mapping[str, str]) -> None:
    """By setting, where its value must be written to take effect. The key "" stands for all the others."""
    _places.clear()
    _places.update(places)


def remedy(setting: str, value: object) -> str:
    """The whole line for ``setting``. For a list, pass the entries in force together with the new one."""
    place = _places.get(setting) or _places.get("", DEFAULT_FILE)
    return f"Put `{setting} = {_toml(value)}` in {place}, then restart the kernel."


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_key(name)} = {_toml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)
