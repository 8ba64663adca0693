"""A lock that the gates of all sandboxes on one project share, and notice of each other's changed links.

A gate that changes a link writes a random token to the project's slot in the file ``links``. Another gate
that finds a new token there surveys the project again.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from ....system import locks
from .. import wire

_TIMEOUT = 20.0  # Seconds. Another gate can hold the lock for as long as undo takes to copy one file.
_RETRY = 0.0002
_SLOTS = 4096  # If two projects share a slot, the only cost is an unnecessary survey.
_TOKEN = 8


class ProjectLock:
    def __init__(self, root: int, state: Path) -> None:
        self._folder = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=root)
        self._slot = os.fstat(root).st_ino % _SLOTS * _TOKEN
        self._tokens: int | None = None
        with suppress(OSError):
            self._tokens = os.open(state / "links", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._seen = self._token()

    def __enter__(self) -> None:
        if not locks.acquire(self._folder, timeout=_TIMEOUT, retry=_RETRY):
            raise wire.error(errno.EBUSY)

    def __exit__(self, *details: object) -> None:
        locks.release(self._folder)

    def close(self) -> None:
        for fd in filter(None, (self._folder, self._tokens)):
            os.close(fd)

    def others_changed_links(self) -> bool:
        """Whether another gate changed a link since the last call. Returns True if that is unknown."""
        seen, self._seen = self._seen, self._token()
        return self._seen != seen

    def announce_links(self) -> None:
        if self._tokens is not None:
            self._seen = os.urandom(_TOKEN)
            os.pwrite(self._tokens, self._seen, self._slot)

    def _token(self) -> bytes:
        if self._tokens is None:
            return os.urandom(_TOKEN)
        return os.pread(self._tokens, _TOKEN, self._slot).ljust(_TOKEN, b"\0")
