"""To a *worker*, which does all that needs the user's own rights: in this process, or under the service in
another one.
"""

from .agent import GuestTools, MachineSetup
from .base import Command, Done, Request
from .gates import Share
from .launch import Claim, Order


class Prepared(Done, frozen=True):
    """What an order comes to on this machine."""

    isolation: str
    title: str  # The backend's name in a sentence.
    description: str
    patience: float  # Seconds that a healthy guest may take over one step.
    caveat: str | None  # Why this isolation is weaker, if it is.
    gpus: tuple[str, ...]
    cpus: int
    cold: bool  # It boots, and is not restored from a snapshot.
    provisional: bool
    note: str | None
    image_digest: str | None
    python: str
    why_unsaved: str | None = None  # Why this sandbox can have no checkpoints, if it cannot.
    save_cuts_control: bool = False
    unlisted_driver: bool = False
    lower_memory: int | None = None  # The limit that it has in place of the default `memory`.


class Prepare(Request[Prepared], frozen=True):
    """Choose the backend, and find or build the snapshot."""

    order: Order
    folder: str


class Restored(Done, frozen=True):
    names: list[str]  # What each descriptor leads to.
    fds: list[int]


class Restore(Request[Restored], frozen=True):
    """Start the runtime and the gates, and hand over the descriptors that lead to them."""

    checkpoint: str | None = None  # The folder of an unpacked one. Its guest waits for ``ReleaseGuest``.


class Released(Done, frozen=True):
    fds: list[int]  # The control stream.


class ReleaseGuest(Request[Released], frozen=True):
    pass


class ReconnectGuest(Request[Released], frozen=True):
    """After any attempt to save, where that cuts the control stream. Close the old stream first."""


class Clear(Request[Done], frozen=True):
    """End the runtime and the gates, and wait until they have gone. Another ``Restore`` may follow."""


class Job(Done, frozen=True):
    fds: list[int]  # The connection to it. It ends when that is closed.


class StartJob(Request[Job], frozen=True):
    """Fork a process that serves ``checkpoints.ToJob``."""

    claim: Claim


class Layout(Done, frozen=True):
    """What a claim comes to among the host's files."""

    shares: list[Share]
    machine: MachineSetup
    environments: list[str]
    aliases: list[tuple[str, str]]  # Further places for what is shared: a path in the guest, and the place.
    persisted: str | None  # The name of the store that `persist` uses.
    image_paths: list[str]
    notes: list[str]
    fds: list[int]  # A microVM's scratch disk, so that the warden can see how full it is.
    saved: dict[str, str]  # The host's folders and files that a checkpoint holds, by a lasting name.


class LayOut(Request[Layout], frozen=True):
    claim: Claim
    scratch: str


class Described(Done, frozen=True):
    tools: GuestTools
    sources: list[str]  # The user's own files and folders that the sandbox gets unasked.


class DescribeTools(Request[Described], frozen=True):
    """This follows ``LayOut``."""

    claim: Claim


class Freshness(Done, frozen=True):
    stale: bool


class CheckSnapshot(Request[Freshness], frozen=True):
    """Would the same order now give another sandbox?"""


class DiscardSnapshot(Request[Done], frozen=True):
    pass


class Lines(Done, frozen=True):
    lines: list[str]


class Diagnose(Request[Lines], frozen=True):
    """Get the runtime's last output, for an error message."""


class KillGuest(Command, frozen=True):
    """Begin to end the guest. It has no reply, because a clock may not wait for a worker."""


class FindObstacles(Request[Lines], frozen=True):
    """List what on this machine is known to stop any sandbox."""


class Remove(Request[Done], frozen=True):
    paths: list[str]


class Forget(Request[Done], frozen=True):
    """Remove the record, checkpoints and temporary project of a kernel, unless it is still alive."""

    kernel_id: str
    even_if_held: bool = False


class PrepareMicrovm(Request[Done], frozen=True):
    """Build the microVM for an order that got gVisor provisionally."""

    order: Order


class DropUnused(Request[Lines], frozen=True):
    """Remove stale images, snapshots and disks, and list them."""

    images: bool  # Also remove recently used Docker images.


SandboxRequest = Prepare | Restore | LayOut | DescribeTools | CheckSnapshot | DiscardSnapshot | Diagnose
CheckpointRequest = ReleaseGuest | ReconnectGuest | Clear | StartJob
WorkerRequest = (
    SandboxRequest | CheckpointRequest | FindObstacles | Remove | Forget | PrepareMicrovm | DropUnused
)
ToWorker = WorkerRequest | KillGuest
