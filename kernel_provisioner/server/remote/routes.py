"""Passes the panel's requests on to the gateway."""

import hashlib
import os
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from jupyter_core.paths import jupyter_data_dir
from jupyter_core.utils import ensure_async

from ...locations import own_state
from .. import renames
from ..route import ID, PREFIX, Answer, Refusal, Route, in_thread
from ..started import Started
from ..watching import Watcher
from . import connection

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp

_LOGIN_ARGUMENTS = ("token", "_xsrf")  # They are this server's, and the gateway must not learn them.


def _started(base_url: str) -> Started:
    """The servers of a Hub's users have different base URLs, even where they share a Unix account."""
    name = hashlib.sha256(base_url.encode()).hexdigest()[:32]
    return Started(own_state(os.environ, jupyter_data_dir()), f"server-{name}")


def _model(manager: Any, kernel_id: str) -> dict[str, Any] | None:
    """The gateway's word on a kernel. Jupyter keeps a manager without one for any id that it is given."""
    model: dict[str, Any] | None = manager.get_kernel(kernel_id).kernel if kernel_id in manager else None
    return model


def remember_kernels(app: "ServerApp") -> None:
    """Note each kernel that this server starts, with its notebook, which the gateway never learns."""
    manager: Any = app.kernel_manager
    start = manager.start_kernel

    async def start_kernel(**options: Any) -> str:
        kernel_id: str = await start(**options)
        notebook = (options.get("env") or {}).get("JPY_SESSION_NAME")
        try:
            if _model(manager, kernel_id):
                await in_thread(_started(app.base_url).add, kernel_id, notebook)
        except OSError as error:
            app.log.warning("The panel will not list kernel %s once it has ended: %s", kernel_id, error)
        return kernel_id

    manager.start_kernel = start_kernel


class _Forwarded(Route):
    """The same route on the gateway gives the answer."""

    def reaches(self, kernel_id: str) -> bool:
        return bool(_model(self.kernel_manager, kernel_id)) or kernel_id in _started(self.base_url)

    async def route(self, *path: str) -> str:
        if path and not await in_thread(self.reaches, path[0]):
            raise Refusal(404, "This server has started no such kernel on its gateway.")
        return self.request.path.rpartition(f"/{PREFIX}/")[2]

    async def forward(self, *path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        names = [each for each in self.request.query_arguments if each not in _LOGIN_ARGUMENTS]
        query = {name: self.get_query_argument(name, strip=False) for name in names}
        status, answer = await connection.ask(await self.route(*path), query, body)
        self.set_status(status)
        return answer

    async def look(self, *path: str) -> Answer | None:
        return await self.forward(*path)

    async def act(self, *path: str) -> Answer:
        return await self.forward(*path, body=self.body(dict[str, Any]))


class _Contents(_Forwarded):
    resource = "contents"


class _Checkpoints(_Contents):
    other_resources = ("kernels",)


def _check(answer: Answer, shape: type) -> None:
    try:
        msgspec.convert(answer, shape)
    except (msgspec.ValidationError, UnicodeError):
        raise connection.not_understood() from None


class _Status(msgspec.Struct):
    """What the panel needs in order to say how safe a kernel is."""

    isolation: str
    outputs: str
    weaker: list[str]
    allow_hosts: list[str]
    cpu: float


class KernelStatus(_Forwarded):
    class Shape(msgspec.Struct):
        kind: Literal["running", "stopped", "plain", "unknown"]

    async def look(self, *path: str) -> Answer:
        if not await in_thread(self.reaches, path[0]):
            return {"kind": "unknown"}
        remote = {"kind": "remote", "gateway": connection.place()}
        try:
            answer = await self.forward(*path)
        except connection.NotServed as error:
            if not (model := _model(self.kernel_manager, path[0])):
                raise
            return remote | {"listed_as_sandboxed": await self._is_listed(model), "reason": str(error)}
        _check(answer, self.Shape)
        if answer["kind"] == "plain":
            return remote | {"listed_as_sandboxed": False}
        if answer["kind"] == "running":
            _check(answer.get("status", {}), _Status)
        return answer | {"gateway": connection.place()}

    async def _is_listed(self, model: dict[str, Any]) -> bool:
        specs = await ensure_async(self.kernel_spec_manager.get_all_specs())
        metadata = specs.get(str(model.get("name")), {}).get("spec", {}).get("metadata", {})
        return bool(metadata.get("kernel_provisioner", {}).get("provisioner_name") == "sandbox-provisioner")


class _Listed(msgspec.Struct):
    id: str


class _Log(_Listed):
    state: Literal["live", "closed", "crashed", "damaged"]
    cells: int


class Logs(_Forwarded):
    class Shape(msgspec.Struct):
        logs: list[_Log]
        more: bool

    async def look(self, *path: str) -> Answer:
        _check(answer := await self.forward(), self.Shape)
        return {"logs": await in_thread(self._own, answer["logs"]), "more": answer["more"]}

    def _own(self, logs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The notebooks are on this machine, so the gateway has no say in which file a log leads to."""
        started, root = _started(self.base_url), Path(self.contents_manager.root_dir)
        return [
            log | renames.whereabouts(started.notebook(log["id"]), str(log.get("started")), root)
            for log in logs
            if self.reaches(log["id"])
        ]


class StagedKernels(_Contents):
    class Shape(msgspec.Struct):
        kernels: list[_Listed]

    async def look(self, *path: str) -> Answer:
        _check(answer := await self.forward(), self.Shape)
        own = await in_thread(lambda: [each for each in answer["kernels"] if self.reaches(each["id"])])
        return {"kernels": own}


class Export(_Forwarded):
    async def look(self, *path: str) -> None:
        try:
            status, data = await connection.fetch(await self.route(*path))
        except connection.TooLarge as error:
            raise Refusal(502, f"{error} Run `jupyter sandbox audit export {path[0]}` there.") from None
        if status != 200:
            connection.decode(status, data)
            raise connection.not_understood()
        self.set_attachment_header(f"audit-{path[0]}.jsonl")
        self.finish(data, set_content_type="application/jsonl")


def _no_ports() -> str:
    text = f"This kernel's ports can be opened only on the machine of its gateway, {connection.place()}."
    return f"{text} Run `jupyter sandbox forward ID PORT` there."


class Ports(_Forwarded):
    async def look(self, *path: str) -> Answer:
        return await self.forward(*path) | {"obstacle": _no_ports()}


class Forward(Route):
    async def act(self, *path: str) -> Answer:
        """The gateway is not asked, because the browser would open whatever address it gave."""
        raise Refusal(409, _no_ports())


class _Question(msgspec.Struct):
    id: str
    host: str
    port: int
    cell: int | None
    rule: str
    kind: Literal["loopback", "private"] | None
    seconds_left: float


class Questions(Watcher):
    class Message(msgspec.Struct):
        questions: list[_Question]

    def has_kernel(self, kernel_id: str) -> bool:
        return bool(_model(self.kernel_manager, kernel_id))

    async def watch(self, kernel_id: str) -> None:
        # The page connects again when this ends, and the kernel's status shows what is wrong.
        with (
            suppress(connection.Failure, msgspec.DecodeError, UnicodeError),
            closing(await connection.connect(f"kernels/{kernel_id}/questions")) as gateway,
        ):
            while (sent := await gateway.read_message()) is not None:
                await self.write_message(msgspec.json.encode(msgspec.json.decode(sent, type=self.Message)))


ROUTES: list[tuple[str, Any]] = [
    (f"kernels/{ID}", KernelStatus),
    (f"kernels/{ID}/(?:allow|revoke|answer|extend|stop|unforward|persisted|persisted/clear)", _Forwarded),
    (f"kernels/{ID}/(?:checkpoints?|checkpoints/remove|rewind|resume|outcome)", _Checkpoints),
    (f"kernels/{ID}/ports", Ports),
    (f"kernels/{ID}/forward", Forward),
    (f"kernels/{ID}/questions", Questions),
    ("logs", Logs),
    (f"logs/{ID}/(?:groups|rows|verify|records/[1-9][0-9]{{0,14}})", _Forwarded),
    (f"logs/{ID}/export", Export),
    (f"logs/{ID}/(?:changes|undo|staged|apply|discard)", _Contents),
    ("staged", StagedKernels),
]
