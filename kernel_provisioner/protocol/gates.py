"""Between a warden and its files gate, its network gate and its exec monitor.

A gate's send blocks until the warden reads, so a flood slows the guest and no record is dropped.
"""

from typing import Any, Literal

from msgspec import Struct

from ..policy import Policy
from ..policy.remedies import Remedies
from .base import Done, Event, Request
from .checkpoints import FileTables, NetworkTables


class Cell(Request[Done], frozen=True):
    """This cell is about to start, or with None the last one has ended. Send pending records first."""

    cell: int | None


class Close(Request[Done], frozen=True):
    """Send pending records, and exit."""


class Record(Event, frozen=True):
    """A record for the audit log. docs/audit.md lists the fields of each type."""

    type: str
    fields: dict[str, Any]


class Note(Event, frozen=True):
    """A line for the cell to show."""

    text: str


class FailCell(Event, frozen=True):
    """A change was refused in a way that its caller cannot see, so the cell must fail with this text."""

    text: str


class Fault(Event, frozen=True):
    """The guest broke a protocol, and the sandbox must end."""

    text: str


class Share(Struct, frozen=True):
    """A host folder or file that the files gate serves and the guest binds at ``target``."""

    path: str
    target: str
    area: Literal["project", "mount", "scratch"]
    writable: bool
    direct: bool = False  # gVisor has mounted it. The gate does not serve it, and only counts and logs.
    persists: bool = False  # Scratch space that outlasts the kernel, and that other kernels may be using.
    protect: tuple[str, ...] = ()  # Patterns that are read before the policy's.
    read_only: tuple[str, ...] = ()  # The folders in a writable mount that are mounted read-only.
    mirrors: str | None = None  # Scratch space that starts as links to the cache mounted at this path.


class AttachFiles(Request[Done], frozen=True):
    """The guest's file requests will arrive on this /dev/fuse, or on a connection to this listener."""

    kind: Literal["device", "listener"]
    owner: tuple[int, int]  # The user and group that files must seem to have.
    fds: list[int]  # A second one is the listener for gVisor's changes to scratch space.
    direct: bool = False  # The guest uses the mount itself, with no kernel of its own in between.
    path: str = ""  # The listener's, at which the gate listens again while the guest is saved.


class ClaimFiles(Request[Done], frozen=True):
    """Until this arrives, the gate shares nothing."""

    id: str
    policy: Policy
    shares: dict[str, Share]  # By their name in the gate's root.
    environments: list[str]
    undo: str
    state: str
    growth: int
    debug: bool = False
    home: str = ""  # The user's, on the host.
    remedies: Remedies = Remedies()
    aliases: tuple[str, ...] = ()  # The further places in the guest at which shares appear.
    tables: str = ""  # From ``SaveFiles``, if the guest is restored from a checkpoint.


class SaveFiles(Request[FileTables], frozen=True):
    """The guest is frozen. Later changes begin a new step in the undo journal."""


class DiskUsage(Done, frozen=True):
    disk: int
    growth: int


class MeasureDisk(Request[DiskUsage], frozen=True):
    pass


class ChargeDisk(Request[DiskUsage], frozen=True):
    """Count this much scratch space, on a microVM's own disk, against ``disk``."""

    size: int


class OpenFiles(Done, frozen=True):
    mappings: bool = False  # The guest may hold changes in memory mappings.
    locked: bool = False  # The gate holds locks for files that the guest may have closed.


class ListOpenFiles(Request[OpenFiles], frozen=True):
    """A cell's code has finished. The reply says what the agent must do before the cell can end."""


class ReleaseUnseen(Request[Done], frozen=True):
    """The agent has touched each open file since ``ListOpenFiles``, so the other files' locks can go."""


class Grown(Event, frozen=True):
    """The project's growth so far. During a cell it is rounded up, so that a crash never lowers it."""

    growth: int


class AttachNetwork(Request[Done], frozen=True):
    fds: list[int]  # The listener that the guest dials.


class GuestNetwork(Struct, frozen=True, omit_defaults=True):
    generation: int
    certificates: str = ""
    pip: str = ""


class NetworkClaimed(Done, frozen=True):
    env: dict[str, str]  # For the kernel.
    guest: GuestNetwork
    secrets: list[str]  # The values that the audit log must mask.


class ClaimNetwork(Request[NetworkClaimed], frozen=True):
    """Until this arrives, the gate allows nothing."""

    id: str
    policy: Policy
    environ: dict[str, str]
    home: str
    python: str
    shared: list[str]  # The folders that the guest can read.
    granted: list[str] | None = None
    debug: bool = False
    project: str | None = None
    environments: tuple[str, ...] = ()  # The Python environments, which the guest can read too.
    ceiling: list[str] | None = None  # The administrator's, for `allow_hosts`.
    remedies: Remedies = Remedies()
    tables: NetworkTables | None = None  # From ``SaveNetwork``, if the guest is restored from a checkpoint.


class SaveNetwork(Request[NetworkTables], frozen=True):
    pass


class AllowedHosts(Done, frozen=True):
    allow_hosts: list[str]


class ChangeRule(Request[AllowedHosts], frozen=True):
    action: Literal["allow", "revoke"]
    host: str
    exact: bool = False  # As in ``control.Revoke``.


class Held(Event, frozen=True):
    """A connection to an unlisted host waits for a person. ``rule`` would allow it for good."""

    connection: int
    host: str
    port: int
    rule: str
    kind: str | None  # "loopback" or "private", for an address of that kind.


class NoLongerHeld(Event, frozen=True):
    connection: int


class Settle(Request[Done], frozen=True):
    """Refuse these held connections, or let them through ``once``, or else judge them by the rules again."""

    connections: list[int]
    once: bool = False
    refusal: str | None = None  # It completes "it is not in allow_hosts, and ...".


ToFilesGate = (
    AttachFiles
    | ClaimFiles
    | Cell
    | ListOpenFiles
    | ReleaseUnseen
    | MeasureDisk
    | ChargeDisk
    | SaveFiles
    | Close
)
ToNetworkGate = AttachNetwork | ClaimNetwork | Cell | ChangeRule | Settle | SaveNetwork | Close
ToExecMonitor = Cell | Close
FromGate = Record | Note | FailCell | Fault | Grown | Held | NoLongerHeld
