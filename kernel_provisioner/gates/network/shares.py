"""Whether a file that the gate relies on lies where the guest can get at it."""

import os
from collections.abc import Iterable
from pathlib import Path


def shared_folder(path: Path, shared: Iterable[str]) -> str | None:
    """The folder of ``shared`` that holds ``path``, or a link on the way to it."""
    steps = [Path(os.path.realpath(each)) for each in (path, *path.parents)]
    for folder in shared:
        if any(step.is_relative_to(os.path.realpath(folder)) for step in steps):
            return folder
    return None
