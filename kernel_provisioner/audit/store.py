"""The folder of logs: their paths, their locks and how long they are kept.

A log's writer holds an OFD lock on it. Unlike flock(2), that kind of lock can be tested without being taken,
so a reader never gets in a writer's way.
"""

import os
import sys
import time
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from ..errors import SandboxError
from ..system.paths import checked_name
from .record import AuditError
from .seal import SEAL_SIZE

if sys.platform == "linux":
    from ..system.locks import is_ofd_locked, try_ofd_lock


def log_path(state: Path, kernel_id: str) -> Path:
    return state / "logs" / f"{checked_name(kernel_id)}.jsonl"


def seal_path(log: Path) -> Path:
    return log.parent / f"{log.stem}.seal"


def read_seal(log: Path) -> bytes:
    """The line in a log's seal file, without its padding. Empty if there is none."""
    try:
        with seal_path(log).open("rb") as file:
            return file.read(SEAL_SIZE).rstrip(b" ")
    except FileNotFoundError:
        return b""


def is_live(log: Path) -> bool:
    if sys.platform != "linux":  # No writer runs here, so the log is a copy.
        return False
    try:
        with log.open("rb") as file:
            return is_ofd_locked(file)
    except FileNotFoundError:
        return False


def last_written(state: Path) -> dict[str, float]:
    """When each log was last written, by kernel id, oldest first. A seal without its log is included."""
    times: dict[str, float] = {}
    for pattern in ("*.seal", "*.jsonl"):
        for path in (state / "logs").glob(pattern):
            with suppress(FileNotFoundError):
                if _is_id(path.stem):
                    times[path.stem] = path.stat().st_mtime
    return dict(sorted(times.items(), key=lambda item: item[1]))


def _is_id(name: str) -> bool:
    try:
        checked_name(name)
    except SandboxError:
        return False
    return True


def resolve_id(state: Path, wanted: str) -> str:
    """The kernel id that ``wanted`` means: itself, a unique prefix, or ``last`` for the last one written."""
    known = list(last_written(state))
    if not known:
        raise AuditError(f"There are no audit logs in {state / 'logs'}. Each sandboxed kernel writes one.")
    if wanted == "last":
        return known[-1]
    if wanted in known:
        return wanted
    found = [name for name in known if wanted and name.startswith(wanted)]
    if not found:
        raise AuditError(f"No kernel's id starts with {wanted!r}. `jupyter sandbox audit list` shows them.")
    if len(found) > 1:
        raise AuditError(f"{wanted!r} matches {len(found)} kernels, such as {found[-1]} and {found[-2]}.")
    return found[0]


def expire(state: Path, retention_seconds: float | None, spared: Container[str] = ()) -> list[str]:
    """Drop the logs that have no writer and were last written longer ago than this. Returns their ids."""
    if retention_seconds is None:
        return []
    oldest = time.time() - retention_seconds
    dropped = []
    for kernel_id, written in last_written(state).items():
        if written < oldest and kernel_id not in spared and _drop(log_path(state, kernel_id), oldest):
            dropped.append(kernel_id)
    return dropped


def _drop(log: Path, oldest: float) -> bool:
    # A seal without a log is removed under the log's lock too, so the log is created if it is missing.
    with open(os.open(log, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
        if not try_ofd_lock(file):
            return False
        found = os.fstat(file.fileno())
        if not found.st_nlink or (found.st_size and found.st_mtime >= oldest):
            return False
        seal_path(log).unlink(missing_ok=True)
        log.unlink()
        return True
