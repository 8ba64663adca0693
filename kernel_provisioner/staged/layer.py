"""A kernel's layer: its folder, its lock, and its life."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ..errors import Code, SandboxError
from ..system import locks
from ..system.atomic import write_file
from ..system.paths import checked_name, private_directory, remove_tree
from ..undo import forks, journal, mount_store
from ..undo.tree import closing
from .part import Part

VERSION = 1
PROJECT = "project"  # The name of the project's part.
_LOCK_WAIT = 60.0  # Seconds. The gate holds the lock while it copies one file.


class Root(msgspec.Struct, frozen=True):
    """The project or a writable mount, with the rules that the kernel had for it."""

    path: str
    is_mount: bool
    protect: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16] if self.is_mount else PROJECT


class About(msgspec.Struct, frozen=True):
    v: int
    roots: tuple[Root, ...]
    protect: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    environments: tuple[str, ...] = ()

    @property
    def project(self) -> str:
        return next(each.path for each in self.roots if not each.is_mount)


class Layer:
    def __init__(self, state: Path, kernel_id: str) -> None:
        self.state, self.id = state, kernel_id
        self.folder = state / "staged" / checked_name(kernel_id)
        self.view = self.folder / "view"
        self._about = self.folder / "about.json"

    def exists(self) -> bool:
        return self._about.exists()

    def is_mixed(self) -> bool:
        """Whether the kernel has also run with a writable project, before or after a restart."""
        return (self.folder / "mixed").exists()

    def mark_mixed(self) -> None:
        (self.folder / "mixed").touch()

    def about(self) -> About:
        try:
            stored = json.loads(self._about.read_bytes())
            if stored["v"] == VERSION:
                return msgspec.convert(stored, About)
        except FileNotFoundError:
            raise SandboxError(
                'This kernel has no staged changes. It stages them only with project_mode = "staged", and '
                "they are kept for as long as its audit log.",
                code=Code.NOT_FOUND,
            ) from None
        except (ValueError, KeyError, TypeError, msgspec.ValidationError):
            pass
        raise SandboxError(
            f"{self._about} is not a file that this release can read. "
            "If a later release of jupyter-sandbox wrote it, upgrade."
        )

    def provide(self, about: About) -> None:
        """Make what is missing. A restarted kernel keeps the parts of folders that it no longer has."""
        private_directory(self.view)
        with self.locked():
            if self.exists():
                before, paths = self.about(), [each.path for each in about.roots]
                if before.project != about.project:
                    raise SandboxError(
                        f"This kernel has staged changes to {before.project}, so it cannot stage changes "
                        f"to {about.project}. Start a new kernel."
                    )
                others = [each for each in before.roots if each.path not in paths]
                about = msgspec.structs.replace(about, roots=(*about.roots, *others))
            elif journal.exists(self.applies()) or journal.mount_stores(self.applies()):
                self.mark_mixed()
            if not (self.view / "format").exists():
                self.begin_history(is_empty=True)
            for root in about.roots:
                self.part(root).create()
            write_file(self._about, json.dumps(msgspec.to_builtins(about)).encode())

    def part(self, root: Root) -> Part:
        return Part(self.folder, root.name, root.path)

    def parts(self) -> list[Part]:
        """The parts as they are now, with the project's first."""
        found = [self.part(root) for root in sorted(self.about().roots, key=lambda root: root.is_mount)]
        found = [part for part in found if part.folder.exists()]  # A rewind may go back to before one.
        for part in found:
            part.catch_up()
        return found

    @contextmanager
    def locked(self) -> Iterator[None]:
        """While this is held, the sandbox's changes wait."""
        if not self.folder.exists():
            self.about()  # It raises.
        with closing(os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)) as fd:
            if not locks.acquire(fd, timeout=_LOCK_WAIT):
                raise SandboxError(
                    "Another apply or undo, or a long copy, is still running. Try again later."
                )
            yield

    def cells(self) -> Path:
        """The undo store of the view. It knows files by their inodes, so a copied view begins a new one."""
        status = (self.view / "format").stat()
        return self.folder / "cells" / f"{status.st_ino}-{status.st_ctime_ns}"

    def applies(self, part: Part | None = None) -> Path:
        """The undo store of the folders themselves, which holds the applies."""
        store = self.state / "undo" / self.id
        return mount_store(store, part.root) if part and part.name != PROJECT else store

    def drop_earlier_cells(self) -> None:
        for each in set((self.folder / "cells").glob("*")) - {self.cells()}:
            remove_tree(each)

    def discard(self) -> None:
        """Drop all that is staged. The caller holds the lock."""
        self.begin_history(is_empty=True)
        for part in self.parts():
            part.discard()
        self.drop_earlier_cells()
        remove_tree(self.folder / "kept")

    def retire(self) -> None:
        """The kernel has ended for good, so the project need no longer be kept as it was for it."""
        for base in (self.folder / "base").glob("*"):
            forks.unregister(self.state, f"{self.id}.{base.name}")

    def remove(self) -> None:
        self.retire()
        self._about.unlink(missing_ok=True)
        remove_tree(self.folder)

    def begin_history(self, is_empty: bool = False) -> None:
        """Begin a new store for the cells. Unless the view ``is_empty``, it has changes that this lacks."""
        write_file(self.view / "format", b"%d%b\n" % (VERSION, b" empty" * is_empty))

    def untold(self) -> tuple[float, float]:
        """The times between which cells may have staged changes that the present store knows nothing of."""
        status = (path := self.view / "format").stat()
        return status.st_mtime if b"empty" in path.read_bytes() else 0, status.st_ctime


def layers(state: Path) -> list[Layer]:
    found = []
    for each in sorted(state.glob("staged/*")):
        with suppress(SandboxError):
            found.append(Layer(state, each.name))
    return found
