"""Checkpoints as the Python API shows them."""

from typing import Any

from ..errors import SandboxError
from ..protocol import checkpoints as messages
from ..protocol.control import Rewound
from .results import Change, Checkpoint, UndoResult


def shown(point: messages.Checkpoint) -> Checkpoint:
    return Checkpoint(point.id, point.cell, point.label, point.size, point.time, point.automatic)


def wanted(to: object, name: str = "to") -> str | int:
    if isinstance(to, Checkpoint):
        return to.id
    if isinstance(to, str) or (isinstance(to, int) and not isinstance(to, bool) and 0 < to < 1 << 53):
        return to
    raise SandboxError(f"`{name}` must be a Checkpoint, its id or label, or a cell's number, not {to!r}.")


def result_of(rewound: Rewound) -> UndoResult:
    def change(each: dict[str, Any]) -> Change:
        moved = each["moved_from"], each["moved_to"]
        return Change(each["path"], each["kind"], tuple(each["cells"]), *moved, each["unrestorable"], "")

    files = rewound.files
    return UndoResult([*map(change, files.restored)], [*map(change, files.left)], files.warnings)
