"""Private folders, safe file names, and the data that ships with the package."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from ..errors import SandboxError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


def shipped(name: str) -> Path:
    """``guest``, ``snapshots`` or ``deploy/lima``: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    packed = package / "_data" / name
    return packed if packed.is_dir() else package.parent / name


def checked_name(name: str) -> str:
    """Return an id that is safe to use as one component of a path."""
    if not _NAME.fullmatch(name):
        raise SandboxError(f"{name!r} is not a usable id. Use letters, digits, '.', '-' and '_'.")
    return name


def private_directory(path: Path) -> Path:
    """Make ``path``, and any missing parent, for this user alone."""
    if not path.is_dir():
        private_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def remove_tree(path: Path) -> None:
    """Remove a folder that a guest may have filled: of any depth, with any modes, following no link."""
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        if os.path.lexists(path) and not path.is_symlink():
            # coreutils walks trees that are too deep for rmtree's recursion.
            subprocess.run(["chmod", "-R", "u+rwX", "--", path], stderr=subprocess.DEVNULL, check=False)
            subprocess.run(["rm", "-rf", "--one-file-system", "--", path], check=False)
