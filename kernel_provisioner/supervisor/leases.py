"""Who has a kernel, and for how long it stays. No I/O.

Each client begins as the *owner* of a new lease, and may exchange that for another by joining it.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..ipc.link import Link
from ..protocol import launch
from ..system.processes import Process
from .admission import Reservation


@dataclass(eq=False)
class Client:
    link: Link[Any]
    lease: "Lease"
    owns: bool = True
    refusal: str | None = None  # Why it may not launch, if it may not.
    process: Process | None = None  # A fork may keep the connection open after this client's death.


@dataclass(eq=False)
class Lease:
    scratch: Path
    clients: set[Client] = field(default_factory=set)
    warden: "Warden | None" = None
    launching: launch.Launch | None = None
    asked: float = 0  # When that launch arrived.
    attempts: int = 0
    isolation: str | None = None  # What its last sandbox had.
    kernel_id: str | None = None  # It is set once a sandbox has started.
    claimed_id: str | None = None  # The same, from the moment of the launch.
    ceilings: dict[str, Any] = field(default_factory=dict)
    detached: bool = False
    over: bool = False  # It goes as soon as its warden has, whoever is still connected.

    @property
    def is_finished(self) -> bool:
        """A detached sandbox that has ended stays while a client is there, which may restart it."""
        return not (self.warden or self.launching) and (self.over or not self.clients)

    def tell(self, event: launch.ToClient) -> None:
        for client in self.clients:
            client.link.tell(event)


@dataclass(eq=False)
class Warden:
    process: Process
    link: Link[launch.FromWarden]
    folder: Path
    order: launch.Order
    pooled: bool
    reservation: Reservation | None = None
    ready: bool = False
    lease: Lease | None = None
    kernel_id: str | None = None
    deadline: float | None = None  # When it will be killed, once it has been told to go.

    def hold(self, reservation: Reservation | None) -> None:
        if self.reservation:
            self.reservation()
        self.reservation = reservation
