"""A job: the child of a worker that writes and reads a kernel's checkpoints, with the user's rights."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import assert_never

from .. import staged, undo
from ..checkpoints import Manifest, Store, store_folder, trees
from ..checkpoints.pages import Damaged, PackReader
from ..errors import SandboxError
from ..images.checksums import Watched
from ..ipc.link import Link, LinkClosed
from ..protocol import checkpoints as messages
from ..protocol.base import Done
from ..protocol.worker import Layout
from ..system import linux, locks
from ..system.paths import private_directory, remove_tree
from .checkpoint_save import STAGED, Save, Situation, targets

_MAX_LISTED = 2000  # Changes in one reply.


def run(connection: socket.socket, situation: Situation) -> None:
    link: Link[messages.ToJob] = Link(connection, "warden", messages.ToJob)
    with ExitStack() as stack, suppress(LinkClosed):
        job = _Job(situation, stack)
        while True:
            link.answer(link.receive(), job.handle)


def _override_modes() -> None:
    """A guest can make files that their owner cannot read. The root of a user namespace can."""
    if os.geteuid():
        linux.enter_namespaces()


class _Job:
    def __init__(self, situation: Situation, stack: ExitStack) -> None:
        self._at, self._stack = situation, stack
        self._store = Store(store_folder(situation.state, situation.claim.id))

    def handle(self, request: messages.ToJob) -> Done:
        try:
            return self._handle(request)
        except Damaged as error:
            raise SandboxError(f"It is damaged: {error}.") from None
        except OSError as error:
            raise SandboxError(f"{error.filename or self._store.folder}: {error.strerror}.") from None

    def _handle(self, request: messages.ToJob) -> Done:
        match request:
            case messages.BeginSave():
                _override_modes()
                self._stack.enter_context(self._writing())
                self._save = self._stack.enter_context(closing(Save(self._at, self._store)))
                self._save.begin(request)
            case messages.SaveFrozen():
                self._save.save_frozen()
            case messages.FinishSave():
                return messages.Taken(self._save.finish(request))
            case messages.Unpack():
                return self._unpack(request)
            case messages.UndoTo():
                return self._undo(request)
            case messages.PutBack():
                _override_modes()
                self._put_back(request)
            case messages.Arrive(id, cell):
                if self._store.folder.exists():
                    with self._writing(), self._store.changing() as index:
                        remove_tree(self._store.folder / "image")  # Of jobs that were killed.
                        index.arrive(id, cell)
            case messages.AbandonFork():
                staged.Layer(self._at.state, self._at.claim.id).remove()
                remove_tree(self._store.folder)
            case messages.Drop(wanted):
                with self._writing(), self._store.changing() as index:
                    if (id := index.find(wanted).checkpoint.id) == index.paused:
                        raise SandboxError("The kernel is paused in that checkpoint. Resume it first.")
                    index.remove(id)
            case messages.Label(id, label):
                with self._writing(), self._store.changing() as index:
                    index.move_label(label, id)
            case _:
                assert_never(request)
        return Done()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A job whose save has failed may still be cleaning up when the next one starts."""
        self._store.create()
        with locks.locked(self._store.folder / "writer"):
            yield

    def _unpack(self, request: messages.Unpack) -> messages.Unpacked:
        at, source = self._at, Store(store_folder(self._at.state, request.kernel))
        with source.reading() as index, closing(PackReader(source.packs)) as packs:
            manifest = source.manifest(listed := index.find(request.wanted))
            if manifest.key != at.key:
                raise SandboxError(
                    "It was taken with another runtime, processor or Python environment, or with other "
                    "values of `isolation`, `image`, `cpus`, `preload`, `env` or, for a microVM, `memory`."
                )
            if changed := (Watched.decode(manifest.environment) or Watched()).first_change():
                raise SandboxError(f"The environment has changed since it was taken: {changed} differs.")
            if request.kernel != at.claim.id and at.claim.policy.persist and at.claim.project:
                raise SandboxError(
                    "A fork would share what `persist` keeps with its parent. Turn `persist` off."
                )
            was_staged = STAGED in manifest.trees  # Only a fork may gain a layer, and none may lose one.
            if was_staged != bool(at.layer) and (was_staged or request.kernel == at.claim.id):
                raise SandboxError("It was taken with another value of `project_mode`.")
            if at.layout:
                _check_shares(manifest, at.layout)
            if request.dry_run:
                return messages.Unpacked(listed.checkpoint, "", manifest.gate_tables)
            places = at.trees if at.layout else {}
            for name, entries in manifest.trees.items():  # The present files go only if these are sound.
                for blob in trees.changed(places[name], entries) if name in places else ():
                    packs.check(blob)
            remove_tree(self._store.folder / "image")  # A restore that has failed may have left its files.
            folder = private_directory(self._store.folder / "image" / secrets.token_hex(4))
            self._stack.callback(remove_tree, folder)
            for name, blob in manifest.image.items():
                with open(folder / name, "xb") as file:
                    packs.write(blob, file.fileno())
        return messages.Unpacked(listed.checkpoint, str(folder), manifest.gate_tables)

    def _put_back(self, request: messages.PutBack) -> None:
        layout, source = self._at.layout, Store(store_folder(self._at.state, request.origin.kernel))
        assert layout
        with source.reading() as index, closing(PackReader(source.packs)) as packs:
            manifest = source.manifest(index.find(request.origin.checkpoint))
            _check_shares(manifest, layout)
            is_own = request.origin.kernel == self._at.claim.id
            if not (is_own or self._at.layer) and (roots := _writable(layout)):
                raise SandboxError(
                    f"A fork would share {roots[0]} with its parent, because only a sandbox with a writable "
                    "project can stage its changes. Make that mount read-only."
                )
            for place in (each for each in manifest.opened if is_own and not os.path.lexists(each)):
                raise SandboxError(f"It had {os.fsdecode(place)!r} open, which is gone. Put that back first.")
            for name, path in layout.saved.items():
                trees.put_back(Path(path), manifest.trees[name], packs)
            if (layer := self._at.layer) and not is_own:
                self._seed(request.origin.kernel, manifest, layout, packs)
            elif layer and request.project:
                with layer.locked():
                    trees.put_back(layer.view, manifest.trees[STAGED], packs)
                    layer.begin_history()

    def _seed(self, parent: str, manifest: Manifest, layout: Layout, packs: PackReader) -> None:
        """Give a fork the project as it was at the checkpoint."""
        at, view = self._at, None
        if STAGED in manifest.trees:
            view = private_directory(self._store.folder / "image" / STAGED)
            self._stack.callback(remove_tree, view)
            trees.put_back(view, manifest.trees[STAGED], packs)
        roots, positions = _writable(layout), manifest.gate_tables.files.positions
        staged.seed(at.state, at.claim.id, parent, roots, positions, view, at.claim.policy.disk)

    def _undo(self, request: messages.UndoTo) -> messages.Undone:
        store = self._at.state / "undo" / self._at.claim.id
        if self._at.layer:  # Its changes come back with the layer. This store holds only what was applied.
            applied = ["Changes were applied to the project since, and would stay applied."]
            return messages.Undone(warnings=[] if undo.positions(store) == request.positions else applied)
        try:
            result = undo.undo_to(store, request.positions, request.force, request.dry_run)
        except undo.Conflict as conflict:
            return messages.Undone([(each.path, each.reason) for each in conflict.conflicts[:_MAX_LISTED]])
        restored, left = (
            [each.to_json() for each in changes[:_MAX_LISTED]] for changes in (result.restored, result.left)
        )
        return messages.Undone([], restored, left, result.gaps, len(result.restored))


def _writable(layout: Layout) -> list[str]:
    return [share.path for share in layout.shares if share.writable and share.area != "scratch"]


def _check_shares(manifest: Manifest, layout: Layout) -> None:
    if manifest.shares != targets(layout):
        raise SandboxError("It was taken with another project, or other values of `mounts` or `persist`.")
