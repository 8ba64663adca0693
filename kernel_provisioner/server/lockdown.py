"""The locked-down mode: a server that offers sandboxed kernels, and no other way to run code.

It is a kernelspec manager, and not part of the server extension, because Jupyter carries on without an
extension that fails to load but does not start without this class.

It works in two steps. When the server creates it, it turns off the features that run code. When the server
has loaded its extensions, and before it listens, it checks the managers, routes and folders that the server
really has. Any fault ends the process with a message that says what to change.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager, NoSuchKernel
from jupyter_client.provisioning.factory import KernelProvisionerFactory
from jupyter_core import paths
from jupyter_server.serverapp import ServerApp
from jupyter_server.services.contents.fileio import FileManagerMixin
from tornado.routing import Rule, RuleRouter
from traitlets import Bunch, Set, Unicode, import_item
from traitlets.config import Application

__all__ = ["SandboxedOnly"]

_PROVISIONER_NAME = "sandbox-provisioner"
_PROVISIONER_CLASS = "kernel_provisioner.provisioner:SandboxProvisioner"
# These extensions run no code for a user. The terminals extension loads only to report that there are none.
_ALLOWED_EXTENSIONS = frozenset(
    {
        "jupyter_server_terminals",
        "jupyterhub",
        "jupyterlab",
        "kernel_provisioner.server",
        "notebook",
        "notebook_shim",
    }
)
# Managers and request handlers may come from these libraries as well as from an extension that may load.
_ALLOWED_LIBRARIES = ("jupyter_client", "jupyter_server", "jupyterlab_server", "kernel_gateway", "tornado")
# These parts of the packages above are never allowed, for the reason given.
_FORBIDDEN_MODULES = {
    "jupyter_server.gateway": "starts kernels on a gateway",
    "jupyter_server.nbconvert": "exports notebooks",
    "jupyter_server_terminals": "serves terminals",
}
_LAB_BUILD_MODULE = "jupyterlab.handlers.build_handler"
# Environment variables that begin like this choose a kernel's policy, or what runs outside its sandbox.
_HOST_VARIABLES = ("HOME", "JUPYTER_", "LD_", "PATH", "PYTHON", "XDG_")
_MAX_LINKS = 40  # Linux follows no more links than this in one path.


class _Refusal(SystemExit):
    """Ends the server with a message. Jupyter would log an ordinary exception in an extension and go on."""

    def __init__(self, text: str) -> None:
        super().__init__(f"The locked-down mode {text}")


class SandboxedOnly(KernelSpecManager):
    """For ``c.ServerApp.kernel_spec_manager_class``, or the same setting of a Kernel Gateway."""

    extensions = Set(
        Unicode(),
        help="Further server extensions to load, and packages whose managers and request handlers the server "
        "may use. Each must run no code for a user.",
    ).tag(config=True)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # A user's own kernelspecs are left out: each names an interpreter, which is examined on the host.
        self.kernel_dirs = [
            f"{each}/kernels" for each in (f"{sys.prefix}/share/jupyter", *paths.SYSTEM_JUPYTER_PATH)
        ]
        app: Any = self.parent
        if app is not None:
            app.config.MultiKernelManager.setdefault("default_kernel_name", "sandboxed-python")
        if not isinstance(app, Application):
            return
        if isinstance(getattr(app, "kernel_spec_manager", None), SandboxedOnly):
            return  # An extension has made a second manager for a server that is already locked.
        if hasattr(app, "web_app"):
            raise _Refusal("came too late. Set ServerApp.kernel_spec_manager_class on the command line.")
        if isinstance(app, ServerApp):
            self._restrict_server(app)
            self._check_after(app, "load_server_extensions", self._check_server)
        elif any(_in_package(each.__module__, "kernel_gateway") for each in type(app).__mro__):
            from .gateway import serve_after_start  # A Jupyter server has no use for this module.

            serve_after_start(app)
            self._check_after(app, "init_webapp", self._check_gateway)
        else:
            raise _Refusal(
                f"cannot lock {type(app).__name__}. It supports Jupyter Server and Kernel Gateway."
            )

    def find_kernel_specs(self) -> dict[str, str]:
        return {name: folder for name, folder in super().find_kernel_specs().items() if self._offers(name)}

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        """Jupyter calls this for each start, whereas its ``allowed_kernelspecs`` only shortens the list."""
        spec = super().get_kernel_spec(kernel_name)
        ours = spec.metadata.get("kernel_provisioner", {}).get("provisioner_name") == _PROVISIONER_NAME
        if not ours or (self.allowed_kernelspecs and kernel_name.lower() not in self.allowed_kernelspecs):
            raise NoSuchKernel(kernel_name)
        return spec

    def _offers(self, name: str) -> bool:
        try:
            self.get_kernel_spec(name)
        except (NoSuchKernel, OSError, ValueError):
            return False
        return True

    def _restrict_server(self, app: ServerApp) -> None:
        """Turn features off. The server has linked its extensions, but not loaded them or made its routes."""
        if app.gateway_config.gateway_enabled:
            raise _Refusal("has no say over a gateway's kernels. Set it on the gateway.")
        # The configuration changes too, because an extension may apply it to the server again.
        for name in ("terminals_enabled", "allow_external_kernels"):
            setattr(app, name, False)
            app.config.ServerApp[name] = False
        # An export runs LaTeX or a browser on the notebook, and Jinja templates from the working directory.
        app.default_services = tuple(each for each in app.default_services if each != "nbconvert")  # type: ignore[assignment]
        for name in self._unwanted_extensions(app):
            app.extension_manager.extensions[name].enabled = False
            app.log.warning("The locked-down mode leaves out %s. See SandboxedOnly.extensions.", name)
        for lab in app.extension_manager.extension_apps.get("jupyterlab", ()):
            lab.extension_manager = "readonly"  # The default runs `pip install` for the user.

    def _unwanted_extensions(self, app: ServerApp) -> list[str]:
        allowed = _ALLOWED_EXTENSIONS | self.extensions
        found = app.extension_manager.extensions
        return [name for name, extension in found.items() if extension.enabled and name not in allowed]

    def _check_after(self, app: Application, step: str, check: Callable[[Any], None]) -> None:
        """Run ``check`` after one step of the application's start. Jupyter has no hook at that point."""
        run_step = getattr(app, step)

        def run_step_and_check() -> None:
            run_step()
            check(app)
            app.log.info("The locked-down mode is on.")

        setattr(app, step, run_step_and_check)

    def _check_server(self, app: ServerApp) -> None:
        for name in self._unwanted_extensions(app):
            raise _Refusal(f"left out {name}, but another extension enabled it. Disable that extension.")
        self._check_kernels(app)
        settings = app.web_app.settings
        for name in ("contents_manager", "session_manager"):
            self._check_class(type(settings[name]))
        _remove_lab_build(app)
        for _, rule in _routes(app.web_app.default_router):
            self._check_class(rule.target if isinstance(rule.target, type) else type(rule.target))
        for lab in app.extension_manager.extension_apps.get("jupyterlab", ()):
            if lab.extension_manager != "readonly":
                raise _Refusal(
                    "does not let JupyterLab install packages. Disable the extension that changes "
                    "LabApp.extension_manager."
                )
        roots = [app.root_dir]
        if isinstance(contents := settings["contents_manager"], FileManagerMixin):
            roots.append(contents.root_dir)  # type: ignore[attr-defined]
        for root in roots:
            _check_served_folder(Path(os.path.realpath(root)), app, self.kernel_dirs)

    def _check_gateway(self, app: Any) -> None:
        self._check_kernels(app)
        for name in getattr(app.personality, "env_whitelist", ()):
            if name.startswith(_HOST_VARIABLES):
                raise _Refusal(f"cannot let a client set {name}. Remove it from env_whitelist.")
        # A gateway has no file browser, but kernels write to the project. They cannot change an environment.
        project = app.config.get("SandboxProvisioner", {}).get("project") or os.getcwd()
        root = Path(os.path.realpath(os.path.expanduser(project)))
        places = _code_places(app)
        _check_outside(root, [each for each in places if not Path(each[0]).is_relative_to(sys.prefix)])

    def _check_kernels(self, app: Any) -> None:
        """Check that every kernel start comes through this object and reaches our provisioner."""
        settings, kernels = app.web_app.settings, app.kernel_manager
        used = (settings["kernel_manager"], settings["session_manager"].kernel_manager)
        spec_managers = (settings["kernel_spec_manager"], kernels.kernel_spec_manager)
        if any(each is not kernels for each in used) or any(each is not self for each in spec_managers):
            raise _replaced()
        self._check_class(type(kernels))
        self._check_class(import_item(kernels.kernel_manager_class))
        if getattr(kernels, "external_connection_dir", None):
            raise _Refusal("does not allow external kernels. Disable the extension that turns them on.")
        found = KernelProvisionerFactory.instance(parent=app).get_provisioner_entries().get(_PROVISIONER_NAME)
        if found != _PROVISIONER_CLASS:
            raise _Refusal(
                f"found {found or 'nothing'} under the entry point {_PROVISIONER_NAME}. Remove any other "
                "package that uses that name, and install jupyter-sandbox again."
            )

    def _check_class(self, used: type) -> None:
        name = f"{used.__module__}.{used.__qualname__}"
        for module, reason in _FORBIDDEN_MODULES.items():
            if any(_in_package(base.__module__, module) for base in used.__mro__):
                raise _Refusal(
                    f"does not allow {name}, which {reason}. Remove the setting or extension that adds it."
                )
        package = used.__module__.partition(".")[0]
        allowed = (*_ALLOWED_LIBRARIES, *_ALLOWED_EXTENSIONS, *self.extensions)
        if not any(_in_package(each, package) for each in allowed):
            raise _Refusal(
                f"does not know {name}. Remove the setting or extension that adds it. If it runs no code "
                f"for a user, add {package!r} to SandboxedOnly.extensions."
            )


def _replaced() -> _Refusal:
    return _Refusal(
        "was replaced: a setting or an extension gave the server another kernel manager or kernelspec "
        "manager. Remove that setting, or disable that extension."
    )


def _in_package(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _routes(router: RuleRouter) -> Iterator[tuple[RuleRouter, Rule]]:
    """Yield each rule that leads to a request handler, with the router that holds it."""
    for rule in list(router.rules):
        if isinstance(rule.target, RuleRouter):
            yield from _routes(rule.target)
        else:
            yield router, rule


def _remove_lab_build(app: ServerApp) -> None:
    """JupyterLab has a route that rebuilds it by running Node.js, and no setting that removes the route."""
    for router, rule in _routes(app.web_app.default_router):
        if rule.target.__module__ == _LAB_BUILD_MODULE:
            router.rules.remove(rule)
    app.web_app.settings.setdefault("page_config_data", {}).update(buildAvailable=False, buildCheck=False)


def _code_places(app: Any) -> list[tuple[str, str]]:
    """List where any Jupyter application finds code to run, each with advice on how to move it."""
    imports = "Keep it off PYTHONPATH, and give `python -m` the option -P."
    return [
        *((each, imports) for each in sys.path),
        *((each, "Take it off PATH.") for each in os.get_exec_path()),
        *((each, "Keep the configuration file elsewhere.") for each in filter(None, [app.config_file])),
    ]


def _check_served_folder(root: Path, app: ServerApp, kernel_dirs: list[str]) -> None:
    """Refuse a folder in which the file browser could change code or settings that apply on the host."""
    state = os.environ.get("JUPYTER_SANDBOX_HOME") or os.path.join(paths.jupyter_data_dir(), "sandbox")
    policy = os.environ.get("JUPYTER_SANDBOX_POLICY") or os.path.join(
        paths.jupyter_config_dir(), "sandbox.toml"
    )
    config_folders = [app.config_dir, *paths.jupyter_config_path()]
    own_folders = [*config_folders, app.data_dir, *paths.jupyter_path(), *kernel_dirs, state]
    templates = list(app.web_app.settings["template_path"])
    for extension_apps in app.extension_manager.extension_apps.values():
        templates += [path for each in extension_apps for path in getattr(each, "template_paths", ())]
    work_folder = "Set ServerApp.root_dir to a work folder beneath home."
    elsewhere = "Move it, or set ServerApp.root_dir to a work folder that does not hold it."
    _check_outside(
        root,
        [
            (str(Path.home()), work_folder),
            (state, "Set JUPYTER_SANDBOX_HOME to a state directory outside it."),
            (policy, "Set JUPYTER_SANDBOX_POLICY to a file outside it."),
            *((each, elsewhere) for each in (*own_folders, app.runtime_dir, sys.prefix, *templates)),
            *_code_places(app),
        ],
    )
    for folder in own_folders:
        if root.is_relative_to(os.path.realpath(os.path.expanduser(folder))):
            raise _Refusal(f"cannot serve {root}: it is a part of Jupyter's folder {folder}. {work_folder}")


def _check_outside(root: Path, places: Iterable[tuple[str, str]]) -> None:
    for place, advice in places:
        path = Path(place).expanduser().absolute()
        if _passes_through(path, root):
            raise _Refusal(
                f"cannot serve {root}: what a user saves at {path} would take effect outside the sandbox. "
                f"{advice}"
            )


def _passes_through(path: Path, root: Path, links_left: int = _MAX_LINKS) -> bool:
    """Tell whether ``path`` is in ``root``, or is reached through a link that a user could replace there."""
    if not links_left or Path(os.path.realpath(path)).is_relative_to(root):
        return True
    for step in (path, *path.parents):
        entry = Path(os.path.realpath(step.parent), step.name)
        if root in entry.parents and step.name != "..":
            return True
        if os.path.islink(entry) and _passes_through(entry.parent / entry.readlink(), root, links_left - 1):
            return True
    return False


def _refuse_replacement(change: Bunch) -> None:
    was_locked, is_locked = (
        isinstance(each, type) and issubclass(each, SandboxedOnly) for each in (change.old, change.new)
    )
    if was_locked and not is_locked:
        raise _replaced()


# The server imports this module as it applies the setting, but creates the manager only after it has linked
# its extensions. If one of those, or a later configuration file, chose another class, no check would run.
if Application.initialized() and isinstance(Application.instance(), ServerApp):
    Application.instance().observe(_refuse_replacement, "kernel_spec_manager_class")
