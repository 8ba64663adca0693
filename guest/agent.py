"""Serves the warden's requests in order, and answers each with one ``done`` or ``failed`` event."""

from __future__ import annotations

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Callable

from . import binds, checkpoints, network, open_files, processes
from .channels import Channels
from .control import Control
from .machine import PORTS, SHARES, Machine, Message
from .ports import Ports
from .tools import Tools

_FOLDER = "/run/kernel"
_CLOCK_SLACK = 2.0  # Seconds that the clock may be behind before it is set.


class _Kernel:
    """One ipykernel process. The agent exchanges lines of JSON with the code of guest/kernel/ inside it."""

    def __init__(self, machine: Machine, config: Message, on_exit: Callable[[int, int], None]) -> None:
        ours, theirs = socket.socketpair()

        def prepare() -> None:
            os.setsid()
            machine.drop_privileges()
            if config.get("processes"):
                resource.setrlimit(resource.RLIMIT_NPROC, (config["processes"],) * 2)

        entry = os.path.join(os.path.dirname(__file__), "kernel")
        with theirs:
            self._process = subprocess.Popen(
                [config["python"], entry, str(theirs.fileno())],
                env=config["env"],
                cwd="/",
                pass_fds=[theirs.fileno()],
                preexec_fn=prepare,
            )
        self.pid = self._process.pid
        self._stream = ours.makefile("rw")
        threading.Thread(target=self._reap, args=(on_exit,), daemon=True).start()

    def _reap(self, on_exit: Callable[[int, int], None]) -> None:
        """Wait for all children, not only the kernel, because the agent is init and inherits every orphan."""
        while True:
            pid, status = os.wait()
            if pid == self.pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                on_exit(pid, self._process.returncode)
                return

    def ask(self, request: Message) -> Message:
        self.tell(request)
        return self.answer()

    def tell(self, request: Message) -> None:
        self._stream.write(json.dumps(request) + "\n")
        self._stream.flush()

    def answer(self) -> Message:
        line = self._stream.readline()
        if not line:
            raise RuntimeError("ipykernel exited as it started")
        answer: Message = json.loads(line)
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer


class Agent:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._config: Message = {}
        self._claimed = False
        self._shared: list[str] = []  # Where the files gate's shares are bound.
        self._channels = Channels(machine, _FOLDER)
        self._ports = Ports(lambda: machine.dial(PORTS["forward"]), network.running_loop)
        self._pids_before_cell: set[int] = set()
        self._exited = threading.Event()
        self._freezer = checkpoints.Freezer()
        self._in_snapshot: set[str] = set()

    def run(self) -> None:
        self._machine.boot()
        self._control = Control(self._machine.connect())
        self._answer(self._control.receive())
        self._control = Control(self._machine.connect())  # The snapshot is taken here.
        with suppress(EOFError):
            while True:
                self._answer(self._receive())

    def _receive(self) -> Message:
        while True:
            try:
                return self._control.receive()
            except (EOFError, OSError):
                if not self._control.reconnect(self._machine.reconnect):
                    raise

    def _answer(self, request: Message) -> None:
        try:
            answer = {"event": "done", **(getattr(self, "_on_" + request["op"])(request) or {})}
        except Exception as error:
            answer = {"event": "failed", "text": str(error) or repr(error)}
        self._control.send(answer)

    def _on_warm(self, request: Message) -> Message:
        """Start the kernel, and return the files that the snapshot will depend on."""
        self._config = request | {"dial": self._channels.show()}
        binds.keep_image(self._machine)
        os.makedirs(_FOLDER)
        os.chown(_FOLDER, self._machine.kernel_owner, self._machine.kernel_owner)
        self._tools = Tools(request, self._machine.kernel_owner)
        network.start(lambda: self._machine.dial(PORTS["network"]))
        loaded = self._start_kernel(self._config)["files"]
        ours = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
        mapped = processes.mapped_files(self._kernel.pid) + processes.mapped_files(os.getpid())
        self._in_snapshot = set(mapped)
        return {"files": sorted({*loaded, *mapped, *filter(None, ours)})}

    def _start_kernel(self, config: Message, **extra: object) -> Message:
        self._exited.clear()
        self._kernel = _Kernel(self._machine, config, self._kernel_exited)
        given = {key: config[key] for key in ("prefix", "preload", "dial")}
        answer = self._kernel.ask({"folder": _FOLDER, **given, **extra})
        self._ports.kernel_started(self._kernel.pid)
        return answer

    def _kernel_exited(self, pid: int, status: int) -> None:
        if self._claimed:
            alone = processes.listed() == {os.getpid()}
            processes.send([-1], signal.SIGKILL)
            self._channels.drain()
            self._machine.flush()  # The machine may report the cause, such as a lack of memory.
            self._control.send({"event": "exited", "status": status, "alone": alone})
        self._exited.set()

    def _on_hello(self, request: Message) -> None:
        """Do nothing. The answer tells the warden that the restore has finished."""

    def _on_resume(self, request: Message) -> None:
        self._machine.resume(request, self._control.send)
        self._kernel.tell({"op": "resume"})
        self._channels.connect()
        network.wake()
        self._kernel.answer()

    def _on_rehearse(self, request: Message) -> None:
        """Run the steps of a claim that change nothing, so that the real claim finds its pages in memory."""
        binds.rehearse(_FOLDER, self._machine)
        processes.listed()
        self._kernel.ask({"op": "rehearse"})

    def _on_claim(self, request: Message) -> Message:
        """Bind the sandbox to its project. ``cold`` in the answer says that the kernel was started again."""
        shares = [(f"{SHARES}/{name}", target) for name, target in request["shares"]]
        self._shared = [target for _, target in shares]
        shares += self._machine.claim(request["machine"])
        binds.bind_all(shares, request["aliases"], request["image_paths"], self._machine)
        self._shared += [place for _, place in request["aliases"]]
        network.claim(request["network"])
        self._tools.claim(request["tools"], request["env"])
        request["processes"] = request["processes"] and self._machine.limit_processes(request["processes"])
        claim = {key: request[key] for key in ("op", "cwd", "env", "umask", "processes", "restarted")}
        # The snapshot's ipykernel has no arguments, and may hold modules that this one would not import.
        cold = bool(request["arguments"] or self._kernel.ask(claim)["shadowed"])
        if cold:
            processes.send([-self._kernel.pid], signal.SIGKILL)
            self._exited.wait()
            config = {**self._config, "preload": [], "processes": request["processes"]}
            self._start_kernel(config, claim=claim, arguments=request["arguments"])
            self._kernel.ask(claim)
            self._channels.connect()
        self._channels.hide()
        self._claimed = True
        return {"cold": cold}

    def _on_open(self, request: Message) -> None:
        """Check that the devices can be opened. The host discards this sandbox afterwards."""
        for path in request["paths"]:
            os.close(os.open(path, os.O_RDWR))

    def _on_mark(self, request: Message) -> None:
        """Note the processes that exist before a cell runs, so that stopping the cell spares them."""
        self._pids_before_cell = processes.listed()

    def _on_count(self, request: Message) -> Message:
        return {"count": processes.threads(processes.listed() - {os.getpid()})}

    def _on_list_listening(self, request: Message) -> Message:
        return self._ports.listening()

    def _on_connect_port(self, request: Message) -> None:
        self._ports.connect(request["port"], request["ticket"])

    def _on_ping(self, request: Message) -> Message:
        """Show that the guest is alive, and correct a microVM's clock, which stops while the host sleeps."""
        if request["time"] - time.time() > _CLOCK_SLACK:
            time.clock_settime(time.CLOCK_REALTIME, request["time"])
        return {"free_mib": os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20}

    def _on_flush(self, request: Message) -> None:
        if request["mappings"]:
            open_files.write_back_mappings(self._shared)
        if request["touch"]:
            open_files.touch()
        self._machine.flush()

    def _on_signal(self, request: Message) -> None:
        processes.send([-self._kernel.pid], request["number"])

    def _on_stop_cell(self, request: Message) -> None:
        processes.stop_cell(self._kernel.pid, self._pids_before_cell | {os.getpid(), self._kernel.pid})

    def _on_inspect(self, request: Message) -> Message:
        held = checkpoints.inspect(self._in_snapshot, self._shared) | {"connections": network.connections()}
        return held | {"memory": self._machine.saved_memory(held["memory"])}

    def _on_list_deleted(self, request: Message) -> Message:
        return {"paths": checkpoints.deleted_files()}

    def _on_hold_output(self, request: Message) -> None:
        self._kernel.tell(request | {"op": "hold", "quiet": True})  # The kernel may be busy.

    def _on_freeze(self, request: Message) -> None:
        """``thaw`` must follow, also if this fails."""
        self._freezer.freeze(request["patience"])
        network.sleep(request["cut"])
        open_files.write_back_mappings(self._shared)
        self._machine.flush()
        self._machine.freeze()

    def _on_thaw(self, request: Message) -> None:
        self._machine.thaw(request)
        network.resume(request["network"])
        self._channels.show()
        self._freezer.thaw()
        self._channels.connect()

    def _on_release_output(self, request: Message) -> None:
        self._channels.hide()
        if request["restored"]:
            self._kernel.ask(request | {"op": "release"})
        else:
            self._kernel.tell(request | {"op": "release", "quiet": True})

    def _on_close(self, request: Message) -> None:
        self._claimed = False
        with suppress(OSError):
            os.kill(-1, signal.SIGKILL)
        self._machine.close()
