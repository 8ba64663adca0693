"""A file of JSON Lines that only grows, and that several processes follow. Writers exclude each other.

The first line gives the format's version. A last line with no newline was left by a crash: readers ignore
it, and the next writer cuts it off.
"""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import SandboxError

_HEADER = b'{"format":"jupyter-sandbox ledger","v":1}\n'


def _encoded(records: tuple[tuple[Any, ...], ...]) -> bytes:
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._read = 0

    def create(self, *records: tuple[Any, ...]) -> None:
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_HEADER + _encoded(records))

    def news(self) -> list[list[Any]]:
        """The records that were added since the last call."""
        if os.stat(self.path).st_size == self._read != 0:
            return []
        with open(self.path, "rb") as file:
            file.seek(self._read)
            data = file.read()
        data = data[: data.rfind(b"\n") + 1]
        if not self._read and not data.startswith(_HEADER):
            raise SandboxError(
                f"{self.path} is not a file that this release can read. "
                "If a later release of jupyter-sandbox wrote it, upgrade."
            )
        try:
            records = [json.loads(line) for line in data.split(b"\n")[0 if self._read else 1 : -1]]
        except ValueError:
            raise SandboxError(f"{self.path} is damaged.") from None
        self._read += len(data)
        return records

    def append(self, *records: tuple[Any, ...]) -> None:
        """Call this after ``news``, and hold the writers' lock over both. The next ``news`` has them."""
        with open(self.path, "r+b") as file:
            file.truncate(file.seek(self._read))
            file.write(_encoded(records))
