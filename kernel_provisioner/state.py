"""Where our files live: the user's state directory, and the data that ships with the package."""

import fcntl
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from . import serving
from .errors import SandboxError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


def state_home(environ: Mapping[str, str] = os.environ) -> Path:
    """The state directory: runtimes, images, snapshots, audit logs and undo data.

    Under the machine's service it is the one that the service keeps for this user.
    """
    if serving.socket_path():
        return serving.folder()
    if chosen := environ.get("JUPYTER_SANDBOX_HOME"):
        return Path(chosen).expanduser().resolve()
    from jupyter_core.paths import jupyter_data_dir

    return Path(jupyter_data_dir(), "sandbox").resolve()


def shipped(name: str) -> Path:
    """``guest`` or ``snapshots``: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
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


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on ``path``. The kernel drops it if the holder dies."""
    private_directory(path.parent)
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def remove_tree(path: Path) -> None:
    """Remove a folder that a guest may have filled: of any depth, with any modes, following no link."""
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        if os.path.lexists(path) and not path.is_symlink():
            # coreutils walks trees that are too deep for rmtree's recursion.
            subprocess.run(["chmod", "-R", "u+rwX", "--", path], stderr=subprocess.DEVNULL, check=False)
            subprocess.run(["rm", "-rf", "--one-file-system", "--", path], check=False)
