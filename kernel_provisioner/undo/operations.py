"""Diff, undo and redo for the command, the server and the Python API.

Each function takes a store, which is the folder ``<state>/undo/<kernel id>``.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import SandboxError
from .checkpoints import is_checkpoint
from .comparison import Comparer, Comparison
from .history import History, PastStep, Project
from .journal import Journal, encoded, exists, mount_stores, positions
from .listing import Change, in_order, listed
from .originals import Originals
from .plan import Problem, complete
from .restoration import Restoration, Stopped
from .rewriting import rewrite
from .step import Step
from .tree import ROOT, Tree
from .writers import OtherWriters

# Seconds. The recorder holds the lock while it copies one file, and another undo until it has finished.
_LOCK_WAIT = 60.0
_CONFLICTS_NAMED = 10


class Conflict(SandboxError):
    """Undo would take back more than the guest's changes. Nothing has been touched."""

    def __init__(self, conflicts: list[Problem]) -> None:
        self.conflicts = conflicts
        lines = [f"{one.path!r}: {one.reason}" for one in conflicts[:_CONFLICTS_NAMED]]
        if len(conflicts) > _CONFLICTS_NAMED:
            lines.append(f"and {len(conflicts) - _CONFLICTS_NAMED:,} more")
        super().__init__("Nothing was touched, because of:\n  " + "\n  ".join(lines))


@dataclass(frozen=True)
class Result:
    restored: list[Change] = field(default_factory=list)  # the changes that were taken back
    left: list[Change] = field(default_factory=list)  # those that were not, each with `unrestorable` set
    gaps: list[str] = field(default_factory=list)  # as from `gaps`

    @property
    def complete(self) -> bool:
        return not self.left and not self.gaps


def changes(store: Path, cell: int = 1, only: bool = False) -> list[Change]:
    """How the files differ from before ``cell``, at the names that it and later cells changed.

    With ``only``: what that one cell changed at the time.
    """
    found = []
    for each in (store, *mount_stores(store)):
        history = History(each)
        if not (steps := history.since_cell(cell)):
            continue
        with _opened(each, steps, anew=True) as (tree, originals):
            comparer = Comparer(history, tree, originals, steps)
            comparison = comparer.within(cell) if only else comparer.to_now()
            if not only:
                complete(comparison, tree, any(step.gap for step in steps))
        found += _listed(each, tree, history, comparison, is_mount=each != store)
    return in_order(found)


def gaps(store: Path, cell: int = 1, only: bool = False) -> list[str]:
    """Return a warning for each of those cells that has changes which ``changes`` and ``undo`` may miss."""
    found = []
    for each in (store, *mount_stores(store)):
        steps = History(each).since_cell(cell)
        found += _gaps([step for step in steps if not only or step.cell == cell], steps)
    return list(dict.fromkeys(found))


def undo(store: Path, cell: int = 1, force: bool = False) -> Result:
    """Put the project and the writable mounts back as they were before ``cell``.

    Raises ``Conflict`` if that would also destroy changes from outside, unless ``force`` is set.
    """
    return _go_back(store, "undo", lambda history: history.since_cell(cell), force)


def redo(store: Path, force: bool = False) -> Result:
    """Put them back as they were before the last undo that has not been redone."""
    return _go_back(store, "redo", History.since_last_undo, force)


def undo_to(store: Path, marks: Mapping[str, int], force: bool = False, dry_run: bool = False) -> Result:
    """Put them back as they were when ``positions`` gave ``marks``. A ``dry_run`` only plans that."""
    now = positions(store)
    if any(now.get(name, 0) < length for name, length in marks.items()):
        raise SandboxError(f"The undo store {store} was removed, so the files cannot be put back.")

    def since(history: History) -> list[PastStep]:
        mark = marks.get(str(history.store.relative_to(store)), 0)
        return [step for step in history.steps if step.position > mark]

    return _go_back(store, "undo", since, force, dry_run)


def _go_back(
    store: Path, kind: str, choose: Callable[[History], list[PastStep]], force: bool, dry_run: bool = False
) -> Result:
    """Every folder is checked for conflicts before any is touched."""
    with ExitStack() as stack:
        parts = [_Part(each, each != store, stack) for each in (store, *mount_stores(store)) if exists(each)]
        chosen = [(part, steps) for part in parts if (steps := choose(part.history))]
        if kind == "redo" and not chosen:
            raise SandboxError("There is no undo to take back.")
        conflicts = [each for part, steps in chosen for each in part.plan(kind, steps, force)]
        if conflicts and not force:
            raise Conflict(conflicts)
        working = [part for part, _ in chosen if part.has_work(kind) and not dry_run]
        # A redo takes the last undo of each store, so the stores with nothing to restore record one too.
        if not any(part.resumes(kind) for part in parts):
            for part in parts if working else ():
                if part not in working:
                    part.pass_over(kind)
        for part in working:
            part.restore(kind)
    found = [change for part, _ in chosen for change in part.changes()]
    return Result(
        [change for change in found if not change.unrestorable],
        [change for change in found if change.unrestorable],
        list(dict.fromkeys(gap for _, steps in chosen for gap in _gaps(steps, steps))),
    )


class _Part:
    """One store's share of an undo or a redo. It holds that store's lock until ``stack`` closes."""

    def __init__(self, store: Path, is_mount: bool, stack: ExitStack) -> None:
        self._store, self._is_mount, self._stack = store, is_mount, stack
        self._journal = stack.enter_context(closing(Journal(store)))
        try:
            self._journal.lock(_LOCK_WAIT)
        except TimeoutError:
            raise SandboxError("Another undo, or a long copy, is still running. Try again later.") from None
        self.history = History(store)

    def plan(self, kind: str, steps: list[PastStep], force: bool) -> list[Problem]:
        self._steps = steps
        self._tree, self._originals = self._stack.enter_context(_opened(self._store, steps, anew=force))
        self._comparison = Comparer(self.history, self._tree, self._originals, steps).to_now()
        self._conflicts = complete(self._comparison, self._tree, any(step.gap for step in steps))
        if kind == "redo":
            self._conflicts += [
                Problem(path, f"changed by cell {difference.cells[-1]} since the undo")
                for path, difference in self._comparison.differences.items()
                if difference.cells and not difference.outside
            ]
        root = self._tree.path if self._is_mount else None
        return [replace(each, path=_from(root, each.path)) for each in self._conflicts]

    def resumes(self, kind: str) -> bool:
        return any(last.kind == kind and not last.done for last in self.history.steps[-1:])

    def has_work(self, kind: str) -> bool:
        differences = self._comparison.differences.values()
        return kind == "redo" or self.resumes(kind) or any(not one.left for one in differences)

    def pass_over(self, kind: str) -> None:
        for last in self.history.steps[-1:]:
            self._journal.append(encoded([("step", kind, None, last.project.path), ("done",)]))

    def restore(self, kind: str) -> None:
        tree, originals, steps, remaining = self._tree, self._originals, self._steps, self._comparison
        writers = self._stack.enter_context(closing(OtherWriters()))
        step = Step(tree, self._journal, originals, writers, ("step", kind, None, steps[-1].project.path))
        if rewrite(tree, originals, step, remaining):
            remaining = _compare_again(self._store, tree, originals, steps, remaining, self._conflicts)
        Restoration(tree, originals, step, remaining).run()

    def changes(self) -> list[Change]:
        return _listed(self._store, self._tree, self.history, self._comparison, self._is_mount)


def _compare_again(
    store: Path,
    tree: Tree,
    originals: Originals,
    steps: list[PastStep],
    first: Comparison,
    accepted: list[Problem],
) -> Comparison:
    """What remains once ranges are written back. Raises if someone else has changed a file meanwhile."""
    history = History(store)
    steps = [step for step in history.steps if step.position >= steps[0].position]
    comparison = Comparer(history, tree, originals, steps).to_now()
    changed = {one.path for one in complete(comparison, tree, any(step.gap for step in steps))}
    changed -= {one.path for one in accepted}
    for path, one in comparison.differences.items():
        was_left = path in first.differences and first.differences[path].left
        if not was_left and (one.left or (one.was_contents.patched and one.was_contents.path)):
            changed.add(path)
    if changed:
        raise Stopped(f"Stopped at {min(changed)}: it was changed meanwhile. Run the command again to go on.")
    return comparison


@contextmanager
def _opened(store: Path, steps: list[PastStep], anew: bool) -> Iterator[tuple[Tree, Originals]]:
    with closing(_folder(store, steps[-1].project, anew)) as tree, closing(Originals(store)) as originals:
        yield tree, originals


def _folder(store: Path, project: Project, anew: bool) -> Tree:
    """Open the folder that the steps worked in. With ``anew``, an empty one at its path may stand in."""
    for path in filter(None, (project.path, project.whereabouts)):
        with suppress(FileNotFoundError, NotADirectoryError):
            if project.number in (None, (tree := Tree.of_store(store, path)).number):
                return tree
            tree.close()
    try:
        tree = Tree(project.path)
    except (FileNotFoundError, NotADirectoryError):
        raise SandboxError(
            f"The folder {project.path} is gone, or now behind a link. Put it back first."
        ) from None
    if anew and not tree.names(ROOT):
        return tree
    tree.close()
    raise SandboxError(
        f"The folder at {project.path} is not the one that this kernel worked in, which was moved or "
        "replaced. Put that one back first. If it is gone, make an empty folder there and force the undo."
    )


def _listed(
    store: Path, tree: Tree, history: History, comparison: Comparison, is_mount: bool
) -> list[Change]:
    shown = [one for one in comparison.differences.values() if one.left or not is_checkpoint(one)]
    found = listed(store, tree.path, shown, history.never_opened())
    if not is_mount:
        return found
    return [
        replace(
            each,
            path=_from(tree.path, each.path),
            moved_from=each.moved_from and _from(tree.path, each.moved_from),
            moved_to=each.moved_to and _from(tree.path, each.moved_to),
        )
        for each in found
    ]


def _from(mount: str | None, path: str) -> str:
    """A name in a mount is shown with its whole path, and one in the project from the project's root."""
    return str(Path(mount, path)) if mount else path


def _named(project: Project, current: Project) -> str:
    return project.path if project.path != current.path else f"an earlier folder at {project.path}"


def _gaps(chosen: list[PastStep], steps: list[PastStep]) -> list[str]:
    sentences = []
    for step in chosen:
        if step.cell and step.project != steps[-1].project:
            sentences.append(
                f"Cell {step.cell} worked in another project, {_named(step.project, steps[-1].project)}."
            )
        elif step.gap:
            sentences.append(f"Some changes of cell {step.cell} were not recorded: {step.gap}.")
    return list(dict.fromkeys(sentences))
