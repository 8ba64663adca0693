"""The walk that finds a project's links and anchors. It runs while the guest is idle, or on demand."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from ....notebook_marks import is_notebook
from ....system.symlinks import follow, relative
from ..beneath import status_at, target_at, walk
from ..tree import Share, inode_of
from . import links, repositories
from .authored import Authored
from .rules import ENVIRONMENT, Anchors, Rules

WALK_TIMEOUT = 5.0  # Seconds that a request waits for a walk: about two million files on a local disk.
_STEP = 0.002  # Seconds of walking while the guest is idle, before the gate checks for requests again.
_MAX_LINKS = 20_000  # The most links that are remembered to be checked again at the end of the walk.
_IN_ENVIRONMENT = "environment"
# What is protected of an environment that shares its folder with the project's own files.
_ENVIRONMENT_PARTS = ("bin", "lib", "lib64", "etc", "share", "condabin", "conda-meta", ENVIRONMENT)


def add_environment(anchors: Anchors, path: str) -> None:
    for part in [path] if path else _ENVIRONMENT_PARTS:
        anchors.add(part, _IN_ENVIRONMENT)


class Survey:
    def __init__(self, share: Share, rules: Rules, authored: Authored, note: Callable[[str], None]) -> None:
        self._share = share
        self._rules = rules
        self._authored = authored
        self._note = note
        self._waited = False
        self.others: list[Survey] = []  # Of the project and the writable mounts, where a link may lead.
        self.view = partial(target_at, share.root)
        self.restart()

    def restart(self) -> None:
        self.index = links.Index()
        self.finished = self._fitted = False
        self._steps = self._walk()

    def repeat(self) -> None:
        """Restart, and have the next request wait for the anchors."""
        self._waited = False
        self.restart()

    def advance(self, seconds: float = _STEP) -> None:
        deadline = time.monotonic() + seconds
        for _ in self._steps:
            if time.monotonic() > deadline:
                return
        if not self.finished:
            self.finished, self._fitted = True, not self.index.overflowed

    def overflowed_since_walk(self) -> bool:
        """Whether the index overflowed only after the walk, perhaps with links that no longer exist."""
        return self._fitted and self.index.overflowed

    def wait(self) -> None:
        """Wait for the first walk, which finds the anchors. They are kept, so later walks need no wait."""
        if not self._waited:
            self._waited = True
            self.advance(WALK_TIMEOUT)
            if not self.finished:
                self._note(
                    "The project is large, and is still being searched for links and environments. Until "
                    "that ends, its deepest folders are protected by name only."
                )
            for other in self.others:
                other.wait()

    def _walk(self) -> Iterator[None]:
        found: dict[str, str] = {}
        for top in repositories.enclosing(self._share.path):
            self._anchor_git(top)
        for path, entry in walk(self._share.root, "", enter=self._is_worth_entering):
            with suppress(OSError):  # The entry was removed, or the guest cannot read it either.
                if entry.is_symlink() and (target := self.view(path)) is not None:
                    destination, trail = follow(self._share.path, path, target, self.view)
                    self.index.add(path, trail)
                    inside = self._inside(path, destination)
                    if inside and not self._anchor_link(path, inside) and len(found) < _MAX_LINKS:
                        found[path] = inside
                    if destination is not None and destination.startswith("/"):
                        self._anchor_elsewhere(path, destination)
                self._look_at(path, entry)
            yield
        # An anchor that was found late may cover a link that was visited earlier, so repeat until stable.
        while any([self._anchor_link(path, inside) for path, inside in found.items()]):
            yield

    def _is_worth_entering(self, path: str) -> bool:
        """Whether to walk a folder. Only large folders where no sandbox can have made a link are skipped."""
        names = path.split("/")
        if names[-1] == ".venv" or names[-2:] == [".git", "objects"]:
            return self._rules.lift(path, True) is not None
        return not self._rules.environments.covering(path)

    def _look_at(self, path: str, entry: os.DirEntry[str]) -> None:
        folder, _, name = path.rpartition("/")
        if name == "conda-meta" or (
            name == ENVIRONMENT and not self._authored.holds(entry.stat(follow_symlinks=False))
        ):
            add_environment(self._rules.protected, folder)
            # Only an environment made on Windows has `Scripts`. Rules ignore letter case, so protecting that
            # name in every environment would also make the user's own `scripts` folder read-only.
            if not folder and status_at(self._share.root, "Scripts/python.exe"):
                self._rules.protected.add("Scripts", _IN_ENVIRONMENT)
        elif name == ".git" and folder:
            self._anchor_git(f"{self._share.path}/{folder}")
        elif entry.is_file(follow_symlinks=False) and (rule := self._rules.hiding(path, False)):
            # The files of an environment called .env are not secret, and uv hard-links them into others.
            is_package = self._rules.protected.covering(path) and not self._rules.hiding(name, False)
            if not is_package and (status := entry.stat(follow_symlinks=False)).st_nlink > 1:
                self._rules.hidden_inodes[inode_of(status)] = rule

    def _inside(self, path: str, destination: str | None) -> str | None:
        """The link's destination in the project, if any, even if its path leaves the project on the way."""
        if destination is not None and destination.startswith("/"):
            return relative(os.path.realpath(f"{self._share.path}/{path}"), self._share.path)
        return destination

    def _anchor_elsewhere(self, path: str, destination: str) -> None:
        for other in self.others:
            for spelling in {os.path.normpath(destination), os.path.realpath(f"{self._share.path}/{path}")}:
                if inside := relative(spelling, other._share.path):
                    self._anchor_link(path, inside, other._rules)

    def _anchor_link(self, path: str, destination: str, there: Rules | None = None) -> bool:
        """Put the target of a hidden or protected link under the same rule. Returns whether it is new.

        ``there`` gives the rules of the share that holds the target, if that is another one.
        """
        rules, there = self._rules, there or self._rules
        if _IN_ENVIRONMENT in (rules.environments.covering(path), rules.protected.covering(path)):
            return False  # This is an editable install's link to its sources, which must stay writable.
        if rule := rules.hiding(path, False) or rules.hiding(path, True):
            return there.hidden.add(destination, f"{rule}, through the link {path}")
        if rule := rules.protecting(path, False) or rules.protecting(path, True):
            return there.protected.add(destination, f"{rule}, through the link {path}")
        if is_notebook(path) and not is_notebook(destination):  # A change to it would leave no mark.
            return there.protected.add(destination, f"notebooks, through the link {path}")
        if there is rules and rules.passing_through(path):
            rules.detours[path] = destination
        return False

    def _anchor_git(self, top: str) -> None:
        """Protect what the user's repository is set up to run from its working tree."""
        for named, rule in repositories.trusted(top):
            for spelling in (os.path.normpath(named), os.path.realpath(named)):
                for survey in (self, *self.others):
                    if path := relative(spelling, survey._share.path):
                        survey._rules.protected.add(path, rule)
