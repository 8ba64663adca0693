"""What the processes that take and restore checkpoints say to each other.

A *job* is a child of the worker that does the slow work on files, so that a warden's clocks never wait.
"""

from typing import Any

from msgspec import Struct, field

from .base import Done, Request


class Checkpoint(Struct, frozen=True):
    """``checkpoints --json`` and the panel show these fields."""

    id: str
    cell: int  # The last cell that had run, or 0.
    label: str | None
    size: int  # The bytes that it added to the store.
    time: float
    automatic: bool = False  # It may be dropped to make room.
    record: int = 0  # The audit log's last record when it was taken.


class NetworkTables(Done, frozen=True):
    """What the guest remembers of its network gate. No secret's value is among it."""

    placeholders: dict[str, str] = field(default_factory=dict)
    authority: str | None = None  # Its key and certificate.


class FileTables(Done, frozen=True):
    positions: dict[str, int] = field(default_factory=dict)  # From ``undo.positions``.
    tables: str = ""  # The nodes and handles that a microVM's kernel knows.


class GateTables(Struct, frozen=True):
    network: NetworkTables
    files: FileTables
    growth: int = 0  # Of the project, which counts against `disk`.


class Origin(Struct, frozen=True):
    """The checkpoint that a sandbox starts from. If it is another kernel's, the sandbox is a fork."""

    kernel: str
    checkpoint: str


class SaveGuest(Request[Done], frozen=True):
    """To the exec monitor: have the runtime write the guest into this folder, and leave it running."""

    folder: str
    fds: list[int]  # For the reply, so that no job can get the reply that was meant for a killed one.


class BeginSave(Request[Done], frozen=True):
    """Make room, and copy what can be copied while the guest still runs."""

    memory: int  # The guest's estimate of its own size.
    mapped: list[str]  # The files that it has mapped, by its own paths.
    shared: list[str]  # Those in shared mappings.
    opened: list[str]  # The files and working folders that its processes have open.
    spared: str | None = None  # A checkpoint that must not be dropped to make room.


class SaveFrozen(Request[Done], frozen=True):
    """The guest's processes are stopped. Save it, and its scratch space."""


class Taken(Done, frozen=True):
    checkpoint: Checkpoint


class FinishSave(Request[Taken], frozen=True):
    cell: int
    label: str | None
    automatic: bool
    record: int
    tables: GateTables
    pauses: bool = False


class Unpacked(Done, frozen=True):
    checkpoint: Checkpoint
    image: str
    tables: GateTables


class Unpack(Request[Unpacked], frozen=True):
    """Check a checkpoint, and write out the backend's files. They last as long as the job."""

    kernel: str
    wanted: str | int  # As for ``Index.find``.
    dry_run: bool = False  # Only find it, and check that it fits this sandbox.


class Undone(Done, frozen=True):
    """The lists are cut short past a few thousand entries. Each change is ``undo.Change.to_json``."""

    conflicts: list[tuple[str, str]] = field(default_factory=list)  # If there are any, nothing was touched.
    restored: list[dict[str, Any]] = field(default_factory=list)
    left: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    count: int = 0  # Of all that were restored.


class UndoTo(Request[Undone], frozen=True):
    positions: dict[str, int]
    force: bool
    dry_run: bool = False


class PutBack(Request[Done], frozen=True):
    """Make scratch space, and with ``project`` a staged layer too, what they were at a checkpoint."""

    origin: Origin
    project: bool


class Arrive(Request[Done], frozen=True):
    """A sandbox has begun to serve after ``cell``: from one of the kernel's checkpoints, or from none."""

    checkpoint: str | None
    cell: int


class AbandonFork(Request[Done], frozen=True):
    """A fork could not start. Remove its staged layer."""


class Drop(Request[Done], frozen=True):
    wanted: str


class Label(Request[Done], frozen=True):
    """Take a label from the automatic checkpoints that have it, and give it to this one."""

    checkpoint: str | None
    label: str


ToJob = BeginSave | SaveFrozen | FinishSave | Unpack | UndoTo | PutBack | Arrive | AbandonFork | Drop | Label
