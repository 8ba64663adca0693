"""The policy as this user gets it. Under the machine's service, that gives the administrator's layer."""

import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from .. import policy
from ..policy import layers as policy_layers
from ..policy import places
from ..policy.admin import AdminSettings
from ..policy.layers import read_admin
from ..protocol.service import GetAdminSettings
from . import service


def _from_service() -> AdminSettings | None:
    return service.call(GetAdminSettings()).settings if service.socket_path() else None


def resolve(folder: Path, **layers: Mapping[str, Any]) -> policy.Resolved:
    """Takes the keywords of ``policy.resolve``."""
    return policy.resolve(folder, admin_file=places.ADMIN_FILE, from_service=_from_service(), **layers)


def restrictions(project: Path) -> dict[str, tuple[str, ...]]:
    return policy_layers.restrictions(project, places.ADMIN_FILE, _from_service())


def add_allowed_host(rule: str) -> Path:
    return policy.add_allowed_host(rule, from_service=_from_service())


def ceilings() -> Mapping[str, Any]:
    return read_admin(places.ADMIN_FILE, places.home_of(os.environ), _from_service())[1]


def temporary_parent() -> str | None:
    """Where a temporary project must go, if the administrator keeps projects within some folders."""
    allowed = ceilings().get("project", ())
    if any(map(places.real(gettempdir()).is_relative_to, allowed)):
        return None
    return next((each for each in allowed if os.access(each, os.W_OK)), None)
