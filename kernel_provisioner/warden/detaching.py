"""What is different for a kernel that outlives its clients, because it is detached or paused.

A paused kernel has a *mark* on disk, from the moment that its checkpoint is safe until it has a guest again.
A warden stays with a paused kernel only for its owner's sake.
"""

import logging
import time

import msgspec

from ..errors import SandboxError
from ..protocol import launch
from ..protocol.checkpoints import Checkpoint
from ..protocol.control import Status
from ..protocol.worker import Forget
from ..storage import paused
from ..system.logs import ignoring
from . import allowance
from .context import Context
from .lifecycle import PAUSED, Ending, Released, State
from .worker import Workers

_log = logging.getLogger(__name__)


def hear(context: Context, message: launch.Detach | launch.Connected) -> None:
    if isinstance(message, launch.Connected):
        context.recorder.record("sandbox", {"event": "connect", "pid": message.pid})
    else:
        context.detached = True
        context.recorder.record("sandbox", {"event": "detach"})
        leave_if_unneeded(context)


def leave_if_unneeded(context: Context) -> None:
    """A paused or expired sandbox stays for its owner. A detached one has none, who would release it."""
    ending = context.lifecycle.ending
    if context.detached and ending and ending.stays:
        context.feed(Released(ending))
    elif context.detached and context.lifecycle.state is State.PAUSED:
        context.feed(Released(PAUSED))


def mark(context: Context, status: Status, checkpoint: Checkpoint) -> None:
    about = checkpoint.id, status, time.time(), allowance.of(context)
    paused.write(context.state, context.claim.id, paused.Mark(paused.FORMAT, *about))


def update_mark(context: Context) -> None:
    """After a person has given a paused sandbox more time."""
    if old := paused.read(context.state, context.claim.id):
        new = msgspec.structs.replace(old, time=time.time(), allowance=allowance.of(context))
        paused.write(context.state, context.claim.id, new)


def ending_for(context: Context | None, reason: str, why: str) -> Ending:
    """For a sandbox that its supervisor lets go. Only a close or a restart gives up a pause."""
    if context and reason == "shutdown":
        paused.remove(context.state, context.claim.id)
    is_paused = context and context.lifecycle.state is State.PAUSED and reason != "shutdown"
    return PAUSED if is_paused else Ending.lost(reason, why)


def at_end(context: Context, ending: Ending) -> None:
    if ending.reason in ("killed", "lifetime"):
        paused.remove(context.state, context.claim.id)


def forget(workers: Workers, context: Context | None) -> None:
    """The supervisor would have done this. A client that still holds the kernel keeps it for a restart."""
    with ignoring(_log, "remove the kernel's record", SandboxError):
        if context:
            workers.run(Forget(context.claim.id))
