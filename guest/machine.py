"""What the agent needs of a backend. A module named after each backend offers ``machine()``."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from typing import Any, Callable

Message = dict[str, Any]

UID = 1000  # The kernel's user and group, as it sees them.
PORTS = {
    "shell": 1001,
    "control": 1002,
    "stdin": 1003,
    "iopub": 1004,
    "files": 1005,
    "network": 1006,
    "forward": 1007,
}

PRIVATE = "/.sandbox/private"  # The kernel cannot enter this folder.
SHARES = f"{PRIVATE}/shares"  # The files gate serves one entry here for each share.
IMAGE = f"{PRIVATE}/image"  # The root as it was before anything was bound over it.


class Machine(ABC):
    """By the time ``boot`` returns, / takes new folders, and /run, /tmp and the home are writable."""

    kernel_owner = UID
    """The owner, as the agent sees it, of files that belong to the kernel."""

    nested_root = False
    """Whether the image consists of permanently read-only mounts beneath the root."""

    ports: str | None = None
    """A folder that holds the host's ports as Unix sockets, if any. Such ports need no relay."""

    @abstractmethod
    def boot(self) -> None:
        """Prepare the guest. Called once, before the snapshot."""

    @abstractmethod
    def connect(self) -> socket.socket:
        """Wait for the control stream: once after the boot, and once after the restore."""

    @abstractmethod
    def dial(self, port: int) -> socket.socket:
        """Open a stream to one of the host's ports. Works only after the restore."""

    @abstractmethod
    def drop_privileges(self) -> None:
        """Become the kernel's user permanently. Runs between fork and exec."""

    def resume(self, request: Message, report: Callable[[Message], None]) -> None:
        """Apply the request's ``time`` and ``seed``, and connect ``SHARES`` to the files gate.

        ``report`` sends an event to the warden from any thread: ``{"event": "record", "type": "exec" or
        "file", "fields": ...}``, ``{"event": "scratch", "bytes": ...}`` or ``{"event": "out_of_memory"}``.
        """
        return None

    def claim(self, request: Message) -> list[tuple[str, str]]:
        """Take the backend's ``attach_scratch`` message. Returns further (source, target) pairs to bind."""
        return []

    def limit_processes(self, count: int) -> int:
        """Prepare for the ``processes`` limit. Returns the kernel's RLIMIT_NPROC."""
        return count

    def flush(self) -> None:
        """Send all pending reports. On backends where the guest reports, this is called after each cell."""
        return None

    def saved_memory(self, private: int) -> int:
        """About how many bytes a checkpoint would hold, given those of the processes' own memory."""
        return private

    def freeze(self) -> None:
        """The last step before a checkpoint. The processes are stopped, and the other streams are closed."""
        return None

    def reconnect(self) -> socket.socket | None:
        """A new control stream, if a checkpoint is what has ended the last one."""
        return None

    def thaw(self, request: Message) -> None:
        """The first step after a checkpoint was taken or ``restored``. It also has ``time`` and ``seed``."""
        return None

    def close(self) -> None:
        """Save scratch space for the next sandbox. The kernel and its children are gone."""
        return None
