"""The routes for staged changes: which kernels have any, what they are, and applying or discarding them."""

from dataclasses import asdict

from msgspec import Struct

from .. import undo
from ..client.state import state_home
from ..control import staging
from ..staged import Layer
from .changes import PAGE, conflict_refusal, page_of
from .route import ID, Answer, Count, Refusal, Route, Routes, in_thread

_MAX_KERNELS = 500  # The latest are listed.


class Kernels(Route):
    resource = "contents"

    async def look(self, *path: str) -> Answer:
        found = await in_thread(
            lambda: [each for each in staging.waiting(state_home()) if self.reaches(each.id)]
        )
        return {"kernels": [asdict(each) for each in found[-_MAX_KERNELS:]]}


class Staged(Route):
    resource = "contents"

    class Query(Struct):
        offset: Count = 0

    async def look(self, *path: str) -> Answer:
        return await in_thread(self._page, path[0], self.query(self.Query).offset)

    @staticmethod
    def _page(kernel_id: str, offset: int) -> Answer:
        if not (layer := Layer(state_home(), kernel_id)).exists():
            return {"staged": False, "changes": [], "total": 0, "version": ""}
        changes, version = staging.reviewed(layer)
        return {
            "staged": True,
            "changes": page_of(changes, offset),
            "total": len(changes),
            "version": version,
        }


class Apply(Route):
    resource = "contents"

    class Body(Struct, forbid_unknown_fields=True):
        paths: list[str] | None = None
        without: list[str] = []
        version: str | None = None
        force: bool = False

    async def act(self, *path: str) -> Answer:
        return await in_thread(self._apply, path[0], self.body(self.Body))

    @staticmethod
    def _apply(kernel_id: str, body: Body) -> Answer:
        if body.paths is not None and body.without:
            raise Refusal(400, "Give either the paths to apply, or those to go without.")
        warnings: list[str] = []
        state, cell = state_home(), staging.last_cell(Layer(state_home(), kernel_id))
        try:
            result = staging.apply(
                state,
                kernel_id,
                body.paths,
                without=body.without,
                version=body.version,
                force=body.force,
                warn=warnings.append,
            )
        except undo.Conflict as conflict:
            raise conflict_refusal(conflict) from None
        return {
            "applied": len(result.restored),
            "cell": cell,
            "left": [{"path": each.path, "reason": each.unrestorable} for each in result.left[:PAGE]],
            "left_total": len(result.left),
            "warnings": warnings,
        }


class Discard(Route):
    resource = "contents"

    class Body(Struct, forbid_unknown_fields=True):
        version: str | None = None

    async def act(self, *path: str) -> Answer:
        version, warnings = self.body(self.Body).version, list[str]()
        done = await in_thread(
            lambda: staging.discard(state_home(), path[0], version=version, warn=warnings.append)
        )
        return {"discarded": len(done.restored), "warnings": warnings}


ROUTES: Routes = [
    ("staged", Kernels),
    (f"logs/{ID}/staged", Staged),
    (f"logs/{ID}/apply", Apply),
    (f"logs/{ID}/discard", Discard),
]
