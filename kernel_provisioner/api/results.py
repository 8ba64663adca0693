"""What the API returns. Every text in it was chosen by the code in the sandbox."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Output = dict[str, Any]


@dataclass(frozen=True)
class CellError:
    """An exception of the code's, or a limit that stopped it."""

    name: str
    value: str
    traceback: str  # Plain text, without colours.


@dataclass(frozen=True)
class Image:
    mime_type: str
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Result:
    """What one call of ``run`` or ``shell`` did."""

    stdout: str
    stderr: str  # With the sandbox's own notes, each a line that begins "[sandbox]".
    text: str | None  # The value of the last expression.
    error: CellError | None
    exit_code: int | None  # Of a shell command that ran to its end.
    images: list[Image]
    cell: int | None  # Its number in the audit log, for `diff` and `undo`. None if it did not run.
    outputs: list[Output] = field(repr=False)  # As nbformat has them.
    events: list[dict[str, Any]] = field(repr=False)  # Its audit records.
    events_cut: bool = field(repr=False)  # The log has more of them.

    @property
    def ok(self) -> bool:
        return self.error is None and not self.exit_code


@dataclass(frozen=True)
class SandboxInfo:
    """One entry of ``Sandbox.list``."""

    id: str
    state: str  # idle, busy or paused; for a moment also saving or rewinding.
    labels: dict[str, str]
    project: Path | None
    detached: bool


@dataclass(frozen=True)
class Forward:
    """An open port. Both addresses hold its token, and end in a slash."""

    port: int  # In the sandbox.
    url: str = field(repr=False)  # For an HTTP client or a browser on this machine.
    browser_url: str = field(repr=False)  # For a browser, also on Windows under WSL or through a tunnel.


@dataclass(frozen=True)
class Port:
    port: int
    command: str | None  # What listens there. None for an open port where nothing does.
    open: bool


@dataclass(frozen=True)
class FileInfo:
    name: str
    kind: str  # file, folder, link or special
    size: int  # Of a file, else 0.


@dataclass(frozen=True)
class Transfer:
    """What one ``upload`` or ``download`` moved."""

    files: int
    size: int  # Bytes in those files.
    skipped: list[str]  # Sockets and the like, and in a download each link that would lead out of the folder.
    cell: int | None


@dataclass(frozen=True)
class Change:
    """One name in the project that differs."""

    path: str
    kind: str  # added, deleted, modified or mode
    cells: tuple[int, ...]
    moved_from: str | None
    moved_to: str | None
    unrestorable: str | None  # Why undo cannot bring it back.
    diff: str = field(repr=False)  # Unified, or one line in parentheses that says why there is none.


@dataclass(frozen=True)
class UndoResult:
    restored: list[Change]
    left: list[Change]  # Each says why, in `unrestorable`.
    warnings: list[str]

    @property
    def complete(self) -> bool:
        return not self.left and not self.warnings


@dataclass(frozen=True)
class Checkpoint:
    """A sandbox's variables, processes and files between two cells."""

    id: str
    cell: int  # The last cell that had run, or 0.
    label: str | None
    size: int  # The bytes that it added to the kernel's other checkpoints.
    time: float  # In seconds since the epoch.
    automatic: bool  # It may be dropped to make room.


@dataclass(frozen=True)
class HostRequest:
    """What ``on_ask`` gets: a connection to an unlisted host, which waits for the answer."""

    host: str
    port: int
    cell: int | None
