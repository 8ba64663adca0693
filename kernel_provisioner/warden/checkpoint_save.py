"""One checkpoint in the making: what a job checks, copies and writes for it."""

import errno
import logging
import os
import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .. import staged
from ..backends.base import Machine
from ..backends.snapshots import Snapshot
from ..checkpoints import Manifest, Store, trees
from ..checkpoints.pages import Blob, Damaged, PackReader, PackWriter
from ..errors import Code, SandboxError
from ..images.checksums import Watched
from ..images.host import Image, within
from ..policy import raising, show_size
from ..protocol import checkpoints as messages
from ..protocol.launch import Claim
from ..protocol.worker import Layout
from ..system import linux
from ..system.logs import ignoring
from ..system.paths import private_directory, remove_tree
from ..system.symlinks import relative

STAGED = "staged"  # The name of the tree that holds a staged project's changes.
_MOSTLY_NEW = 1.5  # A file that has grown by this factor is not worth comparing with its earlier version.

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Situation:
    """What the worker knows of its sandbox. A guest that is yet to be restored has no machine or layout."""

    state: Path
    claim: Claim
    image: Image
    snapshot: Snapshot
    key: str  # From ``snapshots.checkpoint_key``.
    started: int  # In nanoseconds since the epoch. The guest has opened none of the host's files before.
    machine: Machine | None
    layout: Layout | None

    @property
    def layer(self) -> staged.Layer | None:
        is_staged = self.claim.project and self.claim.policy.project_mode == "staged"
        return staged.Layer(self.state, self.claim.id) if is_staged else None

    @property
    def trees(self) -> dict[str, Path]:
        """What a checkpoint holds besides the guest's memory."""
        scratch = {name: Path(path) for name, path in self.layout.saved.items()} if self.layout else {}
        return scratch | ({STAGED: self.layer.view} if self.layer else {})


def targets(layout: Layout) -> list[bytes]:
    return [os.fsencode(share.target) for share in layout.shares]


class Save:
    """Closing it before ``finish`` has succeeded removes what it wrote."""

    def __init__(self, situation: Situation, store: Store) -> None:
        assert situation.machine and situation.layout
        self._at, self._store = situation, store
        self._machine, self._layout = situation.machine, situation.layout
        self._limit = situation.claim.policy.checkpoint_max_size
        self._id = secrets.token_hex(4)
        self._draft = store.folder / "draft" / self._id  # The runtime may still be writing for a killed job.
        self._is_finished = False

    def close(self) -> None:
        remove_tree(self._draft)
        if not self._is_finished:
            with ignoring(_log, "clean up after a save", OSError, SandboxError), self._store.changing():
                pass

    def _too_large(self) -> SandboxError:
        assert self._limit
        return SandboxError(
            f"It does not fit in checkpoint_max_size ({show_size(self._limit)}). Free some memory or scratch "
            f"space, or remove a checkpoint. {raising('checkpoint_max_size', self._limit)}",
            code=Code.REFUSED,
        )

    def _disk_full(self) -> SandboxError:
        return SandboxError(f"The disk that holds {self._store.folder} is too full. Free some space there.")

    @contextmanager
    def _within_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EDQUOT and self._limit and self._packs.added > self._limit:
                raise self._too_large() from None
            if error.errno in (errno.EDQUOT, errno.ENOSPC):
                raise self._disk_full() from None
            raise

    def begin(self, request: messages.BeginSave) -> None:
        store, base = self._store, None
        if self._limit and request.memory > self._limit:
            raise self._too_large()
        remove_tree(self._draft.parent)
        self._spared = {request.spared}
        if store.free_space() < request.memory or store.has_leftovers():
            with store.changing() as index:
                if not store.thin(index, None, {request.spared, index.latest}, request.memory):
                    raise self._disk_full()
        with store.reading() as index, suppress(Damaged):
            base = store.manifest(latest) if (latest := index.get(index.latest)) else None
        self._environment = self._loaded(request.mapped, base)
        store.reserve(self._id)
        private_directory(self._draft)
        room = min(self._limit or store.free_space(), store.free_space())
        self._packs = PackWriter(store.packs, base.blobs() if base else (), room)
        self._earlier = base.image if base else {}
        self._trees = base.trees if base else {}
        self._mapped = set(self._inodes(request.shared))
        self._opened = [] if self._at.layer else list(self._shared_files(request.opened + request.mapped))
        self._capture(folders_only=True)

    def _shared_files(self, paths: list[str]) -> Iterator[bytes]:
        """Those of the guest's ``paths`` that are files of the project or a mount, by the host's paths."""
        for share in (each for each in self._layout.shares if each.area != "scratch"):
            for path in filter(None, (relative(each, share.target) for each in paths)):
                place = f"{share.path}/{path}"
                if "\0" not in place and os.path.realpath(place) == place and os.path.lexists(place):
                    yield os.fsencode(place)

    def _host_paths(self, paths: list[str], persisted: bool) -> Iterator[str]:
        """Where the guest's ``paths`` are in scratch space, or else in the stores of ``persist``."""
        for share in self._layout.shares:
            if share.area == "scratch" and share.persists == persisted:
                for path in filter(None, (relative(each, share.target) for each in paths)):
                    if within(
                        real := os.path.realpath(f"{share.path}/{path}"), [os.path.realpath(share.path)]
                    ):
                        yield real

    def _inodes(self, paths: list[str]) -> Iterator[int]:
        for path in self._host_paths(paths, persisted=False):
            with suppress(OSError):
                yield os.lstat(path).st_ino

    def _loaded(self, mapped: list[str], base: Manifest | None) -> Watched:
        """The files that a restore would map again, and that a checkpoint does not hold."""
        image, watched = self._at.image, self._at.snapshot.loaded()
        mirrored = () if image.root else (*image.system, *image.environment)
        mapped = [each for each in mapped if "\0" not in each]
        libraries = [each for each in mapped if within(os.path.realpath(each), mirrored)]
        changed = watched.first_change() or next(filter(self._is_newer_than_guest, libraries), None)
        if changed:
            raise SandboxError(
                f"The environment has changed since the kernel started ({changed}), so it could not be "
                "restored. Restart the kernel."
            )
        known = Watched.decode(base.environment) if base else None
        return watched | Watched.take([*libraries, *self._host_paths(mapped, persisted=True)], known)

    def _is_newer_than_guest(self, path: str) -> bool:
        try:
            return time.time_ns() > max(os.stat(path).st_mtime_ns, linux.birth_time(path)) > self._at.started
        except OSError:
            return True

    def _capture(self, folders_only: bool = False) -> None:
        with self._within_room():
            self._trees = self._trees | {
                name: trees.capture(path, self._packs, self._trees.get(name, []), self._mapped)
                for name, path in self._at.trees.items()
                if path.is_dir() or not folders_only
            }

    def save_frozen(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            saving = pool.submit(self._machine.save, self._draft)
            self._capture()
            saving.result()
        if not any(self._draft.iterdir()):
            raise SandboxError(f"{self._store.folder} was mounted after the kernel started. Restart it.")

    def _pack(self, path: Path) -> Blob:
        earlier, status = self._earlier.get(path.name), path.stat()
        if status.st_nlink == 1 and (earlier is None or status.st_size > _MOSTLY_NEW * earlier.size):
            return self._packs.adopt(path)
        with open(path, "rb") as file:
            return self._packs.add(file.fileno())

    def finish(self, request: messages.FinishSave) -> messages.Checkpoint:
        with self._within_room():
            image = {path.name: self._pack(path) for path in sorted(self._draft.iterdir())}
            self._packs.finish()
        remove_tree(self._draft)
        manifest = Manifest(
            image,
            {name: self._trees[name] for name in self._at.trees},
            self._environment.encode(),
            self._at.key,
            targets(self._layout),
            msgspec.json.encode(request.tables),
            self._opened,
        )
        with closing(PackReader(self._store.packs)) as packs:
            for blob in manifest.blobs() if request.pauses else ():  # This is about to be the only copy.
                packs.check(blob)
        about = request.cell, request.label, self._packs.added, time.time(), request.automatic, request.record
        checkpoint = messages.Checkpoint(self._id, *about)
        with self._store.changing() as index:
            self._store.add(index, checkpoint, manifest)
            if not self._store.thin(index, self._limit, self._spared | {self._id}):
                raise (
                    self._too_large() if self._limit and self._store.free_space() >= 0 else self._disk_full()
                )
            index.arrive(self._id, request.cell)
            index.paused = self._id if request.pauses else None
        self._is_finished = True
        if request.pauses:
            self._store.sync()
        return checkpoint
