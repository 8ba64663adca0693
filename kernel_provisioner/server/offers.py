"""Which rule the panel offers for a blocked attempt. No I/O."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..audit import Record
from ..errors import SandboxError
from ..policy import check_ceiling, presets
from ..policy.hosts import HOST_LOOPBACK, METADATA, PIP, WEB_PORTS, bracketed, normalise, reserved_kind

# Addresses of these kinds are no server that a person would mean to allow.
_NEVER = (METADATA, "reserved")


def is_unlisted(record: Record) -> bool:
    """Whether the attempt was blocked for want of a rule, and not by a rule or for what it sent."""
    return (
        record["type"] == "net"
        and (record.get("verdict"), record.get("rule")) == ("denied", "default")
        and not record.get("protocol")
        and not (record.get("op") == "connect" and (record.get("address") or record.get("server_name")))
    )


def rule_for(record: Record, ceilings: Mapping[str, Any]) -> str | None:
    """The guest chose the name, so this is never a wildcard, a range or a preset of its choosing."""
    name, port = record.get("host"), record.get("port")
    if not is_unlisted(record) or not isinstance(name, str) or not (port is None or port in range(1, 65536)):
        return None
    try:
        host = normalise(name)
    except ValueError:
        return None
    if reserved_kind(host) in _NEVER or _is_unreachable(str(host), port):
        return None
    rules = [f"{bracketed(host)}:{port}"]
    if port is None or port in WEB_PORTS:
        # A preset allows only downloads, so it comes first. A rule for the host would allow uploads too.
        # A request that was blocked needs more than a preset gives.
        known = None if record.get("op") == "request" else presets.preset_for(host)
        preset = PIP if str(host).partition(".")[0] == "pypi" else known
        rules = [preset, bracketed(host)] if preset else [bracketed(host)]
    for rule in rules:
        with suppress(SandboxError):
            check_ceiling(ceilings, "allow_hosts", rule)
            return rule
    return None


def _is_unreachable(name: str, port: object) -> bool:
    """Whether no rule made from this name would help. Cloud libraries probe for ``metadata`` unasked."""
    labels = name.split(".")
    return (
        labels[-1] in ("localhost", "arpa")
        or (
            labels[0] in ("metadata", "instance-data")
            and (len(labels) == 1 or labels[-1] in ("internal", "goog"))
        )
        or (name == HOST_LOOPBACK and port is None)
    )
