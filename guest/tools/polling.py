"""Makes watchdog and watchfiles poll, because the guest's inotify never hears of the host's edits.

watchfiles can poll by itself, but compares times in whole seconds, and so misses a quick second edit. Neither
enters a Python environment here: it would take most of each round, and is read-only in the sandbox.
"""

from __future__ import annotations

import errno
import importlib
import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_ADDED, _MODIFIED, _DELETED = 1, 2, 3  # As in watchfiles.Change.
_REST = 4  # After a round, wait at least this many times as long as it took.
_UNWATCHED = (".venv", ".pixi")


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [each for each in entries if each.name not in _UNWATCHED]


def observer_class() -> type:
    base: Any = importlib.import_module("watchdog.observers.polling").PollingObserverVFS
    is_old = importlib.import_module("watchdog.version").VERSION_MAJOR < 1

    class PollingObserver(base):  # type: ignore[misc]
        def __init__(self, timeout: float = 1, generate_full_events: bool = False) -> None:
            super().__init__(os.stat, os.listdir if is_old else _entries, polling_interval=timeout)

    return PollingObserver


def notifier(native: Any) -> Any:
    """In place of watchfiles' ``RustNotify``."""

    def create(paths: list[str], debug: bool, polls: bool, delay: int, recursive: bool, *more: Any) -> Any:
        if not polls:
            return native(paths, debug, polls, delay, recursive, *more)
        return _Poller(paths, delay / 1000, recursive)

    return create


class _Poller:
    def __init__(self, paths: list[str], delay: float, recursive: bool) -> None:
        for path in paths:
            if not os.path.exists(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        self._paths = list(map(os.path.abspath, paths))
        self._delay, self._recursive = delay, recursive
        self._seen = self._scan()

    def _scan(self) -> dict[str, object]:
        began = time.monotonic()
        seen = dict(self._walk())
        self._due = time.monotonic() + max(self._delay, _REST * (time.monotonic() - began))
        return seen

    def _walk(self) -> Iterator[tuple[str, object]]:
        pending = list(self._paths)
        while pending:
            path = pending.pop()
            with suppress(OSError):
                is_top = path in self._paths
                status = os.stat(path, follow_symlinks=is_top)
                if not stat.S_ISDIR(status.st_mode):
                    yield path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
                    continue
                yield path, None
                if is_top or self._recursive:
                    pending += [each.path for each in _entries(path)]

    def _changes(self) -> set[tuple[int, str]]:
        old, new = self._seen, self._scan()
        self._seen = new
        changes = {(_ADDED, path) for path in new.keys() - old.keys()}
        changes |= {(_DELETED, path) for path in old.keys() - new.keys()}
        return changes | {(_MODIFIED, path) for path in old.keys() & new.keys() if old[path] != new[path]}

    def watch(self, debounce_ms: int, step_ms: int, timeout_ms: int, stop_event: Any) -> Any:
        """Return the changes of one round, which groups them as ``debounce_ms`` would."""
        began = time.monotonic()
        while True:
            try:
                time.sleep(step_ms / 1000)
                if stop_event is not None and stop_event.is_set():
                    return "stop"
                if time.monotonic() >= self._due and (changes := self._changes()):
                    return changes
            except KeyboardInterrupt:
                return "signal"
            if timeout_ms and time.monotonic() - began > timeout_ms / 1000:
                return "timeout"

    def close(self) -> None:
        self._seen = {}

    def __enter__(self) -> _Poller:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
