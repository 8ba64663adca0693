"""Has the project's guards judge an apply before any of it is made, on a layer that is then thrown away."""

import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from ....errors import Code, SandboxError
from ....policy import Policy
from ....protocol import gates
from ....staged import Layer
from ....staged.changes import shown_path
from ....staged.part import Part
from ....staged.versions import Version
from ....system.paths import remove_tree
from ....undo.tree import State, Tree, ancestors
from ..beneath import status_at
from ..claim import open_shares
from ..contents import checked_mode
from ..guards import git
from ..guards.base import Refusal, quoted
from ..guards.project import ProjectGuard
from ..tree import Share

_REFUSALS_NAMED = 10


class Operation(NamedTuple):
    """A removal if there is no ``after``. Otherwise a new name, a new file at a name, or a folder's mode."""

    path: str
    was: State | None
    after: State | None


class Trial:
    def __init__(self, layer: Layer, protect: Sequence[str], hide: Sequence[str]) -> None:
        about, self._layer = layer.about(), Layer(layer.folder / "trial", layer.id)
        remove_tree(self._layer.state)
        shares = {
            root.name: gates.Share(
                root.path,
                root.path,
                "mount" if root.is_mount else "project",
                True,
                protect=root.protect,
                read_only=root.read_only,
            )
            for root in about.roots
            if os.path.isdir(root.path)
        }
        policy = Policy(protect=(*about.protect, *protect), hide=(*about.hide, *hide))
        folders = list(about.environments), str(layer.applies()), str(layer.state)
        claim = gates.ClaimFiles(layer.id, policy, shares, *folders, growth=0)
        self._shares = {share.name: share for share in open_shares(claim, lambda note: None, self._layer)}

    def close(self) -> None:
        for share in self._shares.values():
            assert share.staged
            self._guard(share).close()
            share.staged.close()
            os.close(share.fd)
        remove_tree(self._layer.state)

    def run(self, plans: list[tuple[Part, Tree, list[Operation]]]) -> None:
        """Raise if the rules refuse any operation."""
        refusals: dict[str, str] = {}
        for part, files, operations in plans:
            share = self._shares[part.name]
            with share.guard.turn():
                for each in operations:
                    try:
                        self._judge(share, files, each)
                    except Refusal as refusal:
                        reason = f"{refusal.reason} (rule {quoted(refusal.rule)})"
                        refusals.setdefault(shown_path(part, each.path), reason)
                    _pretend(share, each)
        if refusals:
            lines = [f"{quoted(path)} {reason}" for path, reason in sorted(refusals.items())]
            if len(lines) > _REFUSALS_NAMED:
                lines[_REFUSALS_NAMED:] = [f"and {len(lines) - _REFUSALS_NAMED:,} more"]
            raise SandboxError(
                "Nothing was applied, because the project's rules refuse this:\n  "
                + "\n  ".join(lines)
                + "\nName the other paths to apply only those.",
                code=Code.REFUSED,
            )

    def may_share_contents(self, part: Part, path: str) -> bool:
        return self._guard(self._shares[part.name]).may_share_contents(path)

    def remember_authored(self, part: Part, paths: list[str]) -> None:
        """What this kernel has put in the project, it may change there again."""
        guard = self._guard(share := self._shares[part.name])
        for path in paths:
            if (status := status_at(share.fd, path)) and stat.S_ISREG(status.st_mode):
                guard.authored(path, status)
        guard.end_cell()

    def _guard(self, share: Share) -> ProjectGuard:
        assert isinstance(share.guard, ProjectGuard)
        return share.guard

    def _judge(self, share: Share, files: Tree, operation: Operation) -> None:
        (path, was, after), guard = operation, self._guard(share)
        status = status_at(share.fd, path) if was else None
        above = path.rpartition("/")[0]
        if (folder := status_at(share.fd, above)) and stat.S_ISDIR(folder.st_mode):
            is_ours = folder.st_uid == os.geteuid()
            if not is_ours and not os.access(above or ".", os.W_OK, dir_fd=share.fd):
                raise Refusal("permissions", "is in a folder that you may not change")
        if after is None:
            if status:
                guard.remove(path, status)
        elif after.target:
            guard.symlink(path, after.target)
        elif after.is_file:
            with files.reading(path, after) as fd:
                guard.put(path, status, os.pread(fd, git.MAX_CONFIG + 1, 0))
        else:
            guard.alter(path, status) if status else guard.create(path, stat.S_IFMT(after.mode))
            guard.set_mode(stat.S_IFDIR, checked_mode(after.mode, stat.S_IFDIR))


def _pretend(share: Share, operation: Operation) -> None:
    """Make the change in the throwaway layer, where a file needs no contents."""
    (path, was, after), staged = operation, share.staged
    assert staged
    if after is None:
        assert was
        staged.part.taken[path] = Version.of(was)
        return
    for each in [*reversed([*ancestors(path)]), *[path] * after.is_folder][1:]:
        if staged.files.state(each) is None:
            with staged.files.at(each) as (folder, name):
                os.mkdir(name, dir_fd=folder)
    with staged.files.at(path) as (folder, name):
        if after.target:
            os.symlink(after.target, name, dir_fd=folder)
        elif after.is_file:
            os.mknod(name, dir_fd=folder)
