"""Which backend a sandbox gets.

``auto`` means a microVM where one really boots, and never waits to find out or for a disk to be built.
Until both are done it gives gVisor, *provisionally*, and somebody should call ``prepare_microvm``.
With a GPU it means gVisor. It never means a container.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import SandboxError
from ..images import disk
from ..images.host import Image
from ..runtimes.download import Progress
from ..system.logs import ignoring
from . import snapshots
from .base import Backend, Shape
from .container import Container
from .firecracker import Firecracker, known_obstacle, refusal, run_trial
from .gvisor import GpuGvisor, Gvisor

_PROVISIONAL = (
    "This kernel is isolated by gVisor, while a microVM is tried and its disk is built in the background. "
    'If that works, new kernels get one. To wait for it, put `isolation = "microvm"` in '
    "~/.jupyter/sandbox.toml."
)

_log = logging.getLogger(__name__)

_NO_GPU = {
    "microvm": "a microVM, to which Firecracker can pass no device",
    "container": "a container, which is given no device",
}
_FAILURE = "failure"  # Beside a snapshot's builds: why the last one in the background failed.
_RETRY = 3600.0  # Seconds after which that is tried again.

Gpus = int | str | Sequence[str]


class Choice(NamedTuple):
    backend: Backend
    note: str | None = None  # For the first cell.
    provisional: bool = False


def choose(
    isolation: str, state: Path, image: Image, shape: Shape, gpus: Gpus = 0, allow_unlisted: bool = False
) -> Choice:
    """The backend for an ``isolation`` setting."""
    if gpus and isolation in _NO_GPU:
        raise SandboxError(
            f"This kernel's settings ask for a GPU and for {_NO_GPU[isolation]}. Only gVisor can share one: "
            'set isolation = "gvisor", or remove `gpus`. `jupyter sandbox policy` shows where each is set.'
        )
    if gpus:
        return Choice(GpuGvisor(state, gpus, allow_unlisted=allow_unlisted))
    if isolation == "container":
        return Choice(Container())
    if isolation == "gvisor":
        return Choice(Gvisor(state))
    if isolation == "microvm":
        if obstacle := run_trial(state):
            raise SandboxError(f"This kernel's settings ask for a microVM, and none can run here. {obstacle}")
        return Choice(Firecracker(state))
    if isolation != "auto":
        raise SandboxError(f'isolation = "{isolation}" is not supported by this version of jupyter-sandbox.')

    known, obstacle = known_obstacle(state)
    if obstacle:
        why = refusal(state)
        return Choice(
            Gvisor(state), why and f"This kernel is isolated by gVisor, and not by a microVM. {why}"
        )
    microvm = Firecracker(state)
    home = snapshots.home_of(microvm, image, shape, state)
    if known and snapshots.is_ready(home):
        return Choice(microvm)
    try:
        gvisor = Gvisor(state)
    except SandboxError:
        if run_trial(state):
            raise
        return Choice(microvm)  # With no gVisor to start on, a wait is better than a refusal.
    with suppress(OSError):
        if time.time() - (home / _FAILURE).stat().st_mtime < _RETRY:
            why = (home / _FAILURE).read_text()
            note = f"This kernel is isolated by gVisor, since its microVM could not be built. {why}"
            return Choice(gvisor, note)
    return Choice(gvisor, _PROVISIONAL, provisional=True)


def prepare(
    isolation: str,
    state: Path,
    image: Image,
    shape: Shape,
    progress: Progress | None,
    gpus: Gpus = 0,
    allow_unlisted: bool = False,
) -> Backend:
    """Build now what kernels of an ``isolation`` setting will restore, and return their backend."""
    if gpus or isolation in ("gvisor", "container") or run_trial(state):
        backend = choose(isolation, state, image, shape, gpus, allow_unlisted).backend
        snapshots.ensure(backend, image, shape, state).close()
        return backend
    microvm = Firecracker(state, progress)
    if snapshots.is_ready(snapshots.home_of(microvm, image, shape, state)):
        with closing(snapshots.ensure(microvm, image, shape, state)) as snapshot:
            # A start has no time to look at every file of the environment. This has.
            if not disk.holds(snapshot.folder, disk.plan(image, shape.programs)):
                snapshot.discard()
    snapshots.ensure(microvm, image, shape, state).close()
    return microvm


def prepare_microvm(state: Path, image: Image, shape: Shape) -> None:
    """Do what ``auto`` does not wait for. The outcome is remembered, for ``choose`` to act on."""
    if run_trial(state):
        return
    microvm = Firecracker(state)
    try:
        snapshots.ensure(microvm, image, shape, state).close()
    except (SandboxError, OSError) as error:
        with ignoring(_log, "save why the microVM was not built", OSError):
            (snapshots.home_of(microvm, image, shape, state) / _FAILURE).write_text(str(error))
