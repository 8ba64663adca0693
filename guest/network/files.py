"""The files that the kernel's variables point at: the certificates to trust, and pip's settings."""

from __future__ import annotations

import os
from typing import Any

FOLDER = "/run/sandbox-network"
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)


def prepare() -> None:
    os.makedirs(FOLDER, exist_ok=True)
    os.chmod(FOLDER, 0o755)
    _replace("ca-bundle.crt", _system_bundle())


def write(config: dict[str, Any]) -> None:
    if "certificates" in config:
        _replace("ca-bundle.crt", config["certificates"].encode() + _system_bundle())
    if "pip" in config:
        _replace("pip.conf", config["pip"].encode())


def _system_bundle() -> bytes:
    for path in filter(os.path.isfile, _SYSTEM_BUNDLES):
        with open(path, "rb") as file:
            return file.read()
    return b""


def _replace(name: str, content: bytes) -> None:
    with open(f"{FOLDER}/{name}.new", "wb") as draft:
        draft.write(content)
        os.fchmod(draft.fileno(), 0o644)
    os.replace(draft.name, f"{FOLDER}/{name}")
