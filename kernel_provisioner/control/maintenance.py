"""Building snapshots ahead of time, and removing what is stale."""

import os
import sys
from pathlib import Path

from ..backends import choice
from ..client import service
from ..client.settings import resolve
from ..client.state import state_home
from ..policy import Policy
from ..protocol.launch import Order
from ..protocol.service import CollectGarbage
from ..protocol.worker import DropUnused
from ..runtimes.download import Progress
from ..supervisor import cleanup
from ..warden.worker import LocalWorkers, plan


def prepare(
    policy: Policy,
    python: str = sys.executable,
    state: Path | None = None,
    progress: Progress | None = None,
    memory_is_default: bool = False,
) -> str:
    """Build, in this process, the snapshot that kernels with ``policy`` restore. Returns their isolation."""
    state = state or state_home()
    order = Order.of(policy, python, os.environ, memory_is_default)
    image, shape, _ = plan(order, state)
    return choice.prepare(
        order.isolation, state, image, shape, progress, order.gpus, order.unlisted_driver
    ).name


def collect_garbage(images: bool) -> list[str]:
    """Returns a line for each thing removed. With ``images``, recently used Docker images go too."""
    if service.socket_path():
        return service.call(CollectGarbage(images)).lines
    state, retention = state_home(), resolve(Path("/")).policy.audit_retention
    removed = [f"paused kernel {each}" for each in cleanup.expire_paused(state, LocalWorkers(state))]
    removed += [*cleanup.collect(state), *LocalWorkers(state).run(DropUnused(images)).lines]
    return [*removed, *(f"audit log {kernel_id}" for kernel_id in cleanup.expire(state, retention))]
