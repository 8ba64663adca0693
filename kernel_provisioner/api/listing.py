"""``Sandbox.list``. It stands in base classes, where its name hides the built-in from no annotation."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from .. import records
from ..client.state import state_home
from ..control import pausing, sandboxes
from ..errors import SandboxError
from ..protocol.launch import MAX_LABEL, MAX_LABELS
from .results import SandboxInfo

Labels = Mapping[str, str] | None
_Found = list[SandboxInfo]


def checked_labels(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise TypeError(f"labels must map names to values, and is a {type(labels).__name__}.")
    if len(labels) > MAX_LABELS:
        raise ValueError(f"labels can have up to {MAX_LABELS} entries.")
    for name, value in labels.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"labels: each name and value must be a str, unlike {name!r}: {value!r}.")
        if not name or max(len(name), len(value)) > MAX_LABEL:
            raise ValueError(f"labels: a name has 1 to {MAX_LABEL} characters, and a value up to as many.")
    return dict(labels)


def _listed(labels: dict[str, str]) -> _Found:
    """Only the wardens that match are asked, so that one which has stalled fails no other's listing."""
    state, silent = state_home(), list[SandboxError]()
    ids = {id for id, record in records.read_all(state).items() if labels.items() <= record.labels.items()}
    running = sandboxes.running(state, "", silent.append, among=ids)
    found = {each.id: each.status for each in pausing.with_paused(running, state)}
    if silent:  # To leave it out would say that it has ended.
        raise silent[0]
    return [
        SandboxInfo(id, each.state, each.labels, Path(each.project) if each.project else None, each.detached)
        for id, each in sorted(found.items(), key=lambda item: item[1].started)
        if id in ids and each.state != "ended"
    ]


class Listing:
    @staticmethod
    def list(labels: Labels = None) -> _Found:
        """This user's sandboxes, running or paused, oldest first: those that have all of ``labels``."""
        return _listed(checked_labels(labels))


class AsyncListing:
    @staticmethod
    async def list(labels: Labels = None) -> _Found:
        """This user's sandboxes, running or paused, oldest first: those that have all of ``labels``."""
        return await asyncio.to_thread(_listed, checked_labels(labels))
