"""The Jupyter server extension: the routes behind the Sandbox panel.

An *outline* is a log summed up by *group*, which is one cell or the stretch between two. A group's *rows*
are its records, without those of the cell's own start and end.

Invariants:

- Nothing here asks a kernel anything. Every answer comes from Jupyter's manager, a warden or a log.
- Every route needs a login and the authorizer's consent, and only POST changes anything.
- No route makes the event loop wait for a warden or a disk, and every answer has a bounded size.
- A notebook that is marked as written by a sandbox is neither trusted nor signed.
- Where no sandbox can run, only modules that import on any system are loaded.

Behind a Kernel Gateway, ``gateway.py`` serves the routes there, and ``remote/`` passes requests on to them.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp

_MISSING = (
    "The Sandbox panel is missing: jupyter-sandbox was installed from source without Node.js, or its build "
    "failed. Sandboxed kernels work without it. To get it, install Node.js 20.19 or later with npm, and "
    "install jupyter-sandbox again."
)


def missing_panel() -> str | None:
    """What to tell the user if JupyterLab will not find the panel."""
    from jupyter_core.paths import jupyter_path

    found = (
        Path(folder, "jupyter-sandbox/package.json").is_file() for folder in jupyter_path("labextensions")
    )
    return None if any(found) else _MISSING


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def create_personality(*, parent: Any, **options: Any) -> Any:
    """Kernel Gateway calls this for ``--api=kernel_provisioner.server``: its usual API, and the routes."""
    from .gateway import serve_after_start

    serve_after_start(parent)
    return import_module("kernel_gateway.jupyter_websocket").create_personality(parent=parent, **options)


def _load_jupyter_server_extension(app: "ServerApp") -> None:
    from jupyter_server.utils import url_path_join

    from . import renames, trust
    from .route import PREFIX

    renames.listen(app.contents_manager)
    marks: list[Callable[[], trust.MarkStore]] = []
    if sys.platform == "linux":  # Behind a gateway too, a sandbox on this machine may write the notebooks.
        from ..client.state import state_home
        from ..notebook_marks import Marks

        marks.append(lambda: Marks(state_home()))
    if app.gateway_config.gateway_enabled:
        from .remote.marks import GatewayMarks
        from .remote.routes import ROUTES as routes
        from .remote.routes import remember_kernels

        remember_kernels(app)
        gateways = GatewayMarks()
        marks.append(lambda: gateways)
    elif sys.platform != "linux":
        from .elsewhere import ROUTES as routes
    else:
        from . import changes, checkpoints, kernels, logs, persisted, ports, questions, staged

        routes = [*kernels.ROUTES, *logs.ROUTES, *changes.ROUTES, *ports.ROUTES, *persisted.ROUTES]
        routes += [*questions.ROUTES, *staged.ROUTES, *checkpoints.ROUTES]
    if marks:
        trust.distrust_marked_notebooks(app.web_app.settings, marks)
        routes = [*routes, *trust.ROUTES]
    base = app.web_app.settings["base_url"]
    handlers = [(url_path_join(base, PREFIX, path), route) for path, route in routes]
    app.web_app.add_handlers(".*$", handlers)  # type: ignore[no-untyped-call]
    if text := missing_panel():
        app.log.warning(text)
