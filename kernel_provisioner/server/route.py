"""What all routes share: consent, checked input, a thread for blocking work, and errors as JSON."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import msgspec
from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..errors import Code, SandboxError

PREFIX = "jupyter-sandbox/v1"
#: A gateway's routes answer with this header, which tells their 404 from that of a gateway without them.
GATEWAY_HEADER = "X-Jupyter-Sandbox"
#: A kernel's id in a route's pattern. Nothing else reaches a route, so no id can name another path.
ID = r"([A-Za-z0-9][A-Za-z0-9_.-]{0,127})"
#: The largest whole number that a browser holds exactly.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Ordinal = Annotated[int, msgspec.Meta(ge=1, le=2**53)]
Answer = Mapping[str, Any]

_T = TypeVar("_T")
# Our own, so that a slow warden or a long undo never holds up the start of a kernel.
_THREADS = ThreadPoolExecutor(max_workers=8, thread_name_prefix="jupyter-sandbox")


class Refusal(Exception):
    """An answer other than 200. Its text may quote the guest, so it stays out of the server's log."""

    def __init__(self, status: int, message: str, **more: object) -> None:
        super().__init__(message)
        self.status, self.answer = status, {"message": message, **more}


def in_thread(work: Callable[..., _T], *arguments: object) -> Awaitable[_T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


class Route(APIHandler):
    """A subclass gives ``look`` for GET or ``act`` for POST. Jupyter checks the XSRF token of each POST."""

    #: Jupyter's own resource that the route reaches. It needs consent as well as ``sandbox``.
    resource = "kernels"
    other_resources: tuple[str, ...] = ()
    # An open panel polls. That must not keep an idle server from being culled.
    _track_activity = False

    def reaches(self, kernel_id: str) -> bool:
        """Whether a list may name this kernel. It may read the disk."""
        return True

    async def look(self, *path: str) -> Answer | None:
        raise web.HTTPError(405)

    async def act(self, *path: str) -> Answer | None:
        raise web.HTTPError(405)

    @web.authenticated
    async def get(self, *path: str) -> None:
        await self._answer("read", self.look, path)

    @web.authenticated
    async def post(self, *path: str) -> None:
        self._track_activity = True
        await self._answer("write", self.act, path)

    async def _answer(
        self, action: str, work: Callable[..., Awaitable[Answer | None]], path: tuple[str, ...]
    ) -> None:
        for resource in ("sandbox", self.resource, *self.other_resources):
            if not await ensure_async(
                self.authorizer.is_authorized(self, self.current_user, action, resource)
            ):
                raise web.HTTPError(403, f"User is not authorized to {action} on resource: {resource}.")
        self.set_header("Cache-Control", "no-store")
        try:
            answer = await work(*path)
        except Refusal as refusal:
            self.set_status(refusal.status)
            answer = refusal.answer
        except (SandboxError, OSError) as error:
            self.set_status(404 if isinstance(error, SandboxError) and error.code is Code.NOT_FOUND else 409)
            answer = {"message": str(error)}
        if answer is not None:
            self.finish(json.dumps(answer, separators=(",", ":")))

    def query(self, shape: type[_T]) -> _T:
        given = {name: self.get_query_argument(name, strip=False) for name in self.request.query_arguments}
        try:
            return msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise Refusal(400, f"The query is not valid: {error}.") from None

    def body(self, shape: type[_T]) -> _T:
        try:
            return msgspec.json.decode(self.request.body or b"{}", type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refusal(400, f"The request's body is not valid: {error}.") from None


Routes = list[tuple[str, type[Route]]]
