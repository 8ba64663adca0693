"""The routes for a running kernel's ports."""

import os
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from ..control import sandboxes
from ..protocol.control import HUB_VARIABLE, ON_A_HUB
from .route import ID, Answer, Refusal, Route, Routes, in_thread

_LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip")
_ELSEWHERE = (
    "Jupyter is reached through a proxy, or under a name other than localhost. A sandbox's page needs a host "
    "name of its own, which it has only on Jupyter's machine. Open Jupyter there at localhost, or run "
    "`jupyter sandbox forward ID PORT` there and tunnel the port that it prints with `ssh -L`."
)


class _Port(msgspec.Struct, forbid_unknown_fields=True):
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class _PortRoute(Route):
    def obstacle(self) -> str | None:
        """Why the browser that sent this request could not open any port."""
        if HUB_VARIABLE in os.environ:
            return ON_A_HUB
        name = urlsplit(f"//{self.request.host}").hostname or ""
        local = name in _LOCAL_NAMES or name.endswith(".localhost")
        proxied = any(each in self.request.headers for each in _PROXY_HEADERS)
        return None if local and not proxied else _ELSEWHERE


class Ports(_PortRoute):
    async def look(self, *path: str) -> Answer:
        """It gives no address, because the right to read a kernel is not the right to use its servers."""
        ports = await in_thread(lambda: sandboxes.get(path[0]).ports())
        return {"ports": msgspec.to_builtins(ports), "obstacle": self.obstacle()}


class Forward(_PortRoute):
    async def act(self, *path: str) -> Answer:
        body = self.body(_Port)
        if obstacle := self.obstacle():
            raise Refusal(409, obstacle)
        return {"url": (await in_thread(lambda: sandboxes.get(path[0]).forward(body.port))).browser_url}


class Unforward(Route):
    async def act(self, *path: str) -> Answer:
        body = self.body(_Port)
        await in_thread(lambda: sandboxes.get(path[0]).unforward(body.port))
        return {}


ROUTES: Routes = [
    (f"kernels/{ID}/ports", Ports),
    (f"kernels/{ID}/forward", Forward),
    (f"kernels/{ID}/unforward", Unforward),
]
