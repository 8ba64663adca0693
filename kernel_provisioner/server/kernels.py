"""The routes for a running kernel: its status, and what a person may change."""

import asyncio
from typing import Annotated

from msgspec import Meta, Struct

from ..audit import log_path
from ..audit.store import is_live
from ..client.settings import add_allowed_host
from ..client.state import state_home
from ..control import sandboxes
from ..errors import Code, SandboxError
from ..protocol.control import Status, TimeLimit
from ..provisioner import SandboxProvisioner
from .route import ID, Answer, Refusal, Route, Routes, in_thread

_STATUS_PATIENCE = 3.0  # Seconds that the panel waits for a warden, before it says that this one has stalled.
_STOP_PATIENCE = 30.0  # Seconds for a sandbox to write out its scratch disk and go.
_STOP_POLL = 0.05

_Rule = Annotated[str, Meta(min_length=1, max_length=2048)]


def _status(kernel_id: str) -> Status | None:
    try:
        return sandboxes.get(kernel_id, timeout=_STATUS_PATIENCE).status
    except SandboxError as error:
        if error.code is not Code.NOT_FOUND:
            raise
        return None


class KernelStatus(Route):
    async def look(self, *path: str) -> Answer:
        (kernel_id,) = path
        ours = kernel_id in self.kernel_manager
        if ours:
            # A kernelspec's name and a kernel's own words prove nothing. What launched it does.
            manager = self.kernel_manager.get_kernel(kernel_id)
            provisioner = manager.provisioner
            if provisioner is None:
                return {"kind": "unknown"}
            if not isinstance(provisioner, SandboxProvisioner):
                return {"kind": "plain"}
            if (stand_in := provisioner.stand_in) and manager.ready.done():  # The restart is over.
                failure = {"id": stand_in.id, "message": stand_in.message}
                return {"kind": "stopped", "reason": None, "failure": failure}
        status = await in_thread(lambda: _status(kernel_id))
        has_log = await in_thread(lambda: log_path(state_home(), kernel_id).exists())
        if status and status.state != "ended":
            return {"kind": "running", "status": status.to_json()} | (
                {} if has_log else {"log_removed": True}
            )
        if ours or has_log:
            return {"kind": "stopped", "reason": status and status.reason}
        return {"kind": "unknown"}


class Allow(Route):
    class Body(Struct, forbid_unknown_fields=True):
        host: _Rule
        always: bool = False

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        # The warden is asked first, so that a rule which deny_hosts or a ceiling refuses is not saved.
        allowed = await in_thread(lambda: sandboxes.get(path[0]).allow(body.host))
        try:
            saved = str(await in_thread(add_allowed_host, body.host)) if body.always else None
        except (SandboxError, OSError) as error:
            raise Refusal(409, f"The host is allowed for this kernel only. {error}") from error
        return {"allow_hosts": allowed, "saved_in": saved}


class Revoke(Route):
    class Body(Struct, forbid_unknown_fields=True):
        host: _Rule
        exact: bool = False

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        return {"allow_hosts": await in_thread(lambda: sandboxes.get(path[0]).revoke(body.host, body.exact))}


class Extend(Route):
    class Body(Struct, forbid_unknown_fields=True):
        setting: TimeLimit
        seconds: Annotated[float, Meta(gt=0, le=366 * 86400)]

    async def act(self, *path: str) -> Answer:
        body = self.body(self.Body)
        await in_thread(lambda: sandboxes.get(path[0]).extend(body.setting, body.seconds))
        return {}


class Stop(Route):
    async def act(self, *path: str) -> Answer:
        """Answers once the sandbox has gone, by when a running cell has been told why."""
        (kernel_id,) = path
        stopped = await in_thread(sandboxes.get, kernel_id)
        await in_thread(stopped.kill)

        def gone() -> bool:
            if not is_live(log_path(state_home(), kernel_id)):
                return True
            # Jupyter may have started the kernel's next sandbox already.
            return any(
                each.id == kernel_id and each.address != stopped.address
                for each in sandboxes.running(None, kernel_id)
            )

        try:
            async with asyncio.timeout(_STOP_PATIENCE):
                while not await in_thread(gone):
                    await asyncio.sleep(_STOP_POLL)
        except TimeoutError:
            raise Refusal(409, "The sandbox was told to stop, and has not gone yet.") from None
        return {}


ROUTES: Routes = [
    (f"kernels/{ID}", KernelStatus),
    (f"kernels/{ID}/allow", Allow),
    (f"kernels/{ID}/revoke", Revoke),
    (f"kernels/{ID}/extend", Extend),
    (f"kernels/{ID}/stop", Stop),
]
