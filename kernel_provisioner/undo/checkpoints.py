"""Lets Jupyter's checkpoints go with a folder that undo removes.

Jupyter copies a file into ``.ipynb_checkpoints`` beside it as soon as someone opens it. That is no work of
theirs, so it is no conflict and is not listed. It is kept for a redo, like all that undo removes.
"""

from pathlib import PurePosixPath

from .comparison import Comparison, Difference
from .contents import Contents
from .tree import State, Tree, child, parent

_FOLDER = ".ipynb_checkpoints"


def is_checkpoint(difference: Difference) -> bool:
    """Whether it is a checkpoint, or their folder, that no cell has touched."""
    return not difference.cells and _is_among(difference.path)


def _is_among(path: str) -> bool:
    return _FOLDER in path and _FOLDER in path.split("/")[-2:]


def include(comparison: Comparison, tree: Tree) -> None:
    differences = comparison.differences

    def will_be_folder(path: str) -> bool:
        state = differences[path].was if path in differences else tree.state(path)
        return state is not None and state.is_folder

    def remove(path: str, now: State) -> None:
        differences[path] = Difference(path, None, now, now_contents=Contents(path=path, state=now))

    def is_homeless(path: str) -> bool:
        return _is_among(path) and not will_be_folder(
            parent(path if path.endswith(_FOLDER) else parent(path))
        )

    # An earlier undo or redo put these in the journal. They do not outlast the folder that they serve.
    comparison.existed = [path for path in comparison.existed if not is_homeless(path)]
    for path in [path for path, one in differences.items() if not one.cells and is_homeless(path)]:
        del differences[path]

    for home, one in list(differences.items()):
        if not (one.now and one.now.is_folder) or will_be_folder(home):
            continue
        folder = child(home, _FOLDER)
        if folder in differences or not (state := tree.state(folder)) or not state.is_folder:
            continue
        remove(folder, state)
        going = (PurePosixPath(name) for name in tree.names(home) if child(home, name) in differences)
        for name in {f"{each.stem}-checkpoint{each.suffix}" for each in going}.intersection(
            tree.names(folder)
        ):
            if (state := tree.state(path := child(folder, name))) and state.is_file:
                remove(path, state)
