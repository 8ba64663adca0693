"""The start of a fork's layer: a base that shows the folders as they were at a point in the parent's life."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..errors import SandboxError
from ..system import locks
from ..system.paths import private_directory
from ..undo import copies, forks, journal
from ..undo.comparison import Comparer, Difference
from ..undo.contents import reading
from ..undo.forks import Base
from ..undo.history import History
from ..undo.originals import Originals
from ..undo.tree import ROOT, TEMPORARY, Inode, State, Tree, parent
from ..undo.tree import closing as closing_fd
from .layer import VERSION, About, Layer, Root

_LOCK_WAIT = 60.0  # Seconds. The parent's gate holds these locks while undo copies one file.
_BUSY = "The project is busy with an undo, an apply or a long copy. Try again later."

_Source = Callable[[Tree], None]  # Freezes one name in the base whose files it is given.


def seed(
    state: Path,
    fork_id: str,
    parent_id: str,
    roots: Sequence[str],
    positions: Mapping[str, int],
    view: Path | None = None,
    limit: int | None = None,
) -> None:
    """Make a fork's layer. ``roots`` are the real paths of the project and then of the writable mounts.

    ``view`` is a copy of a staged parent's view from the time of ``positions``. ``limit`` bounds the bytes
    of the project that are kept for the fork.
    """
    layer, older = Layer(state, fork_id), Layer(state, parent_id)
    about = About(VERSION, tuple(Root(path, index > 0) for index, path in enumerate(roots)))
    store = state / "undo" / parent_id
    if layer.folder.exists():
        raise SandboxError(f"The kernel {fork_id} has staged changes already.")
    try:
        if view:
            _copy_tree(view, private_directory(layer.view))
        for each in older.folder.glob("kept/[0-9a-f]*"):  # These never change.
            os.link(each, private_directory(layer.folder / "kept") / each.name)
        layer.provide(about)
        for root in about.roots:
            own = journal.mount_store(store, root.path) if root.is_mount else store
            base = Base(layer.folder / "base" / root.name)
            base.create(root.path, limit)
            with ExitStack() as stack:
                project = _hold_still(stack, root.path, own)
                inherited = older.part(root).base
                sources = _inherited(stack, base, inherited) if inherited else {}
                position = positions.get(str(own.relative_to(store)), 0)
                _fill(base, project, sources | _undone(stack, base, project, own, position))
                forks.register(state, f"{fork_id}.{root.name}", base)
    except BaseException as error:
        layer.remove()
        if isinstance(error, OSError):
            raise SandboxError(f"The fork's view of the project could not be made: {error}") from error
        raise


def _hold_still(stack: ExitStack, path: str, store: Path) -> Tree:
    """Keep all sandboxes, and the parent's undo, from changing a folder until ``stack`` closes."""
    folder = stack.enter_context(closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY)))
    if not locks.acquire(folder, timeout=_LOCK_WAIT):
        raise SandboxError(_BUSY)
    if journal.exists(store):
        try:
            stack.enter_context(closing(journal.Journal(store))).lock(_LOCK_WAIT)
        except TimeoutError:
            raise SandboxError(_BUSY) from None
    return stack.enter_context(closing(Tree(path)))


def _inherited(stack: ExitStack, base: Base, older: Base) -> dict[str, _Source]:
    """A parent that is a fork has frozen names of its own."""
    theirs = stack.enter_context(older.locked())

    def copy(path: str, files: Tree) -> None:
        if older.frozen[path].lost:
            raise SandboxError(_not_kept(path, "it was changed since, and could not be copied"))
        state = theirs.state(path)
        base.put(files, path, state, partial(copies.fill_from, theirs, path), older.frozen[path].inode)

    return {path: partial(copy, path) for path in older.frozen}


def _undone(stack: ExitStack, base: Base, project: Tree, store: Path, position: int) -> dict[str, _Source]:
    """Each name that the parent has touched since ``position``, as it was then."""
    history = History(store)
    if not (steps := [step for step in history.steps if step.position > position]):
        return {}
    for step in steps:
        if step.gap or step.project.number not in (None, project.number):
            raise SandboxError(_not_kept("the project", step.gap or "its folder was replaced"))
    originals = stack.enter_context(closing(Originals(store)))
    differences = Comparer(history, project, originals, steps).to_now().differences

    def fill(difference: Difference, state: State, fd: int) -> None:
        with reading(difference.was_contents, project, originals) as reader:
            reader.copy_to(fd, state.size)

    def copy(path: str, files: Tree) -> None:
        if (difference := differences.get(path)) is None:
            return base.copy(files, path, project)
        if reason := difference.was_contents.lost or difference.partly:
            raise SandboxError(_not_kept(path, reason))
        base.put(files, path, difference.was, partial(fill, difference), project.real_inode(difference.was))

    touched = (path for path, spans in history.spans.items() if spans[-1].start > steps[0].position)
    return {path: partial(copy, path) for path in touched if path != ROOT and TEMPORARY not in path}


def _fill(base: Base, project: Tree, sources: dict[str, _Source]) -> None:
    with base.locked() as files:
        for path in sorted(sources, key=lambda path: path.split("/")):
            base.freeze(files, project, parent(path))
            sources[path](files)
            if base.frozen[path].lost:
                raise SandboxError(_not_kept(path, "it could not be copied, or does not fit `disk`"))


def _not_kept(what: str, reason: str) -> str:
    return f"The fork cannot have {what} as it was at that checkpoint: {reason}. Fork from a new checkpoint."


def _copy_tree(source: Path, destination: Path) -> None:
    """Copy a view, with its modes, times and hard links."""
    draft, linked = destination.with_name("draft"), dict[Inode, tuple[str, State | None]]()
    with closing(Tree.own(source)) as old, closing(Tree.own(destination)) as new:
        for path, state in old.walk(ROOT):
            first, copy = linked.get(state.inode, ("", None))
            if copy:
                with new.held(first, copy) as fd, copies.unnoticed(new, path) as (folder, name):
                    os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)
                continue
            copies.prepare(draft, state, partial(copies.fill_from, old, path))
            copies.put(new, path, state, draft)
            if state.is_file and state.links > 1:
                linked[state.inode] = path, new.state(path)
