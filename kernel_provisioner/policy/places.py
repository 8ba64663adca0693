"""Where a user's things are, going by the environment that came with the request and not by our own."""

import os
import pwd
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from .. import locations
from ..errors import SandboxError

ADMIN_FILE = locations.ADMIN_FILE
PROJECT_FILE = "jupyter-sandbox.toml"


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def deciding(path: Path, root: Path) -> list[Path]:
    """Of a file and the links on the way to it, those that lie in ``root``, relative to that."""
    steps = [real(step.parent) / step.name for step in (path, *path.parents)]
    links = [step for step in steps if step.is_symlink()]
    return [each.relative_to(root) for each in (*links, real(path)) if root in each.parents]


def passwd_home(uid: int) -> Path | None:
    try:
        return real(pwd.getpwuid(uid).pw_dir or "/")
    except KeyError:
        return None


def home_of(environ: Mapping[str, str]) -> Path:
    return real(environ.get("HOME") or passwd_home(os.getuid()) or "/")


def expanded(path: str, base: Path, home: Path) -> Path:
    """A path as a setting gives it, made absolute: ``~`` is ``home``, and the rest start from ``base``."""
    return home / path[2:] if path == "~" or path.startswith("~/") else base / os.path.expanduser(path)


def _from(environ: Mapping[str, str], variable: str, default: Path) -> Path:
    given = environ.get(variable)
    return expanded(given, Path(), home_of(environ)).absolute() if given else default


def jupyter_config(environ: Mapping[str, str]) -> Path:
    """As ``jupyter_core.paths.jupyter_config_dir``, which can only read this process's environment."""
    home = home_of(environ)
    default = home / ".jupyter"
    if environ.get("JUPYTER_PLATFORM_DIRS", "0").lower() not in ("no", "n", "false", "off", "0", "0.0"):
        default = _from(environ, "XDG_CONFIG_HOME", home / ".config") / "jupyter"
    return _from(environ, "JUPYTER_CONFIG_DIR", default)


def jupyter_data(environ: Mapping[str, str]) -> Path:
    shared = _from(environ, "XDG_DATA_HOME", home_of(environ) / ".local/share")
    return _from(environ, "JUPYTER_DATA_DIR", shared / "jupyter")


def jupyter_runtime(environ: Mapping[str, str]) -> Path:
    return _from(environ, "JUPYTER_RUNTIME_DIR", jupyter_data(environ) / "runtime")


def caches(home: Path, environ: Mapping[str, str]) -> set[Path]:
    default = home / ".cache"
    return {real(default), real(_from(environ, "XDG_CACHE_HOME", default))}


def cache_name(path: Path, home: Path, environ: Mapping[str, str]) -> str | None:
    """The place of a real ``path`` beneath the user's cache folder, also by way of a link in that folder."""
    for cache in sorted(caches(home, environ)):
        if cache in path.parents:
            return str(path.relative_to(cache))
        with suppress(OSError):
            for link in filter(Path.is_symlink, cache.iterdir()):
                if path.is_relative_to(target := real(link)):
                    return str(link.name / path.relative_to(target))
    return None


def check_unseen(mirrored: Iterable[str], state: Path, environ: Mapping[str, str]) -> None:
    """Refuse to start where a folder that every sandbox can read holds keys or tokens."""
    private = {
        "JUPYTER_SANDBOX_HOME": state,
        "JUPYTER_RUNTIME_DIR": jupyter_runtime(environ),
        "JUPYTER_CONFIG_DIR": jupyter_config(environ),
        "HOME": home_of(environ),
    }
    folders = [folder.rstrip("/") + "/" for folder in mirrored]
    for variable, place in private.items():
        inside = f"{real(place)}/"
        if seen := next(filter(inside.startswith, folders), None):
            raise SandboxError(
                f"{place} holds keys or tokens, and lies in {seen}, which a sandbox can read as a part of "
                f"the Python environment or the system. Set {variable} to a folder outside it."
            )


def user_file(environ: Mapping[str, str]) -> Path:
    return _from(environ, "JUPYTER_SANDBOX_POLICY", jupyter_config(environ) / "sandbox.toml")
