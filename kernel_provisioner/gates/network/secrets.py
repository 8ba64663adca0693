"""The secrets of one sandbox: read once at the claim, and known to the guest only by their placeholders."""

import base64
import binascii
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import SandboxError
from ...policy import remedy
from ...policy.hosts import HostRule, parse_rule, plain_path
from ...protocol.gates import ClaimNetwork
from . import dotenv
from .mask import spellings
from .rules import Destination
from .shares import shared_folder

_LENGTHS = range(4, 8193)  # Masking fewer bytes would garble replies; servers refuse longer headers.
_MIN_PLACEHOLDER = 24

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Secret:
    name: str
    hosts: tuple[HostRule, ...]
    placeholder: bytes
    value: bytes = field(repr=False)

    def is_for(self, to: Destination) -> bool:
        return any(rule.opens(to.host) and rule.has_port(to.port) for rule in self.hosts)

    def is_for_request(self, to: Destination, method: str, path: str, carries: bool) -> bool:
        """``carries`` says that the request may do more than its method and path tell."""
        rules = (rule for rule in self.hosts if rule.opens(to.host) and rule.has_port(to.port))
        plain = plain_path(path)
        return any(not rule.narrowed or (not carries and rule.has_request(method, plain)) for rule in rules)

    def put_into(self, headers: Headers) -> Headers:
        return [(name, self._put_into(name, value)) for name, value in headers]

    def _put_into(self, name: bytes, value: bytes) -> bytes:
        if name.lower() == b"authorization" and (basic := re.fullmatch(rb"(?i)(basic +)(\S+)", value)):
            try:
                pair = base64.b64decode(basic[2], validate=True)
            except binascii.Error:
                pair = b""
            if self.placeholder in pair:
                return basic[1] + base64.b64encode(pair.replace(self.placeholder, self.value))
        return value.replace(self.placeholder, self.value)


def replacements(secrets: Iterable[Secret]) -> dict[bytes, bytes]:
    """What to mask in replies."""
    found = {}
    for secret in secrets:
        found.update(spellings(secret.value, secret.placeholder[: len(secret.value)]))
    return found


def load(claim: ClaimNetwork, environ: Mapping[str, str]) -> list[Secret]:
    """Read the policy's secrets."""
    policy, secrets = claim.policy, []
    for name, entry in policy.secrets.items():
        if "env" in entry:
            source, value = f"the variable {entry['env']}", os.fsencode(environ.get(entry["env"], ""))
        elif "file" in entry:
            source, value = entry["file"], _read_file(name, entry, environ, claim.shared)
        else:
            source, value = dotenv.read(name, entry["dotenv"], claim)
        value = value.removeprefix(b"\xef\xbb\xbf").strip()
        if not value and entry.get("optional"):
            continue
        if not value:
            missing = "is missing or empty" if "dotenv" in entry else "is unset or empty where Jupyter runs"
            raise SandboxError(
                f"The secret {name} has no value: {source} {missing}. Set it, or make it optional."
                f" {remedy('secrets', policy.secrets | {name: entry | {'optional': True}})}"
            )
        if len(value) not in _LENGTHS or re.search(rb"[\x00-\x1f\x7f]", value):
            raise SandboxError(
                f"The secret {name} cannot go into an HTTP header: {source} must hold one line"
                f" of {_LENGTHS[0]} to {_LENGTHS[-1]} bytes."
            )
        for variable, given in policy.env.items():
            passed = environ.get(variable, "") if given is None else given
            if variable not in policy.secrets and value in os.fsencode(passed):
                raise SandboxError(
                    f"env would give the sandbox the secret {name}. Take {variable} out of env."
                )
        # As long as the value, so that it can stand in for it in replies.
        length = max(len(value), _MIN_PLACEHOLDER)
        placeholder = (b"sandbox-" + os.urandom(length).hex().encode())[:length]
        if claim.tables and len(saved := claim.tables.placeholders.get(name, "")) >= length:
            placeholder = saved.encode()  # A restored guest holds this one.
        secrets.append(
            Secret(name, tuple(parse_rule(each, broad=True) for each in entry["hosts"]), placeholder, value)
        )
    return secrets


def _read_file(
    name: str, entry: Mapping[str, Any], environ: Mapping[str, str], shared: Iterable[str]
) -> bytes:
    source, optional = entry["file"], entry.get("optional")
    path = Path(environ["HOME"], source[2:]) if source.startswith("~/") else Path(source)
    if folder := shared_folder(path, shared):
        raise SandboxError(
            f"The secret {name} is in {path}, inside {folder}, which the sandbox can read. Move it out,"
            ' or write it as a line of the project\'s .env and use dotenv = ".env" in place of `file`.'
        )
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(2 * _LENGTHS[-1]) or b""
    except OSError as error:
        if optional and isinstance(error, FileNotFoundError):
            return b""
        raise SandboxError(f"The secret {name} cannot be read from {path}: {error.strerror}.") from None
