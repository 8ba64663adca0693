"""The kernels that one party has started through a gateway. It outlasts the process, as their logs do.

A gateway keeps such a list for each token, and the Jupyter server in front of it keeps one too. Each entry is
a file named for the kernel, which holds ``{"v": 1, "notebook": ...}``. The file's existence is what counts.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from .route import ID

_VERSION = 1
_KEPT = 5_000  # The newest entries of one list.


class Started:
    def __init__(self, state: Path, name: str) -> None:
        self._state, self._folder = state, state / "gateway" / name

    def add(self, kernel_id: str, notebook: str | None = None) -> None:
        if not re.fullmatch(ID, kernel_id) or kernel_id in self:
            return
        self._state.parent.mkdir(parents=True, exist_ok=True)
        for folder in (self._state, self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        self._file(kernel_id).write_text(json.dumps({"v": _VERSION, "notebook": notebook}))
        if len(files := list(self._folder.iterdir())) > _KEPT:
            with suppress(FileNotFoundError):  # Another process is doing the same.
                for oldest in sorted(files, key=os.path.getmtime)[:-_KEPT]:
                    oldest.unlink()

    def __contains__(self, kernel_id: str) -> bool:
        return bool(re.fullmatch(ID, kernel_id)) and self._file(kernel_id).is_file()

    def notebook(self, kernel_id: str) -> str | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._file(kernel_id).read_bytes())
            if stored["v"] == _VERSION and isinstance(stored["notebook"], str):
                return stored["notebook"]
        return None

    def _file(self, kernel_id: str) -> Path:
        return self._folder / f"{kernel_id}.json"
