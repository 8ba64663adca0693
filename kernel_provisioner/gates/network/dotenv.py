"""Finds a secret in a ``.env`` file, which must be one that no sandbox can read, write or redirect.

In the project that is a hidden name, reached through no link, with no second name, that git does not track.
"""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from ...errors import SandboxError
from ...policy import dotenv, remedy
from ...policy.dotenv import Unreadable
from ...policy.patterns import literal
from ...protocol.gates import ClaimNetwork
from ...system import git_index
from ..files.beneath import open_at
from ..files.guards.patterns import BUILT_IN_HIDDEN, Patterns
from .shares import shared_folder

_MAX_POINTER = 4096  # Of the file .git in a submodule or a linked working tree.


def read(name: str, source: str, claim: ClaimNetwork) -> tuple[str, bytes]:
    """Where the secret was looked for, in words, and its value, which is empty if it is not there."""
    if not source.startswith(("/", "~/")) and claim.project is None:
        return f"{source} (this kernel has no project)", b""
    path = Path(claim.home, source[2:]) if source.startswith("~/") else Path(claim.project or "/", source)
    try:
        inside = claim.project is not None and path.is_relative_to(claim.project)
        data = _in_project(path, claim) if inside else _outside(path, claim)
        if (value := dotenv.value_of(name, data)) and inside:
            _check_unseen(path, claim)
    except (FileNotFoundError, IsADirectoryError):  # A folder called .env is a Python environment.
        return f"the file {path}", b""
    except OSError as error:
        raise SandboxError(f"The secret {name} cannot be read from {path}: {error.strerror}.") from None
    except Unreadable as error:
        raise SandboxError(f"The secret {name} cannot come from {path}: {str(error).rstrip('.')}.") from None
    return f"{name} in {path}", value.encode()


def _outside(path: Path, claim: ClaimNetwork) -> bytes:
    if folder := shared_folder(path, [*claim.shared, *claim.environments]):
        raise Unreadable(f"the way to it leads through {folder}, which the sandbox can read. Move it out")
    return _contents(os.open(path, os.O_RDONLY | os.O_NONBLOCK), dotenv.MAX_SIZE)


def _in_project(path: Path, claim: ClaimNetwork) -> bytes:
    assert claim.project
    root = os.open(claim.project, os.O_PATH | os.O_DIRECTORY)
    try:
        fd = open_at(root, str(path.relative_to(claim.project)), os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.ENOTDIR):
            raise
        raise Unreadable(
            "it is a link, or lies behind one, and a link in a project may lead anywhere."
            " Set `dotenv` to the path of the file itself"
        ) from None
    finally:
        os.close(root)
    if stat.S_ISREG((status := os.fstat(fd)).st_mode) and status.st_nlink > 1:
        os.close(fd)
        raise Unreadable("it has a second name, which the sandbox might reach. Replace it with a copy")
    return _contents(fd, dotenv.MAX_SIZE)


def _contents(fd: int, limit: int) -> bytes:
    try:
        if stat.S_ISDIR(mode := os.fstat(fd).st_mode):
            raise IsADirectoryError
        if not stat.S_ISREG(mode):
            raise Unreadable("it is not a regular file. Set `dotenv` to one")
        return os.pread(fd, limit + 1, 0)
    finally:
        os.close(fd)


def _check_unseen(path: Path, claim: ClaimNetwork) -> None:
    assert claim.project
    inside = path.relative_to(claim.project)
    rule = Patterns(claim.policy.hide, BUILT_IN_HIDDEN).match(str(inside), False)
    if rule is None or rule.startswith("!"):
        hide = [*(each for each in claim.policy.hide if each != rule), literal(inside)]
        raise Unreadable(f"the sandbox can read and change that file. {remedy('hide', hide)}")
    for folder in (each for each in path.parents if each.is_relative_to(claim.project)):
        # The built-in patterns hide nothing in a Python environment.
        is_environment = str(folder) in claim.environments or (folder / "pyvenv.cfg").exists()
        if is_environment and (folder != Path(claim.project) or len(inside.parts) > 1):
            raise Unreadable(
                f"it lies in the Python environment {folder}, which the sandbox reads. Move it out"
            )
        if index := _index_with(folder, path.relative_to(folder)):
            if index != "index":  # That part still lists what has been removed since it was written.
                raise Unreadable(
                    "git's split index lists it, so the sandbox may read it in the repository. Run"
                    " `git rm --cached` on it and `git update-index --no-split-index`, and replace any key"
                    " that was committed"
                )
            raise Unreadable(
                "git tracks it, so the sandbox can read it in the repository. Run `git rm --cached` on it,"
                " and replace any key that was committed"
            )


def _index_with(top: Path, path: Path) -> str | None:
    """The name of the index file that lists ``path``. A split index keeps most entries in a second one."""
    folder = top / ".git"
    with suppress(OSError, Unreadable, ValueError):  # There is no repository here.
        if folder.is_file():
            pointer = _contents(os.open(folder, os.O_RDONLY | os.O_NONBLOCK), _MAX_POINTER)
            folder = top / os.fsdecode(pointer.removeprefix(b"gitdir:").strip())
        for id_size in (20, 32):  # SHA-1 and SHA-256.
            with suppress(git_index.Unreadable):
                index = _index(folder / (name := "index"), id_size)
                if not _lists(index, path) and (link := index.extensions.get(b"link")):
                    index = _index(folder / (name := f"sharedindex.{link[:id_size].hex()}"), id_size)
                return name if _lists(index, path) else None
    return None


def _index(file: Path, id_size: int) -> git_index.Index:
    return git_index.read(_contents(os.open(file, os.O_RDONLY | os.O_NONBLOCK), git_index.MAX_BYTES), id_size)


def _lists(index: git_index.Index, path: Path) -> bool:
    wanted = os.fsencode(path)
    return any(row[0] == wanted for row in index.rows)
