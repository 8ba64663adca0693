"""Finding gVisor's ``runsc``, and getting one for ``setup``."""

import os
import shutil
from pathlib import Path

from ..errors import SandboxError


def find_runsc(state: Path) -> Path:
    """The runsc that ``setup`` installed or chose, else the one on PATH."""
    chosen = state / "runtimes" / "runsc"
    if os.path.isfile(chosen) and os.access(chosen, os.X_OK):
        return chosen.resolve()
    if found := shutil.which("runsc"):
        return Path(found).resolve()
    raise SandboxError("gVisor's runsc is not installed. Run `jupyter sandbox setup`, which needs no root.")
