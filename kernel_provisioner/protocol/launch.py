"""Between a client and the supervisor, and between the supervisor and a warden: starting and ending.

An *order* is all that is needed to restore a sandbox. A *claim* binds that sandbox to one kernel.
"""

import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from ..policy import SETTINGS, Policy
from ..policy.environment import engine_variables, is_read_at_start, variables
from ..policy.remedies import Remedies
from .base import Command, Event, Failed
from .checkpoints import Origin

# Raise the number when a message changes. The checksum keeps a process from ignoring a setting it lacks.
VERSION = f"6.{zlib.crc32(' '.join(SETTINGS).encode()):08x}"


MAX_LABELS, MAX_LABEL = 64, 256  # How many a kernel may have, and the characters of a name or a value.
_Label = Annotated[str, Meta(max_length=MAX_LABEL)]
MAX_ARGUMENTS, MAX_ARGUMENT = 64, 4096  # The same for ipykernel's arguments.
_Argument = Annotated[str, Meta(max_length=MAX_ARGUMENT)]


class Order(Struct, frozen=True):
    """Equal orders share a pool."""

    python: str
    home: str
    path: str  # The client's PATH, where runtimes and `programs` are looked for.
    isolation: str
    cpus: int
    memory: int | None
    preload: tuple[str, ...] | None  # None is `auto`.
    programs: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    image: str
    engine: tuple[tuple[str, str], ...]  # The client's variables that find Docker.
    gpus: int | str | tuple[str, ...]
    unlisted_driver: bool = False  # Whether their driver may be one that gVisor does not list.
    memory_is_default: bool = False  # No layer of settings has chosen `memory`.

    @classmethod
    def of(
        cls, policy: Policy, python: str, environ: Mapping[str, str], memory_is_default: bool = False
    ) -> "Order":
        cores = len(os.sched_getaffinity(0))
        return cls(
            python=python,
            home=environ.get("HOME") or str(Path.home()),
            path=environ.get("PATH", os.defpath),
            isolation=policy.isolation,
            cpus=min(cores, math.ceil(policy.cpus or cores)),
            memory=policy.memory,
            preload=None if policy.preload == "auto" else tuple(policy.preload),
            programs=policy.programs,
            env=tuple(
                sorted(each for each in variables(policy, environ).items() if is_read_at_start(each[0]))
            ),
            image=policy.image,
            engine=() if policy.image == "host" else tuple(engine_variables(environ).items()),
            gpus=policy.gpus,
            unlisted_driver=bool(policy.gpus) and policy.unlisted_gpu_driver == "allow",
            memory_is_default=memory_is_default,
        )


class Claim(Struct, frozen=True):
    id: str
    policy: Policy
    ceilings: dict[str, Any]  # By setting, for `check_ceiling`.
    project: str | None
    cwd: str
    notebook: str | None
    environ: dict[str, str]  # The client's whole environment. It stays on the host.
    umask: int
    key: str
    signature_scheme: str
    notes: list[str]  # For the first cell.
    labels: Annotated[dict[_Label, _Label], Meta(max_length=MAX_LABELS)] = {}
    detached: bool = False  # The kernel outlives its clients.
    restart: bool = False  # The kernel has had a sandbox before, perhaps under another supervisor.
    keep_clocks: bool = False  # This restart continues the last sandbox's task and lifetime, or fails.
    place: tuple[int, int] | None = None  # The project's device and inode: a service may have other mounts.
    granted: list[str] | None = None  # Under the machine's service, the ceiling of `allow_hosts`.
    debug: bool = False
    spellings: dict[str, str] = {}  # Each mount that was written through a link, and its real path.
    remedies: Remedies = Remedies()
    in_server: bool = False  # A Jupyter server starts it, so a page may soon watch its questions.
    checkpoint: Origin | None = None  # The sandbox is restored from this, and not from the snapshot.
    arguments: Annotated[list[_Argument], Meta(max_length=MAX_ARGUMENTS)] = []  # For ipykernel, in the guest.


class Launch(Command, frozen=True):
    """Start a sandbox, in place of the lease's present one. ``Started`` or ``Failed`` follows."""

    version: str
    order: Order
    claim: Claim
    fds: list[int]  # The kernel's five listening sockets.


class Signal(Command, frozen=True):
    number: Annotated[int, Meta(ge=1, le=64)]


class Shutdown(Command, frozen=True):
    """Ask the lease's kernel to exit, and end its sandbox within a bound. ``Exited`` follows."""


class Join(Command, frozen=True):
    """Exchange a new lease for that of a kernel which has started. ``Joined`` or ``Failed`` follows."""

    id: str


class Detach(Command, frozen=True):
    """Let the lease outlive its clients. ``Joined`` or ``Failed`` follows. The warden is told too."""


class Close(Command, frozen=True):
    """As ``Shutdown``, and then the lease ends for all its clients."""


class Stop(Command, frozen=True):
    """Stop the supervisor with all its sandboxes. Every release understands this."""


class Started(Event, frozen=True):
    isolation: str
    provisional: bool = False  # `auto` gave gVisor only because the microVM is not built yet.


class Joined(Event, frozen=True):
    detached: bool
    running: bool
    refusal: str | None = None  # Why this client cannot launch on the lease, if it cannot.


class Exited(Event, frozen=True):
    status: int
    reason: str | None = None  # As in the audit log.


class Bind(Command, frozen=True):
    """The supervisor passes a launch on to a warden."""

    claim: Claim
    scratch: str
    isolation: str | None  # The one that this sandbox must have, because its scratch space came from it.
    fds: list[int]


class Release(Command, frozen=True):
    why: str


class Connected(Command, frozen=True):
    """A client has joined the warden's lease."""

    pid: int | None


class Ready(Event, frozen=True):
    """The sandbox is restored."""


class NotStarted(Event, frozen=True):
    text: str
    stale: bool = False  # The sandbox no longer fits its order.
    bound: bool = False  # The claim had been taken up, so another sandbox would fail in the same way.
    discarded: bool = False  # The snapshot was blamed and has been discarded.


ToSupervisor = Launch | Signal | Shutdown | Join | Detach | Close | Stop
ToClient = Started | Joined | Failed | Exited
ToWarden = Bind | Signal | Shutdown | Release | Detach | Connected
FromWarden = Ready | Started | NotStarted | Exited
