"""What is different for a warden whose kernel outlives its clients."""

import logging

from ..errors import SandboxError
from ..protocol import launch
from ..protocol.worker import Forget
from ..system.logs import ignoring
from .context import Context
from .lifecycle import Released
from .worker import Workers

_log = logging.getLogger(__name__)


def hear(context: Context, message: launch.Detach | launch.Connected) -> None:
    if isinstance(message, launch.Connected):
        context.recorder.record("sandbox", {"event": "connect", "pid": message.pid})
    else:
        context.detached = True
        context.recorder.record("sandbox", {"event": "detach"})
        leave_if_ended(context)


def leave_if_ended(context: Context) -> None:
    """An expired sandbox stays to tell its owner why. A detached one has no owner who would release it."""
    if context.detached and (ending := context.lifecycle.ending) and ending.stays:
        context.feed(Released(ending))


def forget(workers: Workers, context: Context | None) -> None:
    """The supervisor would have done this. A client that still holds the kernel keeps it for a restart."""
    with ignoring(_log, "remove the kernel's record", SandboxError):
        if context:
            workers.run(Forget(context.claim.id))
