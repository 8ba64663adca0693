"""Sandboxed Python: a Jupyter kernel that runs in a microVM or in gVisor.

Only the names in ``__all__`` are public. They load on first use, because the supervisor and the command
import this package too and need none of Jupyter's client.
"""

from typing import TYPE_CHECKING

from .errors import SandboxError

if TYPE_CHECKING:
    from .provisioner import SandboxProvisioner

__all__ = ["SandboxError", "SandboxProvisioner"]


def __getattr__(name: str) -> object:
    if name == "SandboxProvisioner":
        from .provisioner import SandboxProvisioner

        return SandboxProvisioner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
