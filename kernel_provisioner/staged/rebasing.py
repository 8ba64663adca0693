"""After an apply, or the undo of one, the version that later changes are measured from is the project's."""

from collections.abc import Iterable
from contextlib import closing

from ..undo.journal import Record
from ..undo.tree import Tree, parent
from .changes import open_root
from .layer import Layer
from .part import Part
from .versions import Version, matches


def rebase(part: Part, files: Tree, project: Tree, paths: Iterable[str]) -> None:
    """The project has been given these names as they are staged."""
    versions: dict[str, Version | None] = {}
    for path in paths:
        staged, found = files.state(path), project.state(path)
        version = staged and Version.of(staged)
        if staged and staged.is_file:
            with files.reading(path, staged) as fd:
                part.keep(version := Version.of_file(path, staged, fd), fd)
        versions[path] = version and version.as_of(found)
    _record(part, project, versions)


def after_undo(layer: Layer) -> None:
    """What an undo took out of the project is staged again, and what a redo put back is not."""
    for part in layer.parts():
        versions: dict[str, Version | None] = {}
        with closing(open_root(part)) as project:
            for path, earlier in part.earlier.items():
                found = project.state(path)
                for version in (each for each in reversed(earlier) if matches(each, project, path, found)):
                    versions[path] = version and version.as_of(found)
                    break
            _record(part, project, {p: v for p, v in versions.items() if v != part.taken.get(p)})


def _record(part: Part, project: Tree, versions: dict[str, Version | None]) -> None:
    records: list[Record] = [("applied", path, version) for path, version in versions.items()]
    if part.base:  # A fork that discards its later changes must go back to these.
        with part.base.locked() as files:
            for path in sorted(versions, key=lambda path: path.split("/")):
                part.base.freeze(files, project, parent(path))
                part.base.copy(files, path, project)
    part.record(*records)
