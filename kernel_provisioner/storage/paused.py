"""The marks of paused kernels, ``run/paused/KERNEL.json``.

A warden writes the mark once a pause is safe on disk, and removes it when the kernel runs again. The mark
holds what a checkpoint must not bring back: the clocks and the hosts. Under the machine's service the user
can read it and cannot change it.
"""

import json
import logging
import time
from pathlib import Path

import msgspec

from ..errors import SandboxError
from ..protocol.control import Allowance, Status
from ..system.atomic import write_file
from ..system.paths import checked_name

FORMAT = 1

_log = logging.getLogger(__name__)


class Mark(msgspec.Struct, frozen=True):
    format: int
    checkpoint: str
    status: Status  # As it was at the pause.
    time: float  # Of the pause. It is the time of day, because a pause may outlast a reboot.
    allowance: Allowance

    @property
    def age(self) -> float:
        return max(0.0, time.time() - self.time)

    @property
    def time_left(self) -> float | None:
        left = self.allowance.time_left
        return None if left is None else max(0.0, left - self.age)

    @property
    def has_expired(self) -> bool:
        return self.time_left == 0


class _Versioned(msgspec.Struct):
    format: int


def _path(state: Path, kernel_id: str) -> Path:
    return state / "run" / "paused" / f"{checked_name(kernel_id)}.json"


def exists(state: Path, kernel_id: str) -> bool:
    return _path(state, kernel_id).exists()


def read(state: Path, kernel_id: str) -> Mark | None:
    path = _path(state, kernel_id)
    try:
        fields = json.loads(path.read_bytes())
        if msgspec.convert(fields, _Versioned).format != FORMAT:
            raise SandboxError(f"Another release of jupyter-sandbox paused {kernel_id}. Resume it with that.")
        return msgspec.convert(fields, Mark)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise SandboxError(f"{path} cannot be read: {error}. Deleting it ends that sandbox.") from error


def read_all(state: Path) -> dict[str, Mark]:
    """By kernel id. A mark that this release cannot read is left out, and left alone."""
    found = {}
    for path in (state / "run" / "paused").glob("*.json"):
        try:
            if mark := read(state, path.stem):
                found[path.stem] = mark
        except SandboxError as error:
            _log.debug("%s", error)
    return found


def write(state: Path, kernel_id: str, mark: Mark) -> None:
    path = _path(state, kernel_id)
    try:
        path.parent.mkdir(exist_ok=True)
        path.parent.chmod(0o755)  # The permissions of its parent folders limit who can read it.
        write_file(path, json.dumps(msgspec.to_builtins(mark)).encode(), durable=True)
        path.chmod(0o644)
    except OSError as error:
        raise SandboxError(f"{path} cannot be written: {error.strerror}.") from error


def remove(state: Path, kernel_id: str) -> bool:
    """Returns whether there was one. Of several callers, only one is told so."""
    try:
        _path(state, kernel_id).unlink()
    except FileNotFoundError:
        return False
    return True
