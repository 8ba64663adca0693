"""One folder's share of a layer: its files, and the ledger of the names that it has taken.

taken     path, version    the name had this version when the sandbox first touched it
applied   path, version    the project was given this version, or with null has lost the name
released  path             the name shows as the project has it again
discarded                  so do all names
"""

import os
import stat
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..system.atomic import replacing
from ..system.paths import private_directory, remove_tree
from ..undo.forks import Base
from ..undo.journal import Record
from ..undo.ledger import Ledger
from ..undo.originals import copy_contents
from ..undo.tree import Tree, checked_path, closing, with_permissions
from .versions import Version

# An earlier version up to this size is kept, so that it can be shown and patched after the project moves on.
MAX_KEPT = 8 * 1024 * 1024


class Part:
    def __init__(self, layer: Path, name: str, root: str) -> None:
        self.name, self.root = name, root
        self.folder = layer / "view" / name
        self.files, self.draft = self.folder / "files", self.folder / "draft"
        self.taken: dict[str, Version] = {}
        self.earlier: dict[str, list[Version | None]] = {}  # For an applied name, each version that it had.
        self._layer = layer
        self._ledger = Ledger(self.folder / "taken")

    @cached_property
    def base(self) -> Base | None:
        folder = self._layer / "base" / self.name
        return Base(folder) if folder.exists() else None

    def create(self) -> None:
        """Make the part, unless it exists."""
        if self._ledger.path.exists():
            return
        self._reset(private_directory(self.files))
        with replacing(self._ledger.path, draft=self.draft) as draft:
            Ledger(draft).create()

    def open(self) -> Tree:
        return Tree.own(self.files)

    def catch_up(self) -> bool:
        """Read what others have added to the ledger. Returns whether that includes a discard."""
        discarded = False
        for kind, *fields in self._ledger.news():
            if kind == "discarded":
                discarded = True
                self.taken.clear()
                self.earlier.clear()
                continue
            path = checked_path(fields[0])
            version = Version(*fields[1]) if kind != "released" and fields[1] else None
            if kind == "applied":
                self.earlier.setdefault(path, [self.taken.get(path)]).append(version)
            else:
                self.earlier.pop(path, None)
            if version:
                self.taken[path] = version
            else:
                self.taken.pop(path, None)
        return discarded

    def record(self, *records: Record) -> None:
        """The caller holds the layer's lock, and has caught up since it took it."""
        self._ledger.append(*records)
        self.catch_up()

    def kept(self, version: Version) -> Path:
        return self._layer / "kept" / (version.digest or "none")

    def keep(self, version: Version, fd: int) -> None:
        if version.size > MAX_KEPT or (path := self.kept(version)).exists():
            return
        with (
            suppress(OSError),  # It is missed only if the project's file changes too, and diff then says so.
            replacing(path, draft=private_directory(path.parent) / "new") as draft,
            closing(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)) as copy,
        ):
            copy_contents(fd, copy, version.size)

    def discard(self) -> None:
        self.record(("discarded",))
        with closing(os.open(self.files, os.O_PATH)) as fd, with_permissions(fd, stat.S_IRWXU):
            for each in list(self.files.iterdir()):
                remove_tree(each) if stat.S_ISDIR(each.lstat().st_mode) else each.unlink()
        self._reset(self.files)
        self.record(("discarded",))  # A running gate now measures the part again.

    def _reset(self, files: Path) -> None:
        """The top of ``files`` stands for the folder itself."""
        with suppress(FileNotFoundError):
            files.chmod(stat.S_IMODE(os.stat(self.root).st_mode) | 0o500)
