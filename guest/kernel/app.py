"""Starts an ordinary ipykernel that has no key, and later binds it to a project."""

from __future__ import annotations

import importlib
import json
import logging
import os
import resource
import socket
import sys
import sysconfig
import tempfile
import time
from typing import Any

from . import checkpoints, commands, debugging, heap, plots, preload, seeds, startup, streams, versions

_REDIAL_INTERVAL = 5  # Milliseconds.


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=descriptor)
    stream, received = connection.makefile("rw"), bytearray()

    def answer(message: dict[str, Any]) -> None:
        stream.write(json.dumps(message) + "\n")
        stream.flush()

    def on_request(*_: object) -> None:
        """Several requests may have come, because the agent waits for no answer to a `quiet` one."""
        received.extend(connection.recv(1 << 16))
        while (end := received.find(b"\n")) >= 0:
            request = json.loads(received[:end])
            del received[: end + 1]
            try:
                reply = getattr(kernel, request["op"])(request)
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"}
            if not request.get("quiet"):
                answer(reply)

    try:
        config = json.loads(stream.readline())
        versions.check_ipykernel()
        kernel = _Kernel(config)
    except versions.UnsupportedKernel as error:
        answer({"error": str(error)})
        os._exit(1)
    except BaseException as error:
        answer({"error": f"{type(error).__name__}: {error}"})
        os._exit(1)
    loop = importlib.import_module("tornado.ioloop").IOLoop.current()
    loop.add_handler(descriptor, on_request, loop.READ)
    loop.add_callback(lambda: answer({"files": kernel.loaded_files()}))
    kernel.app.start()


def _dial_out(app: Any, addresses: dict[str, str]) -> None:
    """Make each socket also connect to the host. ZeroMQ keeps retrying until the snapshot is restored."""
    bind = app._bind_socket

    def dial_and_bind(channel: Any, port: int) -> Any:
        if str(port) in addresses:
            channel.immediate, channel.handshake_ivl, channel.reconnect_ivl = 1, 0, _REDIAL_INTERVAL
            channel.connect(addresses[str(port)])
        return bind(channel, port)  # Bind last, because the debugger dials the shell's latest endpoint.

    app._bind_socket = dial_and_bind


def _initialize(app: Any, defaults: dict[str, str]) -> None:
    """Initialize from ``sys.argv``. ipykernel refuses an option that is given twice."""
    given = {argument.partition("=")[0] for argument in sys.argv}
    rest = [f"{name}={value}" for name, value in defaults.items() if name not in given]
    complaints: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.CRITICAL:
            complaints.append(record.getMessage())
        return True

    app.log.addFilter(note)
    try:
        app.initialize([*rest, *sys.argv[1:]])
    except SystemExit:
        raise ValueError(" ".join(["ipykernel exits with these extra_arguments.", *complaints])) from None
    finally:
        app.log.removeFilter(note)


def _filters_outputs() -> bool:
    return os.environ.get("JUPYTER_SANDBOX_OUTPUTS") != "unfiltered"


def _enter(claim: dict[str, Any]) -> None:
    """Give this process the claim's variables, folder and limits."""
    os.environ.update(claim["env"])
    commands.chosen.update(claim["env"])
    os.umask(claim["umask"])
    os.chdir(claim["cwd"])
    time.tzset()
    if claim["processes"]:
        resource.setrlimit(resource.RLIMIT_NPROC, (claim["processes"],) * 2)
    if _filters_outputs():
        plots.install()


def _warm_up(shell: Any) -> None:
    """Do before the snapshot the work that IPython defers until the first cell, result or error."""
    tempfile.gettempdir()  # Its first call writes a test file, which would appear in every audit log.
    source = shell.transform_cell("x = [1]\nx[1]")
    name = shell.compile.cache(source)
    try:
        exec(shell.compile(source, name, "exec"), {})
    except IndexError:
        shell.InteractiveTB.structured_traceback(*sys.exc_info())
    shell.display_formatter.format({"a": [1.0]})
    shell.logger.log_write("")


class _Kernel:
    def __init__(self, config: dict[str, Any]) -> None:
        folder = config["folder"]
        self._layer = sysconfig.get_path("purelib")
        self._layer_at_start = set(os.listdir(self._layer))
        # sys.executable stays in the layer, so that pip installs there. Packages look for their data
        # beneath the prefix of the environment that they were installed in.
        sys.prefix = sys.exec_prefix = config["prefix"]
        ports = {"shell_port": 1, "control_port": 2, "stdin_port": 3, "iopub_port": 4, "hb_port": 5}
        with open(f"{folder}/connection.json", "w") as file:
            json.dump({"transport": "ipc", "ip": f"{folder}/channel", "key": "", **ports}, file)
        os.makedirs(f"{folder}/ipython", exist_ok=True)
        arguments = config.get("arguments", [])
        sys.argv = ["ipykernel_launcher", "-f", f"{folder}/connection.json", *arguments]
        self.app = importlib.import_module("ipykernel.kernelapp").IPKernelApp.instance(
            parent_handle=1  # With a parent handle, ipykernel prints no advice for terminal users.
        )
        debugging.defer()
        init_iopub = self.app.init_iopub

        def init_lossless_iopub(context: Any) -> None:
            """ZeroMQ would drop output, and the closing `idle`, once the gate is 1,000 messages behind."""
            context.sndhwm = 0
            init_iopub(context)

        self.app.init_iopub = init_lossless_iopub
        self.app.init_heartbeat = lambda: None  # The gate answers heartbeats.
        _dial_out(self.app, config["dial"])
        startup.install()
        if arguments:  # They may name the project's files, or run code that needs the claim's variables.
            _enter(config["claim"])
        _initialize(
            self.app, {"--ipython-dir": f"{folder}/ipython", "--HistoryManager.hist_file": ":memory:"}
        )
        # Standard output leads to the runtime's log, which has no use for a second copy of the cells' output.
        null = os.open(os.devnull, os.O_WRONLY)
        for stream in (sys.stdout, sys.stderr):
            copy = getattr(stream, "_original_stdstream_copy", None)
            if copy is not None:
                os.dup2(null, copy, inheritable=False)
            streams.reduce_system_calls(stream)
        os.close(null)
        # ipykernel sleeps so that output arrives before the reply. The gate already ensures that order.
        self.app.kernel._execute_sleep = 0
        _warm_up(self.app.shell)
        self._has_entered = bool(arguments)
        checkpoints.Channels()
        self._preloader = preload.Preloader(self._layer)
        self._preloader.on_reveal.append(startup.on_reveal)
        self._preloader.on_reveal.append(seeds.reseed_modules)
        with seeds.finding_generators():
            if config["preload"]:
                self._preloader.load(config["preload"])
        self._image_folders = (f"{config['prefix']}/lib/", f"{sys.base_prefix}/lib/")
        self._names = self._preloader.names()
        # This comes after the imports, so that the snapshot omits the memory that they freed.
        heap.keep_freed_memory()
        heap.freeze([*sys.modules.values(), *self._preloader.modules.values()])

    def loaded_files(self) -> list[str]:
        return preload.files_of([*sys.modules.values(), *self._preloader.modules.values()])

    def resume(self, request: dict[str, Any]) -> dict[str, Any]:
        seeds.reseed(self.app)
        return {}

    def hold(self, request: dict[str, Any]) -> dict[str, Any]:
        self._hold = checkpoints.Hold(self.app, request["number"])
        return {}

    def release(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if restored := request["restored"]:
                seeds.reseed_fork(self.app) if restored["forked"] else seeds.reseed_tls()
                os.environ.update(restored["env"])
                checkpoints.continue_count(self.app.shell, restored["count"])
                checkpoints.update_comms(self.app, restored["comms"])
        finally:
            self._hold.release()
        return {}

    def rehearse(self, request: dict[str, Any]) -> dict[str, Any]:
        env = {"HOME": os.environ["HOME"]}
        return self.claim({"env": env, "umask": 0o022, "cwd": "/", "processes": None, "restarted": False})

    def _invalidate_import_caches(self) -> None:
        """Keep only the caches for the image's own folders, which a claim does not change."""
        finders = sys.path_importer_cache
        kept = {path: finders.pop(path) for path in list(finders) if path.startswith(self._image_folders)}
        importlib.invalidate_caches()
        finders.update(kept)

    def claim(self, request: dict[str, Any]) -> dict[str, Any]:
        if not self._has_entered:
            _enter(request)
        self._invalidate_import_caches()
        if _filters_outputs():
            self._preloader.on_reveal.append(plots.adapt)
        shell = self.app.shell
        shell.starting_dir = request["cwd"]
        history = shell.history_manager.dir_hist
        history[:] = [type(history[0])(request["cwd"])]
        if "JPY_SESSION_NAME" in request["env"]:
            shell.user_ns["__session__"] = request["env"]["JPY_SESSION_NAME"]
        installed = (
            sorted(set(os.listdir(self._layer)) - self._layer_at_start) if request["restarted"] else []
        )
        startup.drop_stale_stubs(self._layer, installed)
        # Python reads a .pth file, such as that of an editable install, only as it starts.
        hooks = [name for name in installed if name.endswith(".pth")]
        packages = sorted({name.partition(".")[0] for name in installed} & self._names)
        # If anything is listed here, the agent starts a kernel with nothing preloaded.
        return {"shadowed": hooks + packages + self._preloader.conflicting_variables()}
