"""What ``persist`` keeps for a user's projects, and clearing it."""

import os
from pathlib import Path

from ..errors import SandboxError
from ..policy import places
from ..policy.project import locate
from ..storage.persist import Store, stores
from . import sandboxes


def of_folder(state: Path, folder: Path) -> list[Store]:
    """The stores of ``folder``, or else of the project that it belongs to, the one used last first."""
    roots = folder, locate(folder, None, places.home_of(os.environ))
    shown = [os.fsencode(root).decode(errors="replace") for root in roots]
    found = [each for each in stores(state) if each.about.project in shown]
    nearest = max((each.about.project for each in found), key=len, default=None)
    return sorted(
        (each for each in found if each.about.project == nearest), key=Store.last_used, reverse=True
    )


def of_kernel(state: Path, kernel_id: str) -> Store | None:
    name = sandboxes.get(kernel_id, state).status.persisted
    return next((each for each in stores(state) if each.name == name), None) if name else None


def set_aside(found: list[Store]) -> list[Store]:
    """Those that a store for a later Python, or for a later folder at that path, has replaced."""
    latest = {each.about.purpose: each for each in sorted(found, key=Store.last_used)}
    return [each for each in found if each not in latest.values()]


def clear(state: Path, chosen: list[Store], restarting: str | None = None) -> None:
    """Remove stores that no kernel uses, other than the one that the caller is about to restart."""
    errors: list[SandboxError] = []
    names = {each.name for each in chosen}
    users = [
        each.id[:8]  # A gateway's client sees this, and a whole id would let it join that kernel.
        for each in sandboxes.running(state, on_silent=errors.append)
        if each.status.persisted in names and each.id != restarting and not each.status.reason
    ]
    if errors:  # The silent one may be using it.
        raise errors[0]
    if users:
        raise SandboxError(f"Nothing was cleared. Shut down these kernels first: {', '.join(users)}.")
    for store in chosen:
        store.remove()
