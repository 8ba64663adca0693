"""The stores of ``persist``: the packages and the home folder that outlast a project's kernels.

A store is ``persist/NAME/`` in the state directory. It holds ``about.json`` and one folder for each part.
Only guests fill those folders, so the host runs nothing in them and follows no link there.
"""

import hashlib
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..errors import SandboxError
from ..images.host import HOME, LAYER, Image, within
from ..system import linux
from ..system.atomic import write_file
from ..system.paths import private_directory, remove_tree

VERSION = 1
TARGETS = {"packages": LAYER, "home": HOME}

_ABOUT = "about.json"
_CLEARED = "cleared-"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class About(msgspec.Struct, frozen=True):
    """Kernels share a store only if all of this is the same."""

    project: str
    folder: str  # Tells the project's folder from another that later takes its path.
    project_mode: str  # A kernel that may only read must not leave code for one that may write.
    environment: str
    python: str
    v: int = VERSION

    @property
    def purpose(self) -> tuple[str, str, str]:
        """What stays the same when a store is set aside and another takes its place."""
        return self.project, self.project_mode, self.environment


@dataclass(frozen=True)
class Store:
    path: Path
    about: About

    @property
    def name(self) -> str:
        return self.path.name

    def sizes(self) -> dict[str, int]:
        """The bytes of each part that exists."""
        return {part: _size(self.path / part) for part in TARGETS if (self.path / part).is_dir()}

    def last_used(self) -> float:
        return (self.path / _ABOUT).stat().st_mtime

    def remove(self) -> None:
        """The rename comes first, so that no kernel can start on half of a store."""
        remove_tree(self.path.rename(self.path.with_name(_CLEARED + uuid.uuid4().hex)))
        for unfinished in self.path.parent.glob(f"{_CLEARED}*"):
            remove_tree(unfinished)


def stores(state: Path) -> list[Store]:
    found = []
    for about in (state / "persist").glob(f"*/{_ABOUT}"):
        if not about.parent.name.startswith(_CLEARED):
            with suppress(FileNotFoundError, msgspec.DecodeError):  # It was cleared, or is a later release's.
                found.append(Store(about.parent, msgspec.json.decode(about.read_bytes(), type=About)))
    return sorted(found, key=lambda store: (store.about.project, store.name))


def describe(project: str, project_mode: str, image: Image, image_name: str) -> About:
    layer_folder = next(name for name in image.files if within(name, [LAYER]) and name.endswith(".pth"))
    python = Path(layer_folder).parts[-3].removeprefix("python")
    folder = f"{os.stat(project).st_ino}-{linux.birth_time(project)}"
    # A name that is not UTF-8 cannot stand in JSON. The folder's number keeps two such names apart.
    shown = os.fsencode(project).decode(errors="replace")
    return About(shown, folder, project_mode, image_name if image.root else image.prefix, python)


def provide(state: Path, about: About, parts: tuple[str, ...], image: Image) -> tuple[Store, str | None]:
    """Find or make a store with these parts. The note says why an earlier store no longer applies."""
    written = msgspec.json.encode(about)
    store = Store(state / "persist" / hashlib.sha256(written).hexdigest()[:16], about)
    try:
        note = None if store.path.exists() else _set_aside(state, about)
        write_file(private_directory(store.path) / _ABOUT, written)
        for part in parts:
            folder = private_directory(store.path / part)
            folder.chmod(folder.stat().st_mode | 0o700)  # The guest may have closed it.
            if part == "packages":
                _renew_layer(folder, image)
    except OSError as error:
        raise SandboxError(
            f"persist: {store.path} cannot be prepared: {error.strerror}. "
            "`jupyter sandbox persist clear`, run in the project, removes it."
        ) from error
    return store, note


def _set_aside(state: Path, about: About) -> str | None:
    earlier = [each for each in stores(state) if each.about.purpose == about.purpose]
    if not earlier:
        return None
    last = max(earlier, key=Store.last_used)
    why = f"Python has changed from {last.about.python} to {about.python}"
    if last.about.folder != about.folder:
        why = "this is another folder than the one that earlier kernels had at this path"
    return (
        f"The packages and the home folder start empty, because {why}. The earlier ones are set aside in "
        f"{last.path}. `jupyter sandbox persist clear --set-aside`, run in the project, removes them."
    )


def _renew_layer(root: Path, image: Image) -> None:
    """Bring up to date the files that make the folder a virtual environment on top of the host's."""
    for name in (*image.files, *image.links):
        if within(name, [LAYER]):
            *above, leaf = Path(name).relative_to(LAYER).parts
            folder = _make_folders(root, above)
            try:
                _renew(folder, leaf, image.links.get(name), image.files.get(name, b""), above[-1:] == ["bin"])
            finally:
                os.close(folder)


def _make_folders(root: Path, names: list[str]) -> int:
    folder = os.open(root, _FOLDER)
    for name in names:
        try:
            with suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=folder)
            inner = os.open(name, _FOLDER, dir_fd=folder)
        finally:
            os.close(folder)
        folder = inner
    return folder


def _renew(folder: int, name: str, target: str | None, data: bytes, is_program: bool) -> None:
    with suppress(OSError):
        if target is None:
            with open(
                os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb"
            ) as file:
                if file.read(len(data) + 1) == data:
                    return
        elif os.readlink(name, dir_fd=folder) == target:
            return
    draft = f".{uuid.uuid4().hex}"
    if target is None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(draft, flags, 0o755 if is_program else 0o644, dir_fd=folder), "wb") as file:
            file.write(data)
    else:
        os.symlink(target, draft, dir_fd=folder)
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _size(root: Path) -> int:
    return sum({(status.st_dev, status.st_ino): status.st_size for status in _files(root)}.values())


def _files(root: Path) -> Iterator[os.stat_result]:
    pending = [str(root)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                elif stat.S_ISREG((status := entry.stat(follow_symlinks=False)).st_mode):
                    yield status
