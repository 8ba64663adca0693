"""Between ``control`` and a warden's control socket: what a person or a program can do to a sandbox.

A sandbox may outlive an upgrade, so these messages only ever gain fields that have defaults.
"""

from typing import Annotated, Any, Literal

import msgspec

from .base import Done, Request
from .checkpoints import Checkpoint, Taken, Undone
from .gates import AllowedHosts, ChangeRule

MAX_MESSAGE = 16 << 10  # Under the machine's service, the caller is not trusted with the warden's memory.

HUB_VARIABLE = "JUPYTERHUB_SERVICE_PREFIX"  # JupyterHub sets it for each user's server.
ON_A_HUB = (
    "A browser cannot open a sandbox's port on a JupyterHub: the page needs a host name of its own, or it "
    "could act as you in Jupyter. Write the results to the project, or run Jupyter on your own machine."
)

Choice = Literal["once", "kernel", "always", "deny"]
FileAction = Literal["undo", "apply", "discard"]
TimeLimit = Literal["cell_timeout", "task_timeout", "lifetime"]
_RequestId = Annotated[str, msgspec.Meta(max_length=200)]
_Number = int | float
_POOLED_FIELDS = 7


class Status(Done, frozen=True):
    """``ps --json`` and the panel show these fields. A sandbox in the pool has only the first seven."""

    id: str | None
    state: str
    isolation: str
    project: str | None
    pid: int
    memory: int
    cpu_seconds: float
    reason: str | None = None
    project_mode: str = ""
    notebook: str | None = None
    profile: str = ""
    started: float = float("inf")
    cell: int | None = None
    memory_limit: int | None = None
    cpu: float = 0.0
    cpu_limit: _Number | None = None
    processes: int | None = None
    processes_limit: int | None = None
    disk: int = 0
    disk_limit: int | None = None
    time_left: _Number | None = None
    task_left: _Number | None = None
    cell_left: _Number | None = None
    allow_hosts: tuple[str, ...] = ()
    ceilings: dict[str, Any] = msgspec.field(default_factory=dict)
    boot: str = ""
    gpus: tuple[str, ...] = ()
    unlisted_driver: bool = False  # Whether its GPUs run on a driver that gVisor does not list.
    weaker: tuple[str, ...] = ()
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    detached: bool = False
    unlisted_hosts: str = "deny"
    outputs: str = ""
    expiring: bool = False  # Whether the end of its lifetime is near.
    checkpoints: str = "off"
    checkpoints_note: str | None = None  # Why there can be none, or why the last automatic one was left out.
    persisted: str | None = None  # The name of its store, which is not shown.

    def to_json(self) -> dict[str, Any]:
        fields = [each for each in msgspec.structs.asdict(self).items() if each[0] != "persisted"]
        return dict(fields if self.id else fields[:_POOLED_FIELDS])


class GetStatus(Request[Status], frozen=True, tag="status"):
    pass


class Kill(Request[Done], frozen=True):
    pass


class Allow(Request[AllowedHosts], frozen=True):
    host: str


class Revoke(Request[AllowedHosts], frozen=True):
    host: str
    exact: bool = False  # Remove only the rule that is written so, and leave the host's others.


class Extend(Request[Done], frozen=True):
    """Give the running cell, the task or the whole sandbox more time."""

    setting: TimeLimit
    seconds: float


class SetTimeout(Request[Done], frozen=True, tag="timeout"):
    """Give a Jupyter request that is about to arrive its own time limit.

    The limit cannot travel in that request, because any notebook could then set it.
    """

    request: _RequestId
    seconds: float


class Interrupt(Request[Done], frozen=True):
    request: _RequestId


class NewTask(Request[Done], frozen=True):
    pass


class Forwarded(Done, frozen=True):
    url: str
    browser_url: str


class ForwardPort(Request[Forwarded], frozen=True):
    """Open one of the guest's ports. If it is open already, the reply has the same addresses."""

    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    user: int  # The uid that may connect.
    network: int  # The inode of the caller's network namespace.


class UnforwardPort(Request[Done], frozen=True):
    port: int


class PortStatus(msgspec.Struct, frozen=True):
    """``ports --json`` and the panel show these fields."""

    port: int
    command: str | None  # The guest's word for what listens there. None if nothing does.
    open: bool
    refusal: str | None  # Why it may not be opened, with the remedy.


class PortList(Done, frozen=True):
    ports: list[PortStatus]


class ListPorts(Request[PortList], frozen=True):
    pass


class OpenStream(Request[Done], frozen=True):
    """After the reply, the connection leads to the guest's socket of that name."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9]{1,64}\Z")]
    logged: Annotated[str, msgspec.Meta(max_length=200)] = ""  # What it does, unless a cell's record says so.


class Question(msgspec.Struct, frozen=True):
    """Whether the held connections to one unlisted host and port may go on."""

    id: str
    host: str
    port: int
    cell: int | None
    rule: str  # What `kernel` and `always` add to allow_hosts.
    kind: str | None  # "loopback" or "private", for an address of that kind.
    seconds_left: float


class OpenQuestions(Done, frozen=True):
    questions: list[Question]  # Oldest first.


class WatchQuestions(Request[OpenQuestions], frozen=True):
    """The reply waits a few seconds for the open questions to differ from the ``known`` ones."""

    known: list[str] | None


class Answered(Done, frozen=True):
    rule: str


class AnswerQuestion(Request[Answered], frozen=True):
    """A warden treats ``always`` as ``kernel``. The caller saves the rule."""

    question: str
    choice: Choice


MAX_LABEL = 200


class TakeCheckpoint(Request[Taken], frozen=True):
    label: Annotated[str, msgspec.Meta(max_length=MAX_LABEL)] | None = None
    automatic: bool = False  # It may be dropped to make room, like those that the warden takes by itself.


class RemoveCheckpoint(Request[Done], frozen=True):
    checkpoint: str  # An id or a label.


class Rewound(Done, frozen=True):
    files: Undone
    checkpoint: Checkpoint  # If ``files`` has conflicts, nothing has changed.
    previous: Checkpoint | None = None  # A rewind to this takes the rewind back.


class Rewind(Request[Rewound], frozen=True):
    to: str | int  # A checkpoint's id or label, or the cell before which it was taken.
    force: bool = False


class Pause(Request[Taken], frozen=True):
    pass


class Resume(Request[Done], frozen=True):
    pass


class Allowance(Done, frozen=True):
    """What a sandbox may still do. No checkpoint holds this, so a resume or a fork cannot widen it."""

    policy: dict[str, Any]  # The settings that bound a fork.
    lifetime: float | None  # With what a person has added.
    time_left: float | None
    task_used: float
    rules: list[ChangeRule]
    growth: int


class GetAllowance(Request[Allowance], frozen=True):
    pass


class LogUndo(Request[Done], frozen=True, tag="undone"):
    """Record this action in the audit log. The service takes this too, for a kernel that has ended."""

    id: str
    detail: str
    action: FileAction = "undo"


ToControlSocket = (
    GetStatus
    | Kill
    | Allow
    | Revoke
    | Extend
    | SetTimeout
    | Interrupt
    | NewTask
    | ForwardPort
    | UnforwardPort
    | ListPorts
    | OpenStream
    | WatchQuestions
    | AnswerQuestion
    | LogUndo
    | GetAllowance
    | TakeCheckpoint
    | RemoveCheckpoint
    | Rewind
    | Pause
    | Resume
)
