"""Between the host and the agent in the guest. ``guest/agent.py`` is the other side.

The agent is untrusted. A message of its that does not fit one of these structs ends the sandbox.
"""

from typing import Annotated

from msgspec import Meta, Struct

from .base import Done, Event, Request
from .gates import GuestNetwork, Record

MAX_MESSAGE = 512 << 10  # This holds the longest command line that an agent reports.


class Warmed(Done, frozen=True):
    files: list[str]  # The files that the snapshot will depend on.


class Warm(Request[Warmed], frozen=True):
    """Start ipykernel. This comes once, before the snapshot."""

    python: str
    prefix: str
    env: dict[str, str]
    preload: tuple[str, ...]


class OpenDevices(Request[Done], frozen=True, tag="open"):
    paths: list[str]


class Hello(Request[Done], frozen=True):
    """The reply shows that the restore is over."""


class Resume(Request[Done], frozen=True):
    time: float
    seed: str


class Rehearse(Request[Done], frozen=True):
    """Take the steps of a claim that change nothing, to page in the code."""


class MachineSetup(Struct, frozen=True):
    """What the guest needs to mount its own scratch space, and a microVM to set its clock."""

    size: int = 0
    folders: tuple[str, ...] = ()
    seeded: tuple[str, ...] = ()  # The folders that begin as a copy of the image's.
    time: float = 0
    binds: tuple[tuple[str, str], ...] = ()  # Under gVisor: each folder's name and target.


class GuestTools(Struct, frozen=True):
    """What fits the user's everyday tools to one kernel."""

    files: dict[str, str] = {}  # Each path, in the guest's memory, and its text.
    env: dict[str, str] = {}
    arguments: dict[str, list[str]] = {}  # By program: what its launcher puts before the others.


class GuestClaimed(Done, frozen=True):
    cold: bool  # The agent had to start another ipykernel, which dials the channels anew.


class ClaimGuest(Request[GuestClaimed], frozen=True, tag="claim"):
    shares: list[tuple[str, str]]  # Each share's name and target.
    aliases: list[tuple[str, str]]  # A path that the shares provide, and a further place for it.
    image_paths: list[str]
    machine: MachineSetup
    restarted: bool
    network: GuestNetwork
    cwd: str
    env: dict[str, str]
    umask: int
    processes: int | None
    tools: GuestTools
    arguments: list[str]


class Mark(Request[Done], frozen=True):
    """Code is about to run. ``StopCell`` spares the processes that exist now."""


class StopCell(Request[Done], frozen=True):
    pass


class SignalKernel(Request[Done], frozen=True, tag="signal"):
    number: int


class ProcessCount(Done, frozen=True):
    count: int


class CountProcesses(Request[ProcessCount], frozen=True, tag="count"):
    pass


class Listening(Struct, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)]
    command: Annotated[str, Meta(max_length=200)]


class ListeningPorts(Done, frozen=True):
    ports: Annotated[list[Listening], Meta(max_length=256)]


class ListListening(Request[ListeningPorts], frozen=True):
    pass


class ConnectPort(Request[Done], frozen=True):
    """Connect to a server in the guest, and dial the host with this ticket. See ``gates.ports.guest``."""

    port: int | str  # A name stands for the socket of one of the API's calls.
    ticket: str


class Pong(Done, frozen=True):
    free_mib: Annotated[int, Meta(ge=0, lt=1 << 32)]


class Ping(Request[Pong], frozen=True):
    time: float


class Flush(Request[Done], frozen=True):
    """Report the commands and scratch writes seen so far."""

    mappings: bool = False  # First write back what has changed in mapped files.
    touch: bool = (
        False  # Also ask for the attributes of each open file, which shows the gate that it is open.
    )


_Count = Annotated[int, Meta(ge=0, le=1 << 60)]


class Inspected(Done, frozen=True):
    memory: _Count
    mapped: list[str]  # The mapped files, other than those of the snapshot.
    shared: list[str]  # The files in shared mappings.
    opened: list[str]  # Some of the shared files and folders that processes have open.
    connections: _Count


class Inspect(Request[Inspected], frozen=True):
    """What would a checkpoint hold now?"""


class DeletedFiles(Done, frozen=True):
    paths: Annotated[list[Annotated[str, Meta(max_length=300)]], Meta(max_length=3)]


class ListDeleted(Request[DeletedFiles], frozen=True):
    """Name a few files that are deleted and still open."""


class HoldOutput(Request[Done], frozen=True):
    """The kernel queues its output and publishes only ``sandbox_held``, until ``ReleaseOutput``."""

    number: int  # That message carries it, so that one from an earlier hold can be told apart.


class Freeze(Request[Done], frozen=True):
    """Stop every process, and close every stream to the host but this one. ``Thaw`` must follow."""

    cut: bool  # Without it, this fails if a connection is open.
    patience: float  # Seconds for all threads to come to a stop.


class Thaw(Request[Done], frozen=True):
    """Continue the processes, and dial the kernel's channels again."""

    time: float
    seed: str
    restored: bool = False
    network: GuestNetwork | None = None  # A restored guest has a new network gate.


class Restoration(Struct, frozen=True):
    """What a restored kernel must know of the time since its checkpoint."""

    count: int  # The last execution count that clients have seen.
    comms: list[str]  # Those that clients have open.
    env: dict[str, str]
    forked: bool


class ReleaseOutput(Request[Done], frozen=True):
    restored: Restoration | None


class CloseGuest(Request[Done], frozen=True, tag="close"):
    """Kill the kernel, and write the scratch disk out."""


class KernelExit(Event, frozen=True, tag="exited"):
    status: Annotated[int, Meta(gt=-256, lt=256)]
    alone: bool = False  # No process but the agent was left.


class ScratchUsed(Event, frozen=True, tag="scratch"):
    bytes: Annotated[int, Meta(ge=0)]


class OutOfMemory(Event, frozen=True):
    pass


FromAgent = Record | KernelExit | ScratchUsed | OutOfMemory
