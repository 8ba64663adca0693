"""The ``secrets`` setting: where each secret is found and which hosts may receive it. Never its value."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import SandboxError
from .hosts import PIP, parse_rule

_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]{0,127}"
_EXAMPLE = 'API_KEY = {env = "API_KEY", hosts = ["api.example.org"]}'


def parse_secrets(value: object) -> dict[str, dict[str, Any]]:
    """Return ``{name: {"env" or "file": source, "hosts": [rule]}}``, which parses to itself.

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
    if fields.keys() not in ({"env", "hosts"}, {"file", "hosts"}):
        raise SandboxError(
            f"The secret {name} takes `hosts` and one source, `env` or `file`, and never the value itself."
            f" For example: {_EXAMPLE}."
        )
    kind = "env" if "env" in fields else "file"
    source = fields[kind]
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
    return {kind: source, "hosts": rules}
