"""Sandboxed Python: a Jupyter kernel that runs in a microVM or in gVisor.

Only the names in ``__all__`` are public. They load on first use, because the supervisor and the command
import this package too and need none of them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import SandboxError

__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "CellError",
    "Change",
    "Checkpoint",
    "FileInfo",
    "Forward",
    "HostRequest",
    "Image",
    "Port",
    "Process",
    "ProcessOutput",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxInfo",
    "SandboxProvisioner",
    "Transfer",
    "UndoResult",
]

if TYPE_CHECKING:
    from .api import (
        AsyncProcess,
        AsyncSandbox,
        CellError,
        Change,
        Checkpoint,
        FileInfo,
        Forward,
        HostRequest,
        Image,
        Port,
        Process,
        ProcessOutput,
        Result,
        Sandbox,
        SandboxInfo,
        Transfer,
        UndoResult,
    )
    from .provisioner import SandboxProvisioner
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "provisioner" if name == "SandboxProvisioner" else "api"
        return getattr(import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return __all__
