"""Between clients and the machine's service, and between the service's own processes."""

from functools import cache
from typing import Annotated, Literal

from msgspec import Meta

from ..policy.admin import AdminSettings
from .base import Command, Done, Event, Request
from .control import LogUndo
from .launch import VERSION, ToSupervisor
from .worker import Lines


@cache
def version() -> str:
    from importlib import metadata  # It is slow to load, and only the service's clients need it.

    return f"{metadata.version('jupyter-sandbox')} (protocol {VERSION})"


class Hello(Request[Done], frozen=True):
    """A client's first request. Every release understands it, and refuses another version."""

    version: str


class ServiceSettings(Done, frozen=True):
    settings: AdminSettings


class GetAdminSettings(Request[ServiceSettings], frozen=True):
    pass


class StateFolder(Done, frozen=True):
    fds: list[int]


class OpenStateFolder(Request[StateFolder], frozen=True):
    pass


class CollectGarbage(Request[Lines], frozen=True):
    images: bool


class EndPaused(Request[Done], frozen=True):
    """End a paused kernel that has no warden."""

    id: str
    reason: Literal["shutdown", "killed", "lifetime"]


class Connected(Event, frozen=True):
    """Root passes a client's connection, unread, to that user's supervisor."""

    fds: list[int]


class StartWorker(Command, frozen=True):
    """The only command that root takes. The worker serves the descriptor, within the named cgroup."""

    cgroup: Annotated[str, Meta(pattern=r"\A([0-9a-f]{16})?\Z")]
    fds: Annotated[list[int], Meta(min_length=1, max_length=1)]


class Launched(Event, frozen=True):
    isolation: str | None  # None if the start failed.
    seconds: float


class Refused(Event, frozen=True):
    reason: str


class LogWritten(Event, frozen=True):
    uid: int
    kernel_id: str


FromClient = ToSupervisor | Hello | GetAdminSettings | OpenStateFolder | CollectGarbage | LogUndo | EndPaused
ToReporter = Launched | Refused | LogWritten
