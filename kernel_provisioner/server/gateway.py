"""Serves the panel's routes on a Kernel Gateway, which loads no server extensions.

A gateway's only login is its token, so a kernel belongs to the token under which it was started. The state
directory also holds the kernels of other gateways and programs of the same Unix user, and for the routes here
those do not exist. ``remote/`` is the other end.
"""

import hashlib
import hmac
import os
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.utils import url_path_join
from msgspec import Struct
from tornado import web

from ..client.state import state_home
from ..errors import SandboxError
from ..notebook_marks import Marks
from . import changes, checkpoints, kernels, logs, persisted, ports, questions, staged
from .route import GATEWAY_HEADER, ID, PREFIX, Answer, Refusal, Route, in_thread
from .shared_paths import in_project
from .started import Started
from .trust import NotebookPath, check_unchanged

_SETTING = "jupyter_sandbox_gateway"
_NO_TOKEN = "This gateway has no token, so it serves no Sandbox panel. Set KG_AUTH_TOKEN."


class _Gateway:
    def __init__(self, app: Any) -> None:
        self._app = app
        self.token: str = app.auth_token
        chosen = app.config.get("SandboxProvisioner", {}).get("project")
        self.project = Path(os.path.realpath(os.path.expanduser(chosen or os.getcwd())))
        self._has_fixed_project = bool(chosen) and os.path.isabs(os.path.expanduser(chosen))
        self._start: Callable[..., Awaitable[str]] = app.kernel_manager.start_kernel
        app.kernel_manager.start_kernel = self._start_kernel

    @cached_property
    def _started(self) -> Started:
        # A slow hash, because the list's name must not give away a token that a person chose.
        digest = hashlib.pbkdf2_hmac("sha256", os.fsencode(self.token), b"jupyter-sandbox gateway", 200_000)
        return Started(state_home(), f"token-{digest[:16].hex()}")

    def owns(self, kernel_id: str) -> bool:
        return kernel_id in self._app.kernel_manager or (bool(self.token) and kernel_id in self._started)

    async def _start_kernel(self, **options: Any) -> str:
        # Jupyter lets a request choose the id. The id of another's kernel would bring its log, its undo data
        # and, if it is paused, its memory.
        wanted = options.get("kernel_id")
        if wanted is not None and not await in_thread(self.owns, str(wanted)):
            raise web.HTTPError(403, "A client cannot choose the id of a new kernel. Leave kernel_id out.")
        # Where the client's folder is the project too, as with Lima, a kernel starts beside its notebook.
        folder = (options.get("env") or {}).get("KERNEL_WORKING_DIR")
        if self._has_fixed_project and isinstance(folder, str):
            found = await in_thread(in_project, self.project, folder)
            if found and os.path.isdir(found):
                options["cwd"] = found
        kernel_id = await self._start(**options)
        try:
            if self.token:
                await in_thread(lambda: self._started.add(kernel_id))
        except (SandboxError, OSError) as error:
            self._app.log.warning("The panel will not list kernel %s once it has ended: %s", kernel_id, error)
        return kernel_id


class _Guarded(JupyterHandler):
    """Comes before each route, and lets through only the token's holder, to only that token's kernels."""

    @property
    def gateway(self) -> _Gateway:
        gateway: _Gateway = self.settings[_SETTING]
        return gateway

    def reaches(self, kernel_id: str) -> bool:
        return self.gateway.owns(kernel_id)

    def set_default_headers(self) -> None:
        super().set_default_headers()
        self.set_header(GATEWAY_HEADER, "1")

    async def prepare(self) -> None:  # type: ignore[override]
        # A gateway sets a login cookie, and checks no XSRF token. So only this header counts, which no page
        # on another site can make a browser send.
        given = self.request.headers.get("Authorization", "").encode(errors="replace")
        if not self.gateway.token:
            return self._refuse(501, {"message": _NO_TOKEN})
        if not hmac.compare_digest(given, f"token {self.gateway.token}".encode(errors="replace")):
            return self._refuse(401, {"message": "The request does not have the gateway's token."})
        await super().prepare()
        try:
            if self.path_args and not await in_thread(self.reaches, self.path_args[0]):
                if isinstance(self, kernels.KernelStatus):
                    return self._refuse(200, {"kind": "unknown"})
                return self._refuse(
                    404, {"message": "The gateway has started no such kernel for this token."}
                )
        except (SandboxError, OSError) as error:
            return self._refuse(409, {"message": str(error)})

    def _refuse(self, status: int, answer: dict[str, str]) -> None:
        self.set_status(status)
        self.finish(answer)

    def _log(self) -> None:
        """Tornado logs each request, and an open panel makes several in a second."""
        if self.request.method != "GET" or self.get_status() >= 400:
            super()._log()


class _MarkRoute(Route):
    """A client knows a notebook by its absolute path, which is ours only if the two share the folder."""

    resource = "contents"
    gateway: _Gateway

    def written(self, clients_path: str) -> float | None:
        found = in_project(self.gateway.project, clients_path)
        return Marks(state_home()).written(found) if found else None


class _Mark(_MarkRoute):
    class Query(Struct):
        path: NotebookPath

    async def look(self, *path: str) -> Answer:
        return {"written": await in_thread(self.written, self.query(self.Query).path)}


class _ClearMark(_MarkRoute):
    class Body(Struct, forbid_unknown_fields=True):
        path: NotebookPath
        sha256: str

    async def act(self, *path: str) -> Answer:
        await in_thread(self._clear, self.body(self.Body))
        return {}

    def _clear(self, body: Body) -> None:
        if not (found := in_project(self.gateway.project, body.path)) or self.written(found) is None:
            return
        try:
            check_unchanged(found, "sha256", body.sha256)
        except (Refusal, FileNotFoundError):
            raise Refusal(
                409,
                "The gateway has another version of this notebook at the same path. Review that one, and run "
                "`jupyter sandbox notebooks --clear` on it there.",
            ) from None
        Marks(state_home()).clear(found)


class _CarryMark(_MarkRoute):
    class Body(Struct, forbid_unknown_fields=True):
        old: NotebookPath
        new: NotebookPath

    async def act(self, *path: str) -> Answer:
        await in_thread(self._carry, self.body(self.Body))
        return {}

    def _carry(self, body: Body) -> None:
        old, new = (in_project(self.gateway.project, each) for each in (body.old, body.new))
        if old and new:
            Marks(state_home()).carry(old, new)
        elif self.written(body.old) is not None:
            raise Refusal(409, "The gateway keeps marks only within its project.")


def _routes() -> list[tuple[str, Any]]:
    modules = (kernels, logs, changes, persisted, questions, staged, checkpoints)
    return [
        *(each for module in modules for each in module.ROUTES),
        # A port is opened for a browser on this machine, so there is no `forward`.
        (f"kernels/{ID}/ports", ports.Ports),
        (f"kernels/{ID}/unforward", ports.Unforward),
        ("marks", _Mark),
        ("marks/clear", _ClearMark),
        ("marks/carry", _CarryMark),
    ]


def serve_after_start(app: Any) -> None:
    """Add the routes once the gateway has made its web application. It has no hook at that point."""
    make_web_app = app.init_webapp

    def make_web_app_and_serve() -> None:
        make_web_app()
        _serve(app)

    app.init_webapp = make_web_app_and_serve


def _serve(app: Any) -> None:
    # The callers of a gateway in notebook-http mode may use one notebook's API, and no kernel.
    modules = [each.__module__ for each in type(app.personality).__mro__]
    if _SETTING in app.web_app.settings or "kernel_gateway.jupyter_websocket" not in modules:
        return
    app.web_app.settings[_SETTING] = _Gateway(app)
    handlers = [
        (url_path_join("/", app.base_url, PREFIX, path), type(route.__name__, (_Guarded, route), {}))
        for path, route in _routes()
    ]
    app.web_app.add_handlers(".*$", handlers)
    if not app.auth_token:
        app.log.warning(_NO_TOKEN)
