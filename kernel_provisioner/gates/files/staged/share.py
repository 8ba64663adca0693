"""What a staged share has besides the folder that it lies over."""

import os
from dataclasses import dataclass
from pathlib import Path

from ....errors import SandboxError
from ....protocol.gates import ClaimFiles
from ....staged import About, Layer, Root
from ....staged.layer import VERSION
from ....staged.part import Part
from ....undo import mount_store
from ....undo.tree import Tree
from .view import View


@dataclass(eq=False)
class Staged:
    layer: Layer
    part: Part
    files: Tree
    view: View
    is_mount: bool

    @classmethod
    def open(cls, layer: Layer, root: Root, project: int) -> "Staged":
        part = layer.part(root)
        part.catch_up()
        if base := part.base:
            base.catch_up()
        view = View(
            part.files, part.taken, project, base.files if base else None, base.frozen if base else ()
        )
        return cls(layer, part, part.open(), view, root.is_mount)

    def close(self) -> None:
        self.view.close()
        self.files.close()

    def store(self) -> Path:
        """Where undo keeps the history of the part's files."""
        return mount_store(self.layer.cells(), self.files.path) if self.is_mount else self.layer.cells()


def provide(layer: Layer, claim: ClaimFiles) -> dict[str, Root]:
    """Make a layer ready for a claim. Returns what it stages, by the names of the shares."""
    roots = {
        name: Root(os.path.realpath(each.path), each.area == "mount", each.protect, each.read_only)
        for name, each in claim.shares.items()
        if each.writable and each.area != "scratch"
    }
    for root in roots.values():
        if not os.path.isdir(root.path):
            raise SandboxError(
                f"changes to the mount {root.path} cannot be staged, because it is not a folder. Mount its "
                "folder, or take away its :rw."
            )
    policy = claim.policy
    layer.provide(About(VERSION, (*roots.values(),), policy.protect, policy.hide, (*claim.environments,)))
    layer.drop_earlier_cells()
    return roots
