"""Which folder a notebook's sandbox shares, and which folders no sandbox ever does."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import places
from .mounts import Mount
from .settings import Policy
from .values import PolicyError

HOME_PROJECT = "sandbox-files"  # Beneath home: the project of the notebooks that sit in home itself.
GUEST_HOME = Path("/home/sandbox")

# A folder is judged by the nearest of these at or above it. Nothing in the first kind is shared; the
# second kind is where people keep their own folders, so only the folder itself is refused.
_SYSTEM = "/bin /boot /dev /etc /lib /lib32 /lib64 /libx32 /nix /proc /run /sbin /snap /sys /usr /var"
_PARENTS = (
    "/ /dev/shm /home /media /mnt /opt /run/media /srv /tmp /usr/local/src /usr/src "
    "/var/home /var/mnt /var/opt /var/srv /var/tmp /var/www"
)
_HOLDS_PROJECTS = dict.fromkeys(_SYSTEM.split(), False) | dict.fromkeys(_PARENTS.split(), True)
# Where a Linux machine shows the homes of the system that it runs on: WSL those of Windows, and Lima a Mac's.
_OUTER_HOMES = re.compile(r"/Users|/mnt/[a-z]/(?i:users)")


@dataclass(frozen=True)
class Project:
    root: Path | None  # None when nothing is shared.
    cwd: Path  # The kernel's working directory.
    note: str | None = None  # For the first cell.


def find_project(
    folder: Path,
    policy: Policy,
    *,
    home: Path,
    state: Path,
    environ: Mapping[str, str] = os.environ,
    create: bool = True,
    where: str = "",
) -> Project:
    """The project of a notebook in ``folder``. Also checks that each of ``policy.mounts`` may be shared.

    Without ``create``, the folder for a notebook in home is named but not made. ``where`` begins an
    error about ``mounts``.
    """
    for mount in map(Mount.read, policy.mounts):
        reason = mount_refusal(mount, home=home, state=state, environ=environ)
        if reason := reason or (None if os.path.isdir(mount.path) else "there is no such folder"):
            advice = "Name another folder" if os.path.lexists(mount.path) else "Make it, or name another"
            raise PolicyError(f"{where}mounts: {mount.path} cannot be shared: {reason}. {advice}.")
    if policy.project_mode == "none":
        return Project(None, GUEST_HOME)
    folder = places.real(folder)
    root = locate(folder, policy.project, home)
    note = None
    if policy.project is None and folder in _homes(home):
        note = (
            f"This notebook is in your home folder, which is never shared, so it works in {root}. "
            "To reach your own files, move the notebook into a folder with them."
        )
        if not create and not os.path.lexists(root):
            return Project(root, root, note)
        _make_own(root)
    if reason := _unusable(root, home, state, environ):
        remedy = "Name another folder" if policy.project else "Move the notebook into a folder of its own"
        raise PolicyError(f'{root} cannot be the project: {reason}. {remedy}, or set project_mode = "none".')
    return Project(root, folder if folder.is_relative_to(root) else root, note)


def locate(folder: Path, chosen: str | None, home: Path) -> Path:
    """The root that a notebook in the resolved ``folder`` would get, not yet judged or made."""
    if chosen is not None:
        return places.real(folder / chosen)
    if folder in _homes(home):
        return folder / HOME_PROJECT
    return next(_marked(folder, home), folder)


def enclosing_projects(root: Path, home: Path) -> list[Path]:
    return list(_marked(root.parent, home))


def _marked(folder: Path, home: Path) -> Iterator[Path]:
    """The folders at or above ``folder`` that are marked as projects, nearest first.

    The search ends below home, so that a repository of dotfiles does not claim every notebook.
    """
    homes = _homes(home)
    for place in (folder, *folder.parents):
        if str(place) in _HOLDS_PROJECTS or any(each.is_relative_to(place) for each in homes):
            return
        if _is_outer_home(place):
            return
        if any(os.path.lexists(place / marker) for marker in (".git", places.PROJECT_FILE)):
            yield place


def _make_own(root: Path) -> None:
    try:
        with suppress(FileExistsError):
            root.mkdir(mode=0o700)
        usable = not root.is_symlink() and root.stat().st_uid in (os.geteuid(), root.parent.stat().st_uid)
    except OSError as error:
        raise PolicyError(f"Cannot make {root}: {error.strerror}. Move the notebook into a folder.") from None
    if not usable:
        raise PolicyError(
            f"{root} is a link, or is not yours. Remove it, or move the notebook into a folder."
        )


def _unusable(path: Path, home: Path, state: Path, environ: Mapping[str, str]) -> str | None:
    reason = refusal(path, home=home, state=state, environ=environ)
    return reason or (None if os.path.isdir(path) else "there is no such folder")


def mount_refusal(mount: Mount, *, home: Path, state: Path, environ: Mapping[str, str]) -> str | None:
    """As ``refusal``, except that one tool's folder in the user's cache may be read."""
    path = Path(mount.path)
    if mount.writable and places.cache_name(path, home, environ):
        return "your own programs run what they find in their caches, so it cannot have :rw"
    if places.real(path) in places.caches(home, environ):
        return "it holds the caches of all your programs, and only one tool's folder in it can be mounted"
    return refusal(path, home=home, state=state, environ=environ, caches=True)


def refusal(
    path: Path, *, home: Path, state: Path, environ: Mapping[str, str] = os.environ, caches: bool = False
) -> str | None:
    """Why ``path`` may never be shared ("it is a system folder"), or None if it may."""
    path = places.real(path)
    own = _homes(home)
    for each in own:
        if each.is_relative_to(path):
            return "it is your home folder" if each == path else "it holds your home folder"
    if any(_OUTER_HOMES.fullmatch(str(each)) and os.path.isdir(each) for each in (path, path / "Users")):
        return "it holds users' home folders"
    homes = own | _homes_around(path)
    cache = {each / ".cache" for each in own if caches and places.real(each / ".cache") in path.parents}
    for place in (path, *path.parents):
        if place == path and place in homes:
            return "it is a user's home folder"
        if place.parent in homes and place.name.startswith(".") and place not in cache:
            return f"{place} is a dot-folder in a home folder, where programs keep keys and settings"
    if _is_system(path, own):
        return "it is a system folder"
    private = {
        state: "the state directory of jupyter-sandbox",
        places.jupyter_config(environ): "Jupyter's config directory",
        places.jupyter_runtime(environ): "Jupyter's runtime directory",
        places.jupyter_data(environ): "Jupyter's data directory",
        **{link: f"the target of {link}" for each in own for link in _dot_links(each) if link not in cache},
    }
    for place, what in private.items():
        target = places.real(place)
        if path.is_relative_to(target) or target.is_relative_to(path):
            relation = "is" if target == path else "holds" if path in target.parents else "lies in"
            return f"it {relation} {what} ({target})"
    return None


def _homes(home: Path) -> set[Path]:
    return {places.real(home), places.passwd_home(os.getuid()) or places.real(home)}


def _is_outer_home(path: Path) -> bool:
    """WSL opens its shell in the home folder of Windows, so that is an easy one to share by mistake."""
    return _OUTER_HOMES.fullmatch(str(path.parent)) is not None


def _homes_around(path: Path) -> set[Path]:
    """The folders at or above ``path`` that are the homes of their owners."""
    found = set(filter(_is_outer_home, (path, *path.parents)))
    for place in (path, *path.parents):
        with suppress(OSError):
            if places.passwd_home(place.stat().st_uid) == place:
                found.add(place)
    return found


def _is_system(path: Path, homes: set[Path]) -> bool:
    for place in (path, *path.parents):
        if str(place) in _HOLDS_PROJECTS:
            return place == path or not _HOLDS_PROJECTS[str(place)]
        if place in homes:  # Such as /var/lib/jenkins.
            return False
    return True


def _dot_links(home: Path) -> list[Path]:
    """The dot-folders of ``home`` that really live elsewhere, as a manager of dotfiles leaves them."""
    try:
        with os.scandir(home) as entries:
            links = [Path(each) for each in entries if each.name.startswith(".") and each.is_symlink()]
    except OSError:
        return []
    return [link for link in links if os.path.isdir(link) and not home.is_relative_to(places.real(link))]
