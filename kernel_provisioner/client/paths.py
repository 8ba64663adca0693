"""Turns a path in a traceback into the file that it names, for JupyterLab's links."""

import os
from pathlib import Path

from ..policy.mounts import Mount
from ..protocol.launch import Claim, Order


def resolve(path: str, order: Order, claim: Claim) -> str | None:
    """Only the project, the mounts and Python's libraries are searched, which have the same path inside.

    So the answer says nothing of the host's other files, even through a link that the guest made.
    """
    # These are real paths already. To resolve one again would follow a link that a guest has put there since.
    shared = [claim.project, *(Mount.read(entry).path for entry in claim.policy.mounts)]
    if claim.policy.image == "host":
        pythons = order.python, os.path.realpath(order.python)
        shared += [os.path.realpath(Path(each).parent.parent / "lib") for each in pythons]
    if path == "~" or path.startswith("~/"):
        path = order.home + path[1:]
    try:
        found = Path(os.path.realpath(os.path.normpath(os.path.join(claim.cwd, path)), strict=True))
    except (OSError, ValueError):
        return None
    return str(found) if any(found.is_relative_to(each) for each in shared if each) else None
