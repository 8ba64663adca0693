"""Keeps Jupyter from trusting a notebook that a sandbox wrote, and serves the routes for its mark.

Jupyter trusts a notebook whose contents it has signed, and signs one at each save if its cells are trusted.
A sandbox can put signed contents back, so while a notebook is marked its signature is neither read nor made.
Jupyter has no hook for that, so this module wraps four methods of the server's contents manager.

The marks are those of this machine's sandboxes, of a gateway's, or both. This module imports on any system.
"""

import hashlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Protocol

from jupyter_server.services.contents.fileio import FileManagerMixin
from msgspec import Meta, Struct
from tornado import web

from ..errors import SandboxError
from .route import Answer, Refusal, Route, Routes, in_thread

NotebookPath = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
_SETTING = "jupyter_sandbox_marks"


class MarkStore(Protocol):
    def written(self, path: str) -> float | None: ...
    def clear(self, path: str) -> None: ...
    def carry(self, old: str, new: str) -> None: ...


#: Each gives a store. That may block or fail, as it does when the machine's service is down.
Stores = Sequence[Callable[[], MarkStore]]


def distrust_marked_notebooks(settings: dict[str, Any], stores: Stores) -> None:
    settings[_SETTING], contents = stores, settings["contents_manager"]
    if isinstance(contents, FileManagerMixin):  # Only notebooks that are files can be written by a sandbox.
        _Distrust(contents, stores)


def _written(stores: Stores, file: str) -> float | None:
    return next((time for store in stores if (time := store().written(file)) is not None), None)


def check_unchanged(file: str, algorithm: str, seen: str) -> None:
    with open(file, "rb") as opened:
        if hashlib.file_digest(opened, algorithm).hexdigest() != seen:
            raise Refusal(409, "The notebook has changed on disk. Reload it, and review it again.")


class _Distrust:
    def __init__(self, contents: Any, stores: Stores) -> None:
        self._contents, self._stores = contents, stores
        self._mark_trusted_cells, contents.mark_trusted_cells = contents.mark_trusted_cells, self._load
        self._check_and_sign, contents.check_and_sign = contents.check_and_sign, self._save
        self._rename, contents.rename = contents.rename, self.rename
        self._copy, contents.copy = contents.copy, self.copy

    def _load(self, nb: Any, path: str = "") -> None:
        if self._is_marked(path):
            self._contents.notary.mark_cells(nb, False)
        else:
            self._mark_trusted_cells(nb, path)

    def _save(self, nb: Any, path: str = "", **options: Any) -> None:
        if not self._is_marked(path):
            self._check_and_sign(nb, path, **options)

    def rename(self, old_path: str, new_path: str) -> Any:
        return _then(self._rename(old_path, new_path), lambda _: self._carry(old_path, new_path))

    def copy(self, from_path: str, to_path: str | None = None) -> Any:
        return _then(self._copy(from_path, to_path), lambda model: self._carry(from_path, model["path"]))

    def _is_marked(self, path: str) -> bool:
        """Jupyter calls this on its event loop, as it does its own store of signatures."""
        try:
            return _written(self._stores, _os_path(self._contents, path)) is not None
        except (SandboxError, OSError) as error:
            self._contents.log.warning("Not trusting %r, as its mark cannot be read: %s", path, error)
            return True

    def _carry(self, old: str, new: str) -> None:
        try:
            for store in self._stores:
                store().carry(_os_path(self._contents, old), _os_path(self._contents, new))
        except (SandboxError, OSError) as error:
            self._contents.log.warning(
                "If a sandbox wrote %r, %r may have lost that mark: %s", old, new, error
            )


def _then(result: Any, follow_up: Callable[[Any], None]) -> Any:
    """Call ``follow_up`` with the result of a method that may or may not be a coroutine function."""

    async def later(pending: Awaitable[Any]) -> Any:
        await in_thread(follow_up, value := await pending)
        return value

    if inspect.isawaitable(result):
        return later(result)
    follow_up(result)
    return result


def _os_path(contents: Any, path: str) -> str:
    return str(contents._get_os_path(path.strip("/")))


class _NotebookRoute(Route):
    resource = "contents"

    def os_path(self, path: str) -> str | None:
        """The notebook's file, or None if this server's notebooks are not files."""
        if not isinstance(self.contents_manager, FileManagerMixin):
            return None
        try:
            return _os_path(self.contents_manager, path)
        except web.HTTPError:
            raise Refusal(404, "That path is outside the folder that this server serves.") from None


class NotebookMark(_NotebookRoute):
    class Query(Struct):
        path: NotebookPath

    async def look(self, *path: str) -> Answer:
        file = self.os_path(self.query(self.Query).path)
        written = await in_thread(_written, self.settings[_SETTING], file) if file else None
        return {"written": datetime.fromtimestamp(written, UTC).isoformat() if written else None}


class ClearMark(_NotebookRoute):
    class Body(Struct, forbid_unknown_fields=True):
        path: NotebookPath
        hash: str | None = None  # The contents API's hash of the version that the person has seen.

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        if file := self.os_path(body.path):
            await in_thread(self._clear, file, body.hash)
        return {}

    def _clear(self, file: str, seen: str | None) -> None:
        if seen is not None:
            contents: Any = self.contents_manager
            check_unchanged(file, contents.hash_algorithm, seen)
        for store in self.settings[_SETTING]:
            store().clear(file)


ROUTES: Routes = [("notebooks/mark", NotebookMark), ("notebooks/clear", ClearMark)]
