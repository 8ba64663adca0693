"""The guards of shares that the guest may only read."""

import os
from typing import NoReturn

from ....system.symlinks import join, relative
from ..tree import Inode, Share
from .base import HIDDEN, PROTECTED, Guard, Refusal
from .patterns import CACHE_TOKENS
from .rules import Rules
from .survey import Survey


class ReadOnlyGuard(Guard):
    def __init__(self, rule: str) -> None:
        self._rule = rule

    def _refuse(self) -> NoReturn:
        raise Refusal(self._rule, PROTECTED)

    def create(self, path: str, kind: int) -> None:
        self._refuse()

    def symlink(self, path: str, target: str) -> None:
        self._refuse()

    def link(self, old: str, new: str, status: os.stat_result) -> None:
        self._refuse()

    def remove(self, path: str, status: os.stat_result) -> None:
        self._refuse()

    def rename(self, old: str, new: str, status: os.stat_result, replaced: os.stat_result | None) -> None:
        self._refuse()

    def alter(self, path: str, status: os.stat_result) -> None:
        self._refuse()

    def write(self, path: str, status: os.stat_result, offset: int, data: memoryview | None) -> None:
        self._refuse()


class MountGuard(ReadOnlyGuard):
    """Hides files by name only, because a mount may be a data set that is too large to survey."""

    def __init__(self, share: Share, rules: Rules, projects: list[Share], is_cache: bool) -> None:
        super().__init__("mounts")
        self._share = share
        self._rules = rules
        self._projects = [each for each in projects if relative(each.path, share.path) is not None]
        self._is_cache = is_cache

    def hiding(self, path: str, is_folder: bool) -> str | None:
        if self._is_cache and not is_folder and (rule := CACHE_TOKENS.match(path.rpartition("/")[2], False)):
            return rule
        if found := self._in_a_project(path):
            return found[0].guard.hiding(found[1], is_folder)
        return self._rules.hiding(path, is_folder)

    def read(self, path: str, inode: Inode) -> None:
        if found := self._in_a_project(path):
            found[0].guard.read(found[1], inode)

    def _in_a_project(self, path: str) -> tuple[Share, str] | None:
        for project in self._projects:
            if inside := relative(join(self._share.path, path), project.path):
                return project, inside
        return None


class ReadOnlyProjectGuard(ReadOnlyGuard):
    def __init__(self, rules: Rules, survey: Survey) -> None:
        super().__init__("project_mode")
        self._rules = rules
        self._survey = survey

    def hiding(self, path: str, is_folder: bool) -> str | None:
        return self._rules.hiding(path, is_folder)

    def is_protected(self, path: str) -> bool:
        return self._rules.protecting(path, False) is not None

    def read(self, path: str, inode: Inode) -> None:
        self._survey.wait()
        if rule := self._rules.hiding(path, False) or self._rules.hidden_inodes.get(inode):
            raise Refusal(rule, HIDDEN)

    def has_chores(self) -> bool:
        return not self._survey.finished

    def do_chores(self) -> None:
        self._survey.advance()
