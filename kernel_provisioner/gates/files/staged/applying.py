"""Applies staged changes to the project. It runs for a person, in their own process, and not in the gate.

Every change is first tried on a throwaway layer, where the project's guards judge it. Only then is the
project touched, through undo's recorder. Other sandboxes' changes wait for all of that time.
"""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ....notebook_marks import Marks, is_notebook
from ....staged import Layer, StagedChange
from ....staged.changes import open_root, shown_path
from ....staged.part import Part
from ....staged.rebasing import rebase
from ....undo import CannotKeep, Conflict, Problem, Recorder, Result, Stopped, copies, spellings
from ....undo.tree import (
    ROOT,
    TEMPORARY,
    Inode,
    State,
    Tree,
    ancestors,
    child,
    parent,
    untouched,
    with_permissions,
)
from ....undo.tree import closing as closing_fd
from ..guards.project_lock import ProjectLock
from .trial import Operation, Trial

_DRAFT = f"{TEMPORARY}apply"
_NEW_FOLDER = State(stat.S_IFDIR | 0o755, 0, 0, 1, 0, 0, 0, -1, -1, "")


@dataclass
class _Plan:
    part: Part
    files: Tree
    project: Tree
    changes: list[StagedChange]
    operations: list[Operation] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)  # Not even force applies these.


def apply(
    layer: Layer,
    chosen: list[StagedChange],
    stricter: tuple[Sequence[str], Sequence[str]],
    cell: int,
    force: bool,
) -> Result:
    """The caller holds the layer's lock. ``stricter`` has further patterns to protect and to hide.

    Undo files the apply under ``cell``.
    """
    with ExitStack() as stack:
        plans, locks = [], []
        for part in sorted({each.part for each in chosen}, key=lambda part: part.root):
            files, project = stack.enter_context(closing(part.open())), open_root(part)
            stack.callback(project.close)
            with closing_fd(os.open(part.root, os.O_PATH)) as root:
                locks.append(lock := stack.enter_context(closing(ProjectLock(root, layer.state))))
            stack.enter_context(lock)
            plans.append(
                _planned(_Plan(part, files, project, [each for each in chosen if each.part is part]))
            )
        trial = stack.enter_context(closing(Trial(layer, *stricter)))
        trial.run([(plan.part, plan.files, plan.operations) for plan in plans])
        conflicts = [
            Problem(shown_path(plan.part, path), reason)
            for plan in plans
            for path, reason in sorted(plan.conflicts.items())
        ]
        if conflicts and not force:
            raise Conflict(conflicts)
        for plan in plans:
            for each in plan.operations:
                if each.after and not each.after.is_folder and is_notebook(each.path):
                    Marks(layer.state).add(f"{plan.part.root}/{each.path}")
        for plan, lock in zip(plans, locks, strict=True):
            lock.announce_links()
            _carry_out(layer, plan, trial, cell)
    found = [(each.shown, plan.left.get(each.path)) for plan in plans for each in plan.changes]
    left = [replace(change, unrestorable=reason) for change, reason in found if reason]
    return Result([change for change, reason in found if not reason], left)


def _planned(plan: _Plan) -> _Plan:
    project, conflicts, left = plan.project, plan.conflicts, plan.left
    wanted = {each.path: each.after for each in plan.changes if not each.is_there}
    found = {each.path: each.found for each in plan.changes}
    conflicts |= {
        each.path: "changed from outside the sandbox" for each in plan.changes if each.shown.outside
    }
    left |= {each.path: spellings.REASON for each in plan.changes if each.is_confused}
    for path in sorted(wanted, key=_names, reverse=True):
        if _is_folder(found[path]) and not _is_folder(wanted[path]):
            inside = (child(path, name) for name in project.names(path) if name != _DRAFT)
            if stays := [each for each in inside if each not in wanted or each in left]:
                conflicts.setdefault(path, f"it would go, and holds {min(stays)} from outside the sandbox")
                left[path] = f"it holds {min(stays)}, which stays"
    for path in sorted((path for path in wanted if wanted[path]), key=_names):
        for folder in reversed([*ancestors(path)][:-1]):
            if folder in wanted and folder not in left:
                continue
            if folder not in found:
                found[folder] = project.state(folder)
            if found[folder] is None:
                conflicts[folder] = "removed from outside the sandbox, and has staged changes in it"
                wanted[folder] = _NEW_FOLDER
            elif not _is_folder(found[folder]):
                conflicts[folder] = "no longer a folder, and has staged changes in it"
                left[path] = f"{folder} is not a folder"
                break
    for path in sorted(wanted.keys() - left.keys(), key=_names, reverse=True):
        was, after = found[path], wanted[path]
        if was and not (after and stat.S_IFMT(was.mode) == stat.S_IFMT(after.mode) != stat.S_IFLNK):
            plan.operations.append(Operation(path, was, None))
            found[path] = None
    made = [
        Operation(path, found[path], after) for path, after in wanted.items() if after and path not in left
    ]
    plan.operations += sorted(
        made, key=lambda each: (bool(each.after and each.after.target), _names(each.path))
    )
    return plan


def _names(path: str) -> list[str]:
    return path.split("/")


def _is_folder(state: State | None) -> bool:
    return state is not None and state.is_folder


def _carry_out(layer: Layer, plan: _Plan, trial: Trial, cell: int) -> None:
    part, store, path = plan.part, layer.applies(plan.part), ROOT
    unfinished = {each.path for each in plan.operations} | plan.left.keys()
    last = {each.path: each for each in plan.operations}
    linked: dict[Inode, str] = {}
    with closing(Recorder(store, Path(part.root), None, refusing=True)) as recorder:
        recorder.begin(cell)
        try:
            for each in plan.operations:
                path, first = each.path, None
                if each.after and each.after.links > 1 and trial.may_share_contents(part, path):
                    first = linked.setdefault(each.after.inode, path) if each.after.is_file else None
                _change(plan, recorder, each, None if first == path else first)
                if last[path] is each:
                    unfinished.discard(path)
        except (OSError, CannotKeep) as error:
            reason = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            raise Stopped(
                f"Stopped at {shown_path(part, path)}: {reason}. Apply again to go on, or undo to go back."
            ) from error
        finally:
            recorder.settle()
            done = [each.path for each in plan.changes if each.path not in unfinished]
            trial.remember_authored(part, [each for each in done if each in last])
            rebase(part, plan.files, plan.project, done)


def _change(plan: _Plan, recorder: Recorder, operation: Operation, linked_to: str | None) -> None:
    (path, was, after), project = operation, plan.project
    with project.at(path) as (folder, name), with_permissions(folder, stat.S_IWUSR | stat.S_IXUSR):
        if after and after.is_file:
            return _put_file(plan, recorder, operation, folder, linked_to)
        _check_unchanged(project, path, was)
        if after is None:
            if _is_folder(was):
                with suppress(FileNotFoundError), project.at(child(path, _DRAFT)) as (inside, draft):
                    os.unlink(draft, dir_fd=inside)
            recorder.before_remove(path)
            (os.rmdir if _is_folder(was) else os.unlink)(name, dir_fd=folder)
            recorder.after_vacating(path)
        elif after.target:
            recorder.before_change(path)
            os.symlink(after.target, name, dir_fd=folder)
        else:
            recorder.before_change(path, contents=was is None)
            if was is None:
                os.mkdir(name, 0o700, dir_fd=folder)
            with closing_fd(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)) as fd:
                inherited = os.fstat(fd).st_mode & stat.S_ISGID if was is None else 0
                os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(after.mode) | inherited)


def _put_file(
    plan: _Plan, recorder: Recorder, operation: Operation, folder: int, linked_to: str | None
) -> None:
    """The file is made under another name, so a reader sees the old version or the new."""
    (path, was, after), project = operation, plan.project
    assert after
    draft = child(parent(path), _DRAFT)
    with suppress(FileNotFoundError):  # An apply that was killed left it.
        os.unlink(_DRAFT, dir_fd=folder)
    try:
        if linked_to:
            recorder.before_link(linked_to, draft)
            with project.at(linked_to) as (other, name):
                os.link(name, _DRAFT, src_dir_fd=other, dst_dir_fd=folder, follow_symlinks=False)
        else:
            recorder.before_change(draft)
            with closing_fd(os.open(_DRAFT, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)) as fd:
                copies.fill_from(plan.files, path, after, fd)
                for owner in ((-1, was.gid), (was.uid, -1)) if was else ():
                    with suppress(OSError):  # Only root may give a file away, but a member keeps its group.
                        os.fchown(fd, *owner)
                os.fchmod(fd, stat.S_IMODE(copies.copied_mode(after.mode)))
        _check_unchanged(project, path, was)
        recorder.before_rename(draft, path)
        os.rename(_DRAFT, path.rpartition("/")[2], src_dir_fd=folder, dst_dir_fd=folder)
        recorder.after_vacating(draft)
    except BaseException:
        with suppress(OSError):
            os.unlink(_DRAFT, dir_fd=folder)
        raise


def _check_unchanged(project: Tree, path: str, was: State | None) -> None:
    now = project.state(path)
    if was and now and was.links > 1:  # The apply has replaced its other names, which changes its ctime.
        now = now._replace(links=was.links)
    if not untouched(was, now):
        raise OSError(errno.ESTALE, "it was changed meanwhile")
