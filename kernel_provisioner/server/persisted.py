"""The routes for what ``persist`` keeps of a running kernel."""

from ..client.state import state_home
from ..control import persisted
from .route import ID, Answer, Route, Routes, in_thread


class Persisted(Route):
    async def look(self, *path: str) -> Answer:
        store = await in_thread(lambda: persisted.of_kernel(state_home(), path[0]))
        return {"sizes": await in_thread(store.sizes) if store else None}


class Clear(Route):
    async def act(self, *path: str) -> Answer:
        """The kernel's folders stop working, so the caller must restart it."""
        await in_thread(self._clear, path[0])
        return {}

    @staticmethod
    def _clear(kernel_id: str) -> None:
        if store := persisted.of_kernel(state := state_home(), kernel_id):
            persisted.clear(state, [store], restarting=kernel_id)


ROUTES: Routes = [(f"kernels/{ID}/persisted", Persisted), (f"kernels/{ID}/persisted/clear", Clear)]
