"""The routes of a server that has no gateway, on a system where no sandbox can run."""

from .route import ID, Answer, Refusal, Route, Routes


class KernelStatus(Route):
    async def look(self, *path: str) -> Answer:
        return {"kind": "plain" if path[0] in self.kernel_manager else "unknown"}


class Logs(Route):
    async def look(self, *path: str) -> Answer:
        raise Refusal(409, "Sandboxed kernels need Linux, so this server has no audit logs.")


class Ports(Route):
    async def look(self, *path: str) -> Answer:
        raise Refusal(409, "Sandboxed kernels need Linux, so this server has no ports to open.")

    act = look


ROUTES: Routes = [
    (f"kernels/{ID}", KernelStatus),
    (f"kernels/{ID}/(?:ports|forward|unforward)", Ports),
    ("logs", Logs),
]
