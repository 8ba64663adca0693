"""What every backend offers. The contract suite in tests/contract holds each one to it."""

import enum
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ..images.host import Image
from ..protocol.agent import MachineSetup
from ..protocol.gates import AttachFiles, Share

_COLD = "cold"  # In a snapshot's folder: why it holds no saved guest.


class Port(enum.IntEnum):
    """What the guest may dial. guest/machine.py has the same numbers."""

    SHELL = 1001
    CONTROL = 1002
    STDIN = 1003
    IOPUB = 1004
    FILES = 1005
    NETWORK = 1006
    FORWARD = 1007

    def path(self, folder: Path) -> Path:
        """The socket behind this port, for the sandbox whose folder is ``folder``."""
        return folder / "ports" / f"host_{self.value}"


@dataclass(frozen=True)
class Shape:
    """All that a snapshot fixes besides its image. It holds nothing of a project and no secret."""

    cpus: int
    memory: int | None
    preload: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # Variables that are read as Python starts.
    programs: tuple[str, ...] = ()
    microvm_memory: int | None = None  # What a microVM has in place of `memory`, where that is less.


class Machine(ABC):
    """A restored sandbox. It dies with the process that restored it."""

    pid: int
    """A child of this process, which exits when the sandbox has died. All of the sandbox descends from it."""

    monitor: socket.socket | None = None
    """The connection to the exec monitor, which watches the guest's commands from the host.

    Where there is none the agent reports commands and scratch writes, and they are logged as the guest's.
    """

    balloon: socket.socket | None = None
    """Where the host must take freed memory back itself: each packet is the guest's free MiB, as text."""

    @abstractmethod
    def files(self) -> AttachFiles:
        """The request that attaches the files gate. The caller closes its descriptor. Call this first."""

    @abstractmethod
    def connect(self) -> socket.socket:
        """The control stream to the agent. It may block until the restore has finished."""

    @abstractmethod
    def attach_scratch(
        self, folder: Path, limit: int | None, without: Collection[str]
    ) -> tuple[list[Share], MachineSetup]:
        """Give the guest the scratch space kept in ``folder``, which is empty unless this is a restart.

        The guest's folders in ``without`` persist, and come from the files gate instead.
        Returns what the files gate must serve for it, and what the guest needs to mount it.
        """

    def descriptors(self) -> list[int]:
        """Those that ``save`` needs."""
        return []

    def save(self, folder: Path) -> None:
        """Write the frozen guest into ``folder``. It lives on, also if this fails.

        A forked child calls this, and may be killed at any time.
        """
        raise NotImplementedError

    def reconnect(self) -> socket.socket:
        """A new control stream, after any attempt to save, if the backend's ``save_cuts_control``."""
        raise NotImplementedError

    def release(self) -> None:
        """Let a guest that comes from a checkpoint start. Its files are in place, and ``connect`` follows."""
        raise NotImplementedError

    @abstractmethod
    def kill(self) -> None:
        """Begin to destroy the sandbox, without waiting. ``pid`` exits once nothing of it runs."""

    @abstractmethod
    def diagnosis(self) -> str:
        """The runtime's last output, for an error message."""


class Backend(ABC):
    name: ClassVar[str]
    """The value of the ``isolation`` setting."""

    title: ClassVar[str]
    """The name in a sentence."""

    patience: float = 60.0
    """Seconds that a healthy guest may take over a step of its start, on a loaded machine."""

    caveat: str | None = None
    """Why this isolation is weaker than the others, if it is."""

    saves: ClassVar[bool] = True
    """Whether it has snapshots at all."""

    fixes_memory: ClassVar[bool] = True
    """Whether a saved guest has a size, and so cannot be restored under another ``memory`` limit."""

    search_paths: ClassVar[Mapping[str, str]] = {}
    """Folders of the backend's own, to put first in the kernel's variables of these names."""

    gpus: tuple[str, ...] = ()

    unlisted_driver: bool = False
    """Whether the GPUs' driver is one that the runtime is not tested with. ``caveat`` then says so."""

    why_unsaved: ClassVar[str | None] = None
    """Why its sandboxes can have no checkpoints, if they cannot."""

    save_cuts_control: ClassVar[bool] = False
    """Whether the control stream has to be made anew after a save."""

    def describe(self) -> str:
        """What a kernel is "isolated by"."""
        return self.title

    @staticmethod
    def mark_cold(snapshot: Path, why: str) -> None:
        """For a ``build`` that saves no guest. ``restore`` must then boot one, which its caller warms."""
        (snapshot / _COLD).write_text(why)

    @staticmethod
    def why_cold(snapshot: Path) -> str | None:
        return (snapshot / _COLD).read_text() if (snapshot / _COLD).exists() else None

    @abstractmethod
    def identity(self, image: Image, shape: Shape) -> object:
        """JSON that changes whenever a snapshot would have to, beyond the image, the agent and the CPU."""

    def lower_memory(self, shape: Shape) -> int | None:
        """The limit that its sandboxes have in place of ``shape.memory``, if any."""
        return None

    def sources(self, shape: Shape) -> list[str]:
        """The host's files that a snapshot depends on, besides those that its kernel has loaded."""
        return []

    @abstractmethod
    def build(
        self, image: Image, shape: Shape, snapshot: Path, warm: Callable[[socket.socket], None]
    ) -> None:
        """Boot, call ``warm`` with the control stream, and then save the guest in the folder ``snapshot``."""

    @abstractmethod
    def restore(
        self, image: Image, shape: Shape, snapshot: Path, folder: Path, enter: Callable[[], None]
    ) -> Machine:
        """Begin a restore. ``folder`` is the sandbox's own, and all ports but FILES listen in it already.

        The first process that the backend forks calls ``enter``, which puts it under the sandbox's limits.
        """

    def restore_checkpoint(
        self,
        image: Image,
        shape: Shape,
        snapshot: Path,
        checkpoint: Path,
        folder: Path,
        enter: Callable[[], None],
    ) -> Machine:
        """As ``restore``, from what ``Machine.save`` wrote. Nothing runs until ``Machine.release``."""
        raise NotImplementedError
