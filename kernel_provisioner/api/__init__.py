"""The Python API: a sandbox for a program, where the provisioner gives one to a notebook.

A *call* is ``run``, ``shell``, ``spawn`` or one of the file methods. Each is one cell, so it is timed, logged
and can be undone. ``AsyncSandbox`` does the work; ``Sandbox`` runs one on a thread of its own.

- The host never opens a path in the sandbox. The kernel does, behind the files gate. Only ``archive`` makes
  host files with names that the guest chose, in a new folder.
- Nothing here enforces a limit. The warden does, and what it must know reaches it by its control socket or
  the claim, never in a message that a notebook could also send.
- Whatever the code does comes back as data. Exceptions are for what the caller asked wrongly.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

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
    "SandboxInfo",
    "Transfer",
    "UndoResult",
]

if TYPE_CHECKING:
    from .asynchronous import AsyncSandbox
    from .blocking import Sandbox
    from .processes import AsyncProcess, Process, ProcessOutput
    from .results import (
        CellError,
        Change,
        Checkpoint,
        FileInfo,
        Forward,
        HostRequest,
        Image,
        Port,
        Result,
        SandboxInfo,
        Transfer,
        UndoResult,
    )
else:

    def __getattr__(name: str) -> object:
        """The first name loads the whole API. `jupyter sandbox run` needs only two of its modules."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        working = ("blocking", "processes") if sys.platform == "linux" else ("elsewhere",)
        modules = [import_module(f"{__name__}.{each}") for each in (*working, "results")]
        return next(getattr(module, name) for module in modules if hasattr(module, name))
