"""The files that the kernel's variables point at: the certificates to trust, and pip's settings."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

FOLDER = Path("/run/sandbox-network")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)


def prepare() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    FOLDER.chmod(0o755)
    _replace("ca-bundle.crt", _system_bundle())


def write(config: dict[str, Any]) -> None:
    if "certificates" in config:
        _replace("ca-bundle.crt", config["certificates"].encode() + _system_bundle())
    if "pip" in config:
        _replace("pip.conf", config["pip"].encode())


def _system_bundle() -> bytes:
    return next((Path(path).read_bytes() for path in _SYSTEM_BUNDLES if os.path.isfile(path)), b"")


def _replace(name: str, content: bytes) -> None:
    draft = FOLDER / f"{name}.new"
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(FOLDER / name)
