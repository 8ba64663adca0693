"""The papermill entry point. It sends runs on sandboxed kernels to ``SandboxEngine``, and no other runs.

papermill loads this module whenever it is imported, on any system and for any kernel. So this module is
cheap, and imports the rest of the package only when the first sandboxed run begins, or when the
machine's service must be asked where the marks on notebooks are.

papermill loads its entry points in the middle of its own import. Importing papermill at the top of this
module would therefore be a cycle, so ``SandboxEngine`` is defined when it is first asked for.
"""

import logging
import os
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_core.paths import jupyter_data_dir

from . import locations
from .errors import SandboxError, require_linux
from .notebook_marks import Marks

_ENGINE_NAME = "sandbox"  # The entry point's name.
_STAMP_KEY = "sandbox"  # This repeats `audit.notebook.KEY`, because that module is slow to import.

_log = logging.getLogger(__name__)


def __getattr__(name: str) -> type:
    if name != "SandboxEngine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("papermill")  # If papermill is not loaded yet, it calls this function again from here.
    return _install_engine()


@cache
def _install_engine() -> type:
    from papermill.engines import NBClientEngine, papermill_engines  # type: ignore[import-untyped]

    class SandboxEngine(NBClientEngine):  # type: ignore[misc]
        """Takes one more argument than papermill's own: ``sandbox``, a dict of settings for this run."""

        __qualname__ = "SandboxEngine"

        @classmethod
        def execute_notebook(cls, nb: Any, kernel_name: str, **kwargs: Any) -> Any:
            _drop_stamp(nb)
            return super().execute_notebook(nb, kernel_name, **kwargs)

        @classmethod
        def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **kwargs: Any) -> Any:
            spec = _sandboxed_spec(kernel_name, kwargs)
            settings = kwargs.pop("sandbox", None)
            if spec is None:
                return super().execute_managed_notebook(nb_man, kernel_name, **kwargs)
            run = _sandboxed_part().SandboxedRun(nb_man, spec, settings, _starting_folder())
            with run as kwargs["kernel_manager_class"]:
                return super().execute_managed_notebook(nb_man, kernel_name, **kwargs)

    execute = papermill_engines.execute_notebook_with_engine

    def dispatch(engine_name: str | None, nb: Any, kernel_name: str, **kwargs: Any) -> Any:
        _heed_mark(nb, kernel_name, kwargs)
        if papermill_engines.get_engine(engine_name) is NBClientEngine:
            if _sandboxed_spec(kernel_name, kwargs):
                _sandboxed_part()  # Import now, so that a failure comes before the output is written.
                engine_name = _ENGINE_NAME
            else:
                kwargs.pop("sandbox", None)
                _drop_stamp(nb)
        return execute(engine_name, nb, kernel_name, **kwargs)

    # papermill cannot choose an engine by kernel. Replacing its default engine would take over every run.
    papermill_engines.execute_notebook_with_engine = dispatch
    return SandboxEngine


def _sandboxed_spec(kernel_name: str, arguments: Mapping[str, Any]) -> KernelSpec | None:
    """Return the kernelspec if this run can be stamped. Refuse sandbox settings that would be ignored."""
    if arguments.get("km") or arguments.get("kernel_manager_class"):
        why = "it has a kernel manager of its own"
    elif spec := _read_if_sandboxed(kernel_name):
        return spec
    else:
        why = "its kernel is not sandboxed"
    if arguments.get("sandbox") is not None:
        raise SandboxError(
            f"This run cannot take sandbox settings: {why}. Pass kernel_name='sandboxed-python', and "
            "no kernel manager."
        )
    return None


def _read_if_sandboxed(kernel_name: str) -> KernelSpec | None:
    # `get_kernel_spec` would create Jupyter's one provisioner factory, without the run's configuration.
    try:
        folder = KernelSpecManager(ensure_native_kernel=False).find_kernel_specs()[kernel_name.lower()]
        spec = KernelSpec.from_resource_dir(folder)
        name = spec.metadata.get("kernel_provisioner", {}).get("provisioner_name")
    except Exception:
        _log.debug("Leaving papermill to report on the kernelspec %r.", kernel_name, exc_info=True)
        return None
    return spec if name == "sandbox-provisioner" else None


def _drop_stamp(nb: Any) -> None:
    """Remove an earlier run's stamp, which would let this run's outputs pass for sandboxed ones."""
    found = nb.metadata.get(_STAMP_KEY)
    if isinstance(found, Mapping) and "audit_id" in found:  # Another tool may use the same key.
        del nb.metadata[_STAMP_KEY]


def _heed_mark(nb: Any, kernel_name: str, arguments: Mapping[str, Any]) -> None:
    """Warn before a notebook that a sandbox wrote runs outside one, and pass its mark on to the output."""
    paths = nb.metadata.get("papermill", {})
    if sys.platform != "linux" or not (source := _local_file(paths.get("input_path"))):
        return
    try:
        marks = Marks(_state_home())
        if marks.written(source) is None:
            return
        if arguments.get("km") or not _read_if_sandboxed(kernel_name):
            _log.error(  # papermill shows nothing below this level when its output is stdout.
                "A sandbox wrote %r, and it is about to run on a kernel that is not known to be sandboxed. "
                "Pass `-k sandboxed-python`, or review it and run `jupyter sandbox notebooks --clear` on it.",
                str(source),
            )
        if output := _local_file(paths.get("output_path")):
            marks.add(os.path.realpath(output))
    except (SandboxError, OSError) as error:
        _log.error("Cannot tell or record whether a sandbox wrote %r: %s", str(source), error)


def _local_file(path: object) -> Path | None:
    if not isinstance(path, str) or path in ("", "-") or "://" in path:
        return None
    return _starting_folder() / path


def _starting_folder() -> Path:
    """Return the folder in which papermill was started.

    papermill keeps it for its own relative paths. It has no getter, but its setter returns the old value.
    """
    files = import_module("papermill.iorw").papermill_io.get_handler("local")
    folder = files.cwd(None)
    files.cwd(folder)
    return Path(folder or Path.cwd())


def _state_home() -> Path:
    if locations.service_socket():
        return Path(_sandboxed_part().state_home())
    # papermill has already changed to `--cwd`, which is untrusted. A relative path must not lead into it.
    chosen = os.environ.get(name := "JUPYTER_SANDBOX_HOME")
    environ = {name: str(_starting_folder() / os.path.expanduser(chosen))} if chosen else {}
    return locations.own_state(environ, jupyter_data_dir())


def _installed_at() -> int | None:
    """When this module's file was last written. An upgrade writes every file of the package again."""
    try:
        return os.stat(__file__).st_mtime_ns
    except OSError:
        return None


_INSTALLED_AT = _installed_at()


@cache
def _sandboxed_part() -> Any:
    """Import all that a sandboxed run needs in one step, unless it would come from another release."""
    require_linux()
    if _installed_at() != _INSTALLED_AT:
        raise SandboxError(
            "jupyter-sandbox was upgraded or reinstalled after this program imported papermill. Start the "
            "program again."
        )
    from . import papermill_run

    return papermill_run
