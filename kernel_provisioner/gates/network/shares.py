"""Whether a file that the gate relies on lies where the guest can get at it."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_MAX_LINKS = 40  # Linux follows no more.


def shared_folder(path: Path, shared: Iterable[str]) -> str | None:
    """The folder of ``shared`` that holds ``path``, or a link on the way to it."""
    steps = list(_steps(path))
    for folder in shared:
        real = os.path.realpath(folder)
        if any(step.is_relative_to(real) for step in steps):
            return folder
    return None


def _steps(path: Path) -> Iterator[Path]:
    """Each place that opening ``path`` passes, including those that a link's own target passes."""
    at, names, links = Path("/"), list(reversed(path.absolute().parts)), 0
    while names:
        name = names.pop()
        yield (step := at.parent if name == ".." else at / name)
        if os.path.islink(step) and (links := links + 1) <= _MAX_LINKS:
            names += reversed(Path(os.readlink(step)).parts)
        else:
            at = step
