"""A store's index: its checkpoints, which cell each comes before, and which automatic one goes next."""

from pathlib import Path

import msgspec
from msgspec import Struct

from ..errors import Code, SandboxError
from ..protocol.checkpoints import Checkpoint
from ..system.paths import checked_name

FORMAT = 1
INDEX = "index"


class Listed(Struct):
    checkpoint: Checkpoint
    digest: str  # Of its manifest.
    taken_back: list[tuple[int, int]]  # As in ``Index``, when it was taken.


class Index(Struct):
    format: int = FORMAT
    listed: list[Listed] = []  # Oldest first.
    before: dict[int, str] = {}  # By cell: the checkpoint whose state the kernel had as that cell began.
    taken_back: list[tuple[int, int]] = []  # The first and last of each run of cells that a rewind took back.
    latest: str | None = None  # The checkpoint that was last taken or restored.
    paused: str | None = None  # The checkpoint that the kernel waits in.

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [each.checkpoint for each in self.listed]

    def get(self, id: str | None) -> Listed | None:
        return next((each for each in self.listed if each.checkpoint.id == id), None)

    def find(self, wanted: str | int) -> Listed:
        """By id, by label or by the number of the cell that it comes before. The newest label wins."""
        if isinstance(wanted, str):
            labelled = [each for each in self.listed if each.checkpoint.label == wanted]
            if found := self.get(wanted) or (labelled[-1] if labelled else None):
                return found
            text = f"This kernel has no checkpoint {wanted!r}. An automatic one is dropped to make room."
        elif found := self.get(self.before.get(wanted)):
            return found
        else:
            earlier = [cell for cell in self.before if cell < wanted]
            nearest = f" The nearest is from before cell {max(earlier)}." if earlier else ""
            text = f"There is no checkpoint from just before cell {wanted}.{nearest}"
        raise SandboxError(text, code=Code.NOT_FOUND)

    def arrive(self, id: str | None, cell: int) -> None:
        """After ``cell``, the kernel has the state of that checkpoint. None is a newly started kernel."""
        self.before.pop(cell + 1, None)
        self.paused = None
        if listed := self.get(id):
            last = listed.checkpoint.cell
            self.before[cell + 1] = self.latest = listed.checkpoint.id
            self.taken_back = listed.taken_back + ([(last + 1, cell)] if cell > last else [])

    def move_label(self, label: str, to: str | None) -> None:
        for each in self.listed:
            point = each.checkpoint
            if point.id == to or (point.automatic and point.label == label):
                each.checkpoint = msgspec.structs.replace(point, label=label if point.id == to else None)

    def remove(self, id: str) -> None:
        self.listed = [each for each in self.listed if each.checkpoint.id != id]
        self.before = {cell: each for cell, each in self.before.items() if each != id}

    def least_missed(self, now: float, spared: set[str | None]) -> str | None:
        """The automatic checkpoint that leaves the smallest gap for its age. So old ones get sparse."""
        points, gaps = self.checkpoints, {}
        for number, each in enumerate(points[:-1]):
            if each.automatic and each.id not in spared:
                gap = points[number + 1].time - points[max(0, number - 1)].time
                gaps[each.id] = (not number, gap / max(1.0, now - each.time))  # The oldest goes last.
        return min(gaps, key=gaps.__getitem__, default=None)


def store_folder(state: Path, kernel_id: str) -> Path:
    return state / "checkpoints" / checked_name(kernel_id)


def read_index(folder: Path) -> Index:
    """A kernel with no checkpoints has an empty one."""
    try:
        fields = msgspec.json.decode((folder / INDEX).read_bytes(), type=dict)
        if fields.get("format") != FORMAT:
            raise SandboxError(f"Another release of jupyter-sandbox wrote the checkpoints in {folder}.")
        return msgspec.convert(fields, Index, str_keys=True)
    except FileNotFoundError:
        return Index()
    except (OSError, msgspec.DecodeError) as error:
        raise SandboxError(f"{folder / INDEX} cannot be read: {error}. Remove {folder}.") from None
