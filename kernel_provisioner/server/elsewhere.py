"""The routes of a server that runs no sandbox itself: one behind a gateway, or on another system."""

from typing import Any
from urllib.parse import urlsplit

from jupyter_core.utils import ensure_async
from jupyter_server.gateway.gateway_client import GatewayClient

from .route import ID, Answer, Refusal, Route, Routes


def _gateway() -> str | None:
    """The gateway's host and port. The rest of its URL may hold a password."""
    client = GatewayClient.instance()
    return urlsplit(client.url or "").netloc.rpartition("@")[2] if client.gateway_enabled else None


class KernelStatus(Route):
    async def look(self, *path: str) -> Answer:
        (kernel_id,) = path
        if kernel_id not in self.kernel_manager:
            return {"kind": "unknown"}
        if not (gateway := _gateway()):
            return {"kind": "plain"}
        # The gateway's own word. The manager's `kernel_name` stays at its default.
        remote: Any = self.kernel_manager.get_kernel(kernel_id)
        name = str((remote.kernel or {}).get("name"))
        specs = await ensure_async(self.kernel_spec_manager.get_all_specs())
        metadata = specs.get(name, {}).get("spec", {}).get("metadata", {})
        listed = metadata.get("kernel_provisioner", {}).get("provisioner_name") == "sandbox-provisioner"
        return {"kind": "remote", "gateway": gateway, "listed_as_sandboxed": listed}


class Logs(Route):
    async def look(self, *path: str) -> Answer:
        if gateway := _gateway():
            raise Refusal(409, f"The audit logs are on the machine of the kernel gateway, {gateway}.")
        raise Refusal(409, "Sandboxed kernels need Linux, so this server has no audit logs.")


class Ports(Route):
    async def look(self, *path: str) -> Answer:
        if gateway := _gateway():
            text = f"This kernel's ports can be opened only on the machine of its gateway, {gateway}."
            raise Refusal(409, f"{text} Run `jupyter sandbox forward ID PORT` there.")
        raise Refusal(409, "Sandboxed kernels need Linux, so this server has no ports to open.")

    act = look


ROUTES: Routes = [
    (f"kernels/{ID}", KernelStatus),
    (f"kernels/{ID}/(?:ports|forward|unforward)", Ports),
    ("logs", Logs),
]
