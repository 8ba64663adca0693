"""Turns a claim into shares, each with its guard, and measures the scratch space that they hold."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...notebook_marks import Marks
from ...protocol.gates import ClaimFiles
from ...staged import Layer
from ...storage.quota import BLOCK
from ...system.symlinks import join, relative
from ...undo import mount_store
from .beneath import walk
from .caches import mirror
from .guards.authored import Authored
from .guards.notebooks import Notebooks
from .guards.persisted import PersistedGuard
from .guards.project import ProjectGuard
from .guards.project_lock import ProjectLock
from .guards.readonly import MountGuard, ReadOnlyGuard, ReadOnlyProjectGuard
from .guards.rules import Rules
from .guards.survey import Survey, add_environment
from .staged.guard import StagedGuard, authored_in
from .staged.share import Staged, provide
from .tree import Inode, Share, inode_of, open_folder


def open_shares(claim: ClaimFiles, note: Callable[[str], None], trial: Layer | None = None) -> list[Share]:
    """With a ``trial`` layer, the shares are staged there, yet have the guards of the real folders."""
    shares = {
        name: Share.open(name, each.area, each.path, each.target, each.writable, each.persists)
        for name, each in claim.shares.items()
    }
    if trial or claim.policy.project_mode == "staged":
        layer = trial or Layer(Path(claim.state), claim.id)
        for name, root in provide(layer, claim).items():
            shares[name].staged = Staged.open(layer, root, shares[name].fd)
    elif (layer := Layer(Path(claim.state), claim.id)).exists():
        layer.mark_mixed()
        note(
            "This kernel no longer stages its changes, and does not see those that it staged earlier. "
            f"`jupyter sandbox apply {claim.id}` puts them into the project."
        )
    projects = sorted((each for each in shares.values() if each.is_project), key=lambda each: -len(each.path))
    caches = {each.mirrors for each in claim.shares.values()}
    rules: dict[Share, Rules] = {}
    surveys: dict[Share, Survey] = {}
    outers: set[Share | None] = set()
    for name, share in sorted(shares.items(), key=lambda each: len(each[1].path)):  # Outer ones come first.
        asked = claim.shares[name]
        if share.area == "scratch":
            if asked.persists or not asked.writable:
                share.guard = PersistedGuard(share) if asked.persists else ReadOnlyGuard("scratch")
            continue
        outer = None
        if share.area == "mount" and asked.writable:
            outer = next((each for each in reversed(rules) if relative(share.path, each.path)), None)
        outers.add(outer)
        inherited = (rules[outer], os.path.relpath(share.path, outer.path)) if outer else None
        rules[share] = own = _rules(share, claim, inherited)
        if not share.is_project:
            share.guard = MountGuard(share, own, projects, share.target in caches)
            continue
        store = Path(claim.undo) if share.area == "project" else mount_store(Path(claim.undo), share.path)
        staged = None if trial else share.staged
        authored = authored_in(staged, own) if staged else Authored(store / "authored.json")
        surveys[share] = survey = Survey(share, own, authored, note)
        if staged:
            share.guard = StagedGuard(share, own, survey, authored, Path(claim.state))
        elif asked.writable:
            lock = ProjectLock(share.staged.view.top if share.staged else share.fd, Path(claim.state))
            notebooks = Notebooks(share.path, None if trial else Marks(Path(claim.state)))
            share.guard = ProjectGuard(share, own, survey, authored, lock, notebooks)
        else:
            share.guard = ReadOnlyProjectGuard(own, survey)
    for survey in surveys.values():
        survey.others = [each for each in surveys.values() if each is not survey]
    for share in surveys.keys() & outers:
        surveys[share].wait()
    for name, share in shares.items():
        if cache := claim.shares[name].mirrors:
            mirror(next(each for each in shares.values() if each.target == cache), share)
        if share.area == "scratch":
            _make_mount_points(share, list(shares.values()), [*claim.environments, *claim.aliases])
    return list(shares.values())


def _make_mount_points(scratch: Share, shares: list[Share], folders: list[str]) -> None:
    """Left to the agent, those in scratch space would show in the log as the code's doing."""
    points = dict.fromkeys(folders, True) | {each.target: each.leaf == "." for each in shares}
    for target, is_folder in points.items():
        way = ""
        for name in filter(None, (path := relative(target, scratch.target) or "").split("/")):
            above, way = way, join(way, name)
            with suppress(OSError):  # It is there already, or the agent will say what is in the way.
                folder = open_folder(scratch.fd, above)
                try:
                    if is_folder or way != path:
                        os.mkdir(name, 0o755, dir_fd=folder)
                    else:
                        os.mknod(name, 0o644, dir_fd=folder)
                finally:
                    os.close(folder)


def _rules(share: Share, claim: ClaimFiles, outer: tuple[Rules, str] | None) -> Rules:
    asked = claim.shares[share.name]
    rules = Rules(share, replace(claim.policy, protect=(*asked.protect, *claim.policy.protect)), outer)
    for folder in asked.read_only:
        rules.read_only.add(folder, "mounts")
    for cache in filter(None, (each.mirrors for each in claim.shares.values())):
        rules.caches.add(relative(cache, share.path) or "", "mounts")
    if state := relative(os.path.realpath(claim.state), share.path):
        rules.hidden.add(state, "the state of jupyter-sandbox")
    for environment in claim.environments:
        for spelling in {environment, os.path.realpath(environment)}:
            if (path := relative(spelling, share.path)) is not None:
                add_environment(rules.environments, path)
    return rules


def measure(share: Share) -> int:
    total = 0
    linked: set[Inode] = set()
    may_vanish = not share.is_private  # Another kernel may be at work in a store.
    for _, entry in walk(share.fd, "", strict=True, unlock=True, may_vanish=may_vanish):
        try:
            status = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            if may_vanish:
                continue
            raise
        total += BLOCK
        if stat.S_ISREG(status.st_mode) and inode_of(status) not in linked:
            total += status.st_size
            if status.st_nlink > 1:
                linked.add(inode_of(status))
    return total
