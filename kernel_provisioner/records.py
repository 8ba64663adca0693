"""A kernel's *record*: how to launch it again. It is private to its user, and all here runs as that user.

    kernels/KERNEL/record.json     see ``Record``
    kernels/KERNEL/held            each client that has the kernel holds a shared lock on this
    kernels/KERNEL/launching       locked for a start, a resume or the removal
    kernels/KERNEL/calls           shared by running calls, and locked for a pause
    kernels/KERNEL/shell, iopub    the channels of a sandbox that the Python API started

A kernel is *alive* while a warden writes its log, while it is paused, or while a client holds it. After
that, its record, its checkpoints and its temporary project are removed, by whoever notices first.
"""

import json
import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from .audit.store import is_live, log_path
from .errors import SandboxError
from .staged import Layer
from .storage import paused
from .system import locks
from .system.atomic import write_file
from .system.paths import checked_name, private_directory, remove_tree

FORMAT = 1
TEMPORARY_PREFIX = "jupyter-sandbox-project-"

_RECORD, _ENDED = "record.json", "ended.json"


class Record(msgspec.Struct, frozen=True):
    """It has settings as they were given, and never a policy: each launch works that out afresh."""

    folder: str
    settings: dict[str, Any]  # A kernelspec's, or the keywords of ``Sandbox``; with ``python``.
    variables: dict[str, str] = {}  # The few that enter every sandbox, such as LANG. None is a secret.
    labels: dict[str, str] = {}
    temporary: str | None = None  # A project that goes with the last kernel that names it.
    key: str | None = None  # For the channels in the record's folder. None while Jupyter has the kernel.
    restarts: int = 0
    from_jupyter: bool = False
    notebook: str | None = None
    traitlets: dict[str, Any] = {}
    kernelspec_env: dict[str, str] = {}  # Before ``${NAME}`` is filled in.
    format: int = FORMAT


def folder_of(state: Path, kernel_id: str) -> Path:
    return state / "kernels" / checked_name(kernel_id)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return dict(value) if isinstance(value, Mapping) else str(value)


def write(state: Path, kernel_id: str, record: Record) -> None:
    path = folder_of(state, kernel_id) / _RECORD
    try:
        write_file(path, json.dumps(msgspec.structs.asdict(record), default=_plain).encode(), mode=0o600)
    except OSError as error:
        raise SandboxError(f"{path} cannot be written: {error.strerror}.") from error


def sync(state: Path, kernel_id: str) -> None:
    """Have the record outlast a power cut, as a pause does."""
    folder = folder_of(state, kernel_id)
    for path in (folder / _RECORD, folder):
        with suppress(FileNotFoundError), ExitStack() as opened:
            opened.callback(os.close, fd := os.open(path, os.O_RDONLY))
            os.fsync(fd)


def read(state: Path, kernel_id: str, name: str = _RECORD) -> Record | None:
    path = folder_of(state, kernel_id) / name
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("format") != FORMAT:
            raise SandboxError(f"Another release of jupyter-sandbox started {kernel_id}. Use that release.")
        return msgspec.convert(fields, Record)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise SandboxError(f"{path} cannot be read: {error}.") from error


def read_all(state: Path) -> dict[str, Record]:
    """By kernel id, without those that cannot be read."""
    found = {}
    for path in (state / "kernels").glob("*"):
        with suppress(SandboxError):
            if record := read(state, path.name):
                found[path.name] = record
    return found


class Hold:
    """Keeps a kernel alive until ``release``, or until this object or its process has gone."""

    def __init__(self, state: Path, kernel_id: str) -> None:
        self._path = folder_of(state, kernel_id) / "held"
        try:
            while (fd := self._take()) is None:
                pass
        except OSError as error:
            raise SandboxError(
                f"{self._path.parent} cannot be made: {error.strerror}. Check that folder's free space and "
                "permissions, or set JUPYTER_SANDBOX_HOME."
            ) from error
        self.release = weakref.finalize(self, os.close, fd)
        self.release.atexit = False
        _holds.add(self)

    def _take(self) -> int | None:
        """Returns None if the folder was being removed meanwhile."""
        private_directory(self._path.parent)
        with suppress(FileNotFoundError):
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            locks.acquire(fd, shared=True)
            if os.fstat(fd).st_nlink:
                return fd
            os.close(fd)
        return None


def _release_inherited() -> None:
    """A client's forked child may outlive it, and must not keep its kernels."""
    for hold in list(_holds):
        hold.release()


_holds: weakref.WeakSet[Hold] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_inherited)


def _runs_or_is_paused(state: Path, kernel_id: str) -> bool:
    """The mark is looked for twice, because a pause or a resume may come between two looks."""
    return (
        paused.exists(state, kernel_id)
        or is_live(log_path(state, kernel_id))
        or paused.exists(state, kernel_id)
    )


def forget(state: Path, kernel_id: str, even_if_held: bool = False) -> bool:
    """Remove what is kept of a kernel that is no longer alive. Returns whether it did.

    If this is cut short, the next call finishes it.
    """
    folder, checkpoints = folder_of(state, kernel_id), state / "checkpoints" / kernel_id
    if _runs_or_is_paused(state, kernel_id) or not (folder.exists() or checkpoints.exists()):
        return False
    with suppress(FileNotFoundError), open(private_directory(folder) / "held", "a") as held:
        if not (locks.acquire(held, timeout=0) or even_if_held):
            return False
        with open(folder / "launching", "a") as launching:
            locks.acquire(launching)
            if _runs_or_is_paused(state, kernel_id):
                return False
            with suppress(FileNotFoundError):
                (folder / _RECORD).rename(folder / _ENDED)
            with suppress(SandboxError):
                if (record := read(state, kernel_id, _ENDED)) and record.temporary:
                    remove_temporary(state, record.temporary)
            Layer(state, kernel_id).retire()
            remove_tree(checkpoints)
            remove_tree(folder)
    return True


def remove_temporary(state: Path, project: str, apart_from: str = "") -> None:
    """Remove a temporary project, unless a kernel's record still names it, as a fork's does."""
    is_used = any(each.temporary == project for id, each in read_all(state).items() if id != apart_from)
    if Path(project).name.startswith(TEMPORARY_PREFIX) and not is_used:
        remove_tree(Path(project))


def collect(state: Path) -> list[str]:
    """Forget each kernel that is no longer alive. Returns their ids."""
    ids = {path.name for name in ("kernels", "checkpoints") for path in (state / name).glob("[0-9A-Za-z]*")}
    gone = []
    for kernel_id in sorted(ids):
        with suppress(SandboxError, OSError):  # It is not one of ours.
            gone += [kernel_id] * forget(state, kernel_id)
    return gone
