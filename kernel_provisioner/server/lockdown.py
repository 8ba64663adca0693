"""The locked-down mode: a server that offers sandboxed kernels, and no other way to run code.

It is a kernelspec manager, and not part of the server extension, because Jupyter carries on without an
extension that fails to load but does not start without this class.
"""

import os
import sys
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_core.paths import SYSTEM_JUPYTER_PATH
from jupyter_server.serverapp import ServerApp
from traitlets import Set, Unicode

from ..errors import SandboxError

__all__ = ["SandboxedOnly"]

# Those that run nothing of a user's. The terminals' is among them only to report that there are none.
_HARMLESS = frozenset(
    {
        "jupyter_server_terminals",
        "jupyterhub",
        "jupyterlab",
        "kernel_provisioner.server",
        "notebook",
        "notebook_shim",
    }
)


class SandboxedOnly(KernelSpecManager):
    """For ``c.ServerApp.kernel_spec_manager_class``, or the same setting of a Kernel Gateway."""

    extensions = Set(
        Unicode(), help="Further server extensions to load. Each must run no code for a user."
    ).tag(config=True)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Not the user's own: a kernelspec names an interpreter, which is examined outside the sandbox.
        self.kernel_dirs = [
            f"{each}/kernels" for each in (f"{sys.prefix}/share/jupyter", *SYSTEM_JUPYTER_PATH)
        ]
        if self.parent is not None:
            self.parent.config.MultiKernelManager.setdefault("default_kernel_name", "sandboxed-python")
        if isinstance(self.parent, ServerApp):
            self._lock(self.parent)

    def find_kernel_specs(self) -> dict[str, str]:
        return {name: folder for name, folder in super().find_kernel_specs().items() if self._offers(name)}

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        """Each start comes through here. Jupyter's own ``allowed_kernelspecs`` only shortens the list."""
        spec = super().get_kernel_spec(kernel_name)
        ours = spec.metadata.get("kernel_provisioner", {}).get("provisioner_name") == "sandbox-provisioner"
        if not ours or (self.allowed_kernelspecs and kernel_name.lower() not in self.allowed_kernelspecs):
            raise NoSuchKernel(kernel_name)
        return spec

    def _offers(self, name: str) -> bool:
        try:
            self.get_kernel_spec(name)
        except (NoSuchKernel, OSError, ValueError):
            return False
        return True

    def _lock(self, app: ServerApp) -> None:
        """The server has linked its extensions, and has yet to load them or to make its routes."""
        if app.gateway_config.gateway_enabled:
            raise SandboxError("The locked-down mode has no say over a gateway's kernels. Set it there.")
        root = Path(app.root_dir).resolve()
        for place in (Path.home(), Path(app.config_dir), Path(app.data_dir), Path(sys.prefix)):
            if place.resolve().is_relative_to(root):
                raise SandboxError(
                    f"The locked-down mode cannot serve {root}: a file saved in {place} could run outside "
                    "the sandbox. Set ServerApp.root_dir to a work folder beneath home."
                )
        named = {name: os.environ.get(name) for name in ("JUPYTER_SANDBOX_HOME", "JUPYTER_SANDBOX_POLICY")}
        for name, path in named.items():
            if path and Path(path).expanduser().resolve().is_relative_to(root):
                raise SandboxError(f"The locked-down mode cannot serve {root}. Move {name} out of it.")
        for entry in sys.path:
            if Path(entry).resolve().is_relative_to(root):
                raise SandboxError(
                    f"The locked-down mode cannot serve {root}: the server would import a module saved in "
                    f"{Path(entry).resolve()}. Keep it off PYTHONPATH, and give `python -m` the option -P."
                )
        app.terminals_enabled = False
        app.allow_external_kernels = False
        # An export runs LaTeX or a browser on the notebook, and Jinja templates from the working directory.
        app.default_services = tuple(each for each in app.default_services if each != "nbconvert")  # type: ignore[assignment]
        for name, extension in app.extension_manager.extensions.items():
            if extension.enabled and name not in _HARMLESS | self.extensions:
                extension.enabled = False
                app.log.warning("The locked-down mode leaves out %s. See SandboxedOnly.extensions.", name)
        for lab in app.extension_manager.extension_apps.get("jupyterlab", ()):
            lab.extension_manager = "readonly"  # The default runs `pip install` for the user.
