"""The notebooks and git configs that this kernel made, remembered across its restarts.

A file is identified by its inode and its change time, which no program can set back. So a file stops counting
as authored as soon as the host changes it in any way.
"""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ....system.atomic import write_file

_VERSION = 1
_MAX_FILES = 20_000  # Past this the oldest are forgotten, and so become read-only.


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _key(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"


class Authored:
    def __init__(self, path: Path | None) -> None:
        """With no ``path``, nothing is saved."""
        self._path = path
        self._unsaved = False

    @cached_property
    def _files(self) -> dict[str, list[int]]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes()) if self._path else {}
            if stored["v"] == _VERSION:
                return dict(stored["files"])
        return {}

    def holds(self, status: os.stat_result) -> bool:
        return self._files.get(_key(status)) == _stamp(status)

    def add(self, status: os.stat_result) -> None:
        self._files.pop(_key(status), None)
        self._files[_key(status)] = _stamp(status)
        if len(self._files) > _MAX_FILES:
            del self._files[next(iter(self._files))]
        self._unsaved = True

    def save(self) -> None:
        """Write the list to disk. A failure is harmless: the files are then read-only after a restart."""
        if self._unsaved and self._path:
            self._unsaved = False
            with suppress(OSError):
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                data = json.dumps({"v": _VERSION, "files": self._files}).encode()
                write_file(self._path, data, draft=self._path.with_suffix(".new"))
