"""The ``secrets`` setting: where each secret is found and which hosts may receive it. Never its value."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import SandboxError
from .hosts import PIP, PRESETS, parse_rule

_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]{0,127}"
_SOURCES = ("env", "file", "dotenv")
_EXAMPLE = 'API_KEY = {env = "API_KEY", hosts = ["api.example.org"]}'


def parse_secrets(value: object) -> dict[str, dict[str, Any]]:
    """Return ``{name: {"env", "file" or "dotenv": source, "hosts": [rule]}}``, which parses to itself.

    An error never repeats what it was given as a source: that may be the secret, pasted by mistake.
    """
    if not isinstance(value, Mapping):
        raise SandboxError(f"secrets is a table with entries such as {_EXAMPLE}.")
    for name in value:
        if not isinstance(name, str) or not re.fullmatch(_VARIABLE, name):
            raise SandboxError(f"A secret is named like an environment variable, as in {_EXAMPLE}.")
    return {name: _parse_secret(name, entry) for name, entry in value.items()}


def _parse_secret(name: str, entry: object) -> dict[str, Any]:
    fields = {str(key).lower(): each for key, each in entry.items()} if isinstance(entry, Mapping) else {}
    optional = fields.pop("optional", False)
    kind = next((each for each in _SOURCES if fields.keys() == {each, "hosts"}), None)
    if kind is None:
        raise SandboxError(
            f"The secret {name} takes `hosts` and one source, `env`, `file` or `dotenv`, and never the value"
            f" itself. For example: {_EXAMPLE}."
        )
    if not isinstance(optional, bool):
        raise SandboxError(f"The secret {name}: `optional` is true or false.")
    source = fields[kind]
    if kind == "dotenv" and not _is_dotenv_path(source):
        raise SandboxError(
            f'The secret {name}: `dotenv` is the path of a file with a line {name}=..., such as ".env".'
            " It starts from the project's folder, '/' or '~/', and has no '..'."
        )
    if kind == "env" and not (isinstance(source, str) and re.fullmatch(_VARIABLE, source)):
        raise SandboxError(f"The secret {name}: `env` is the name of the variable that holds the value.")
    if kind == "file" and not (isinstance(source, str) and re.fullmatch(r"~?/[^\0]+", source)):
        raise SandboxError(f"The secret {name}: `file` is a path that starts with '/' or '~/'.")

    hosts = [fields["hosts"]] if isinstance(fields["hosts"], str) else fields["hosts"]
    if not isinstance(hosts, list | tuple) or not hosts:
        raise SandboxError(f"The secret {name}: `hosts` lists the hosts that may receive it, at least one.")
    try:
        rules = list(dict.fromkeys(str(parse_rule(each)) for each in hosts))
    except SandboxError as error:
        raise SandboxError(f"The secret {name}: {error}") from None
    if PIP in rules:
        raise SandboxError(f"The secret {name}: name its hosts. {PIP} uses pip's own credentials.")
    if preset := next((each for each in rules if each in PRESETS), None):
        raise SandboxError(
            f"The secret {name}: name its hosts, as {preset} also stands for download servers."
        )
    return {kind: source, "hosts": rules} | ({"optional": True} if optional else {})


def _is_dotenv_path(source: object) -> bool:
    """A pasted value has no dot and no slash, as a rule, and must not reach a log or a message as a path."""
    if not isinstance(source, str) or not re.fullmatch(r"[^\0=]{0,4000}[^\0=/]", source):
        return False
    parts = source.split("/")
    return ".." not in parts and parts[-1] != "." and (len(parts) > 1 or "." in source or source == "env")
