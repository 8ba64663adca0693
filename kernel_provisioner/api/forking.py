"""What a fork is launched with: its parent's settings, and one of its parent's checkpoints."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from .. import records
from ..control import checkpoints, sandboxes
from ..errors import Code, SandboxError
from ..protocol.checkpoints import Origin
from ..storage import paused


class Plan(NamedTuple):
    record: records.Record
    origin: Origin


def plan(state: Path, parent: str, point: str | int | None, labels: dict[str, str]) -> Plan:
    """Without a ``point``, this takes a checkpoint, unless the parent is paused in one. It blocks."""
    if not (record := records.read(state, parent)):
        raise SandboxError(f"The sandbox {parent} has ended, so it cannot be forked.", code=Code.NOT_FOUND)
    source = paused.read(state, parent) or sandboxes.get(parent, state)
    if point is not None:
        checkpoint = checkpoints.index(state, parent).find(point).checkpoint.id
    elif isinstance(source, paused.Mark):
        checkpoint = source.checkpoint
    else:
        checkpoint = checkpoints.take(source, automatic=True).id
    mode = source.status.project_mode
    # A project that the parent cannot change needs no layer, and the fork must not gain one to apply.
    settings = record.settings | {"project_mode": "staged" if mode == "rw" else mode}
    own = msgspec.structs.replace(record, settings=settings, labels=labels, key=None, restarts=0)
    return Plan(own, Origin(parent, checkpoint))
