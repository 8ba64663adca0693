"""The kernel provisioner: what Jupyter's kernel managers talk to."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import Any

import msgspec
from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.provisioner_base import KernelProvisionerBase
from traitlets import Any as AnyTrait
from traitlets.config import LoggingConfigurable

from .errors import SandboxError, require_linux

if sys.platform == "linux":
    from . import records
    from .client import curve, paths
    from .client.endpoints import PORT_NAMES, Endpoints
    from .client.launch import describe, unasked, working_folder
    from .client.lease import Lease
    from .client.stand_in import StandIn
    from .policy import SETTINGS
    from .protocol.checkpoints import Origin
    from .protocol.launch import Claim, Order
    from .storage import paused
else:  # Jupyter can load the class, and `pre_launch` refuses each kernel.
    SETTINGS = {}

# The manager looks every 0.1 s for a kernel that it has asked to go. Waiting here lets it see that at once.
_EXIT_PATIENCE = 0.5

# One trait for each setting. They take any value, because the policy checks them all in one place.
_Settings: Any = type(
    "_Settings",
    (LoggingConfigurable,),
    {name: AnyTrait(None, help=each.help).tag(config=True) for name, each in SETTINGS.items()},
)


def _is_a_servers(manager: Any) -> bool:
    """Whether a Jupyter server manages the kernel. If that module is not loaded, none can."""
    module = sys.modules.get("jupyter_server.services.kernels.kernelmanager")
    return module is not None and isinstance(manager.parent, module.MappingKernelManager)


class SandboxProvisioner(KernelProvisionerBase, _Settings):  # type: ignore[misc]
    """Runs a kernel in a sandbox. Each setting is a trait: ``c.SandboxProvisioner.cell_timeout = "5m"``.

    It keeps no time: a synchronous manager runs no event loop between its calls.
    """

    def __init__(self, **kwargs: Any) -> None:
        # The factory passes the kernelspec's settings here, where they would hide the traitlets' layer.
        own = {
            name: kwargs[name] for name in ("kernel_id", "kernel_spec", "parent", "config") if name in kwargs
        }
        super().__init__(**own)
        self._kernelspec_settings = {name: value for name, value in kwargs.items() if name not in own}
        self._lease: Lease | None = None
        self._hold: records.Hold | None = None
        self._endpoints: Endpoints | None = None
        self._described: tuple[Order, Claim] | None = None
        self._launched = self._leaving = self._has_started = self._was_killed = False
        #: It is set while the kernel has no sandbox because its last restart failed.
        self.stand_in: StandIn | None = None

    @property
    def has_process(self) -> bool:
        return self._launched

    async def pre_launch(self, **kwargs: Any) -> dict[str, Any]:
        require_linux()
        kwargs = await super().pre_launch(**kwargs)
        return kwargs | {"cmd": []}  # Nothing that the kernelspec names is run on the host.

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        """Start the sandbox. Nobody calls ``cleanup`` after a failed first start, so that leaves nothing."""
        manager: Any = self.parent
        restarting = self._lease is not None
        self._stop_stand_in()
        environ = {**os.environ, **kwargs["env"]}
        try:
            folder = working_folder(kwargs.get("cwd"))
            state, order, claim = await asyncio.to_thread(
                describe,
                str(self.kernel_id),
                folder,
                environ,
                key=manager.session.key,
                signature_scheme=manager.session.signature_scheme,
                traitlets=self._traitlets(),
                kernelspec=self._kernelspec_settings,
                kernelspec_env=self.kernel_spec.env,
                arguments=kwargs.get("extra_arguments") or (),
            )
            self._described = order, claim
            claim = msgspec.structs.replace(claim, in_server=_is_a_servers(manager))
            if (mark := paused.read(state, claim.id)) and not (mark.has_expired or self._was_killed):
                # Its supervisor or its warden went away while it was paused. Nobody asked for a new kernel.
                claim = msgspec.structs.replace(claim, checkpoint=Origin(claim.id, mark.checkpoint))
            endpoints = self._bind(manager)
            self._lease = self._lease or Lease(state)
            self._hold, self._state = await asyncio.to_thread(records.Hold, state, claim.id), state
            try:
                await self._lease.launch(order, claim, endpoints.listeners)
            except SandboxError as error:
                if not claim.checkpoint:
                    raise
                advice = f"To give up the paused kernel, run `jupyter sandbox kill {claim.id}`."
                raise SandboxError(f"{error} {advice}", code=error.code) from error
            await asyncio.to_thread(records.write, state, claim.id, self._record(folder, order, environ))
            endpoints.start_relay()
        except BaseException as error:
            # After a failed restart the lease stays, and scratch space with it, for the next try.
            if not (restarting and isinstance(error, SandboxError)):
                manager.cleanup_connection_file()
                manager.cleanup_ipc_files()
                await self.cleanup()
                raise
            if not _is_a_servers(manager):
                raise
            self.log.error("Kernel %s has no sandbox after its restart. %s", self.kernel_id, error)
            self.stand_in = StandIn(endpoints := self._bind(manager), manager.session, str(error))
            endpoints.start_relay()
        self._launched, self._has_started, self._leaving = True, True, False
        self._was_killed = False
        info: KernelConnectionInfo = manager.get_connection_info()
        self.connection_info = info
        return info

    def _record(self, folder: Path, order: Order, environ: dict[str, str]) -> records.Record:
        return records.Record(
            str(folder),
            self._kernelspec_settings | {"python": order.python},
            unasked(environ),
            from_jupyter=True,
            notebook=environ.get("JPY_SESSION_NAME"),
            traitlets={name: value for name, value in self._traitlets().items() if value is not None},
            kernelspec_env=dict(self.kernel_spec.env),
        )

    def _traitlets(self) -> dict[str, Any]:
        """With the names that match no trait, which traitlets only warns of: a misspelt limit is no limit."""
        return dict(self.config.get("SandboxProvisioner", {})) | {
            name: getattr(self, name) for name in SETTINGS
        }

    def _bind(self, manager: Any) -> Endpoints:
        ports, keys = {name: getattr(manager, name) for name in PORT_NAMES}, curve.keys_for(manager)
        # At a restart the manager may ask for new ports, and it has deleted the files of ipc sockets.
        old = self._endpoints
        if old and (old.ports, old.keys, manager.transport) == (ports, keys, "tcp"):
            endpoints = old
        else:
            self._close_endpoints()
            self._endpoints = endpoints = Endpoints(manager.transport, manager.ip, ports, keys)
            for name, port in endpoints.ports.items():
                setattr(manager, name, port)
        manager.write_connection_file()
        return endpoints

    def resolve_path(self, path: str) -> str | None:
        return paths.resolve(path, *self._described) if self._described else None

    async def poll(self) -> int | None:
        if self._lease is None or not self._launched:
            return 0
        if self.stand_in:
            return None if self.stand_in.is_alive else 0
        return await self._lease.poll(_EXIT_PATIENCE if self._leaving else 0)

    async def wait(self) -> int | None:
        status: int | None = 0
        while self.stand_in and self.stand_in.is_alive:
            await asyncio.sleep(_EXIT_PATIENCE / 10)
        while self._lease and self._launched and (status := await self._lease.poll(_EXIT_PATIENCE)) is None:
            pass
        self._launched = False
        return status

    async def send_signal(self, signum: int) -> None:
        if self.stand_in and signum != signal.SIGINT:
            self.stand_in.stop()
        elif self._lease and not self.stand_in:
            self._was_killed |= signum != signal.SIGINT and await self._lease.poll() is None
            self._lease.signal(signum)

    async def kill(self, restart: bool = False) -> None:
        self._leaving = True
        await self.send_signal(signal.SIGKILL)

    async def terminate(self, restart: bool = False) -> None:
        self._leaving = True
        await self.send_signal(signal.SIGTERM)

    async def shutdown_requested(self, restart: bool = False) -> None:
        self._leaving = True

    async def cleanup(self, restart: bool = False) -> None:
        """May be called twice."""
        self._stop_stand_in()
        if self._endpoints:
            self._endpoints.stop_relay()
        if not restart:
            self._launched = False
            is_left_to_us = not (self._lease and self._lease.is_open and self._has_started)
            hold, self._hold = self._hold, None
            if hold:
                hold.release()
            self._close_lease()
            self._close_endpoints()
            if hold and is_left_to_us:  # Otherwise the supervisor does it, once the sandbox has ended.
                records.forget(self._state, str(self.kernel_id))

    def _stop_stand_in(self) -> None:
        if self.stand_in:
            self.stand_in.stop()
            self.stand_in = None

    def _close_lease(self) -> None:
        if self._lease:
            self._lease.close()
            self._lease = None

    def _close_endpoints(self) -> None:
        if self._endpoints:
            self._endpoints.close()
            self._endpoints = None
