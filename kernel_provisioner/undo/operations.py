"""Diff, undo and redo for the command, the server and the Python API.

Each function takes a store, which is the folder ``<state>/undo/<kernel id>``.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import SandboxError
from .checkpoints import is_checkpoint
from .comparison import Comparer, Comparison
from .history import History, PastStep, Project
from .journal import Journal, exists
from .listing import Change, listed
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
    """How the project differs from before ``cell``, at the names that it and later cells changed.

    With ``only``: what that one cell changed at the time.
    """
    history = History(store)
    if not (steps := history.since_cell(cell)):
        return []
    with _opened(store, steps, anew=True) as (tree, originals):
        comparer = Comparer(history, tree, originals, steps)
        comparison = comparer.within(cell) if only else comparer.to_now()
        if not only:
            complete(comparison, tree, any(step.gap for step in steps))
    return _listed(store, tree, history, comparison)


def gaps(store: Path, cell: int = 1, only: bool = False) -> list[str]:
    """Return a warning for each of those cells that has changes which ``changes`` and ``undo`` may miss."""
    steps = History(store).since_cell(cell)
    return _gaps([step for step in steps if not only or step.cell == cell], steps)


def undo(store: Path, cell: int = 1, force: bool = False) -> Result:
    """Put the project back as it was before ``cell``.

    Raises ``Conflict`` if that would also destroy changes from outside, unless ``force`` is set.
    """
    return _go_back(store, "undo", lambda history: history.since_cell(cell), force)


def redo(store: Path, force: bool = False) -> Result:
    """Put the project back as it was before the last undo that has not been redone."""

    def steps(history: History) -> list[PastStep]:
        if found := history.since_last_undo():
            return found
        raise SandboxError("There is no undo to take back.")

    return _go_back(store, "redo", steps, force)


def _go_back(store: Path, kind: str, choose: Callable[[History], list[PastStep]], force: bool) -> Result:
    with ExitStack() as stack:
        if not exists(store):
            choose(History(store))
            return Result()
        stack.callback((journal := Journal(store)).close)
        try:
            journal.lock(_LOCK_WAIT)
        except TimeoutError:
            raise SandboxError("Another undo, or a long copy, is still running. Try again later.") from None
        history = History(store)
        if not (steps := choose(history)):
            return Result()
        tree, originals = stack.enter_context(_opened(store, steps, anew=force))
        comparison = Comparer(history, tree, originals, steps).to_now()
        conflicts = complete(comparison, tree, any(step.gap for step in steps))
        if kind == "redo":
            conflicts += [
                Problem(path, f"changed by cell {difference.cells[-1]} since the undo")
                for path, difference in comparison.differences.items()
                if difference.cells and not difference.outside
            ]
        if conflicts and not force:
            raise Conflict(conflicts)
        resumed = history.steps[-1].kind == kind and not history.steps[-1].done
        if kind == "redo" or resumed or any(not one.left for one in comparison.differences.values()):
            writers = stack.enter_context(closing(OtherWriters()))
            step = Step(tree, journal, originals, writers, ("step", kind, None, steps[-1].project.path))
            remaining = comparison
            if rewrite(tree, originals, step, comparison):
                remaining = _compare_again(store, tree, originals, steps, comparison, conflicts)
            Restoration(tree, originals, step, remaining).run()
    found = _listed(store, tree, history, comparison)
    return Result(
        [change for change in found if not change.unrestorable],
        [change for change in found if change.unrestorable],
        _gaps(steps, steps),
    )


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
    with closing(_folder(steps[-1].project, anew)) as tree, closing(Originals(store)) as originals:
        yield tree, originals


def _folder(project: Project, anew: bool) -> Tree:
    """Open the folder that the steps worked in. With ``anew``, an empty one at its path may stand in."""
    for path in filter(None, (project.path, project.whereabouts)):
        with suppress(FileNotFoundError, NotADirectoryError):
            if project.number in (None, (tree := Tree(path)).number):
                return tree
            tree.close()
    try:
        tree = Tree(project.path)
    except (FileNotFoundError, NotADirectoryError):
        raise SandboxError(
            f"The project's folder {project.path} is gone, or now behind a link. Put it back first."
        ) from None
    if anew and not tree.names(ROOT):
        return tree
    tree.close()
    raise SandboxError(
        f"The folder at {project.path} is not the one that this kernel worked in, which was moved or "
        "replaced. Put that one back first. If it is gone, make an empty folder there and force the undo."
    )


def _listed(store: Path, tree: Tree, history: History, comparison: Comparison) -> list[Change]:
    shown = [one for one in comparison.differences.values() if one.left or not is_checkpoint(one)]
    return listed(store, tree.path, shown, history.never_opened())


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
