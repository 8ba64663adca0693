"""The guard of a staged share: the project's rules, applied to the view."""

import os
from pathlib import Path

from ....undo.tree import ROOT
from ..guards.authored import Authored
from ..guards.base import HIDDEN, Refusal
from ..guards.databases import Databases
from ..guards.notebooks import Notebooks
from ..guards.project import ProjectGuard
from ..guards.project_lock import ProjectLock
from ..guards.rules import AUTHORABLE, Rules
from ..guards.survey import Survey
from ..tree import Inode, Share
from .share import Staged


def authored_in(staged: Staged, rules: Rules) -> Authored:
    """The kernel could have staged such a file only if it had made it."""
    authored = Authored(None)
    for path, state in staged.files.walk(ROOT):
        try:
            if state.is_file and rules.protecting(path, False) in AUTHORABLE:
                authored.add(os.lstat(path, dir_fd=staged.view.top))
        except PermissionError:  # It is in a closed folder, and stays read-only.
            continue
    return authored


class StagedGuard(ProjectGuard):
    """It locks no database of the project's and marks no notebook, as the project does not change."""

    def __init__(self, share: Share, rules: Rules, survey: Survey, authored: Authored, state: Path) -> None:
        assert share.staged
        self._base = share.staged.part.base
        lock = ProjectLock(os.open(share.staged.layer.folder, os.O_PATH), state)
        super().__init__(share, rules, survey, authored, lock, Notebooks(share.path, None))
        self._databases = Databases(share.staged.view.top)

    def read(self, path: str, inode: Inode) -> None:
        super().read(path, inode)
        frozen = self._base and self._base.frozen.get(path)
        if frozen and frozen.inode and (rule := self._rules.hidden_inodes.get(frozen.inode)):
            raise Refusal(rule, HIDDEN)  # It is a copy of a hidden file's other name.

    def _has_only_writable_names(self, status: os.stat_result) -> bool:
        """The copy that is changed has no others."""
        return True
