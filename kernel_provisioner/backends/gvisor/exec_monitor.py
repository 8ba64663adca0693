"""The exec monitor of runsc, which reads gVisor's trace."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from ...ipc.link import Link, LinkClosed
from ...protocol.base import Done
from ...protocol.checkpoints import SaveGuest
from ...protocol.gates import ToExecMonitor
from ..oci.exec_monitor import ExecMonitor
from . import spec, trace

# Packets at a time, so that a flood cannot put off the warden's requests. The socket holds about 300.
_BATCH = 1024


class RunscMonitor(ExecMonitor):
    runtime = "runsc"

    def __init__(self, warden: Link[ToExecMonitor] | None, log: int, final_results: bool = False) -> None:
        super().__init__(warden, log)
        self._trace = trace.Trace(final_results)
        self._sink: socket.socket | None = None
        self._buffer = memoryview(bytearray(trace.MAX_PACKET))

    def serve(self, link: Link[SaveGuest], save: Callable[[SaveGuest], Done]) -> None:
        def answer() -> None:
            for request in link.ready():
                with socket.socket(fileno=request.fds[0]) as reply, suppress(LinkClosed):
                    Link[None](reply, "job").answer(request, save)

        self._watch(link.fileno(), answer)

    def _listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(str(spec.TRACE))
        listener.listen()
        return listener

    def _connected(self, runtime: socket.socket) -> None:
        self._sink = runtime
        with suppress(ConnectionError):
            runtime.recv_into(self._buffer)
            runtime.send(trace.HANDSHAKE)
        runtime.setblocking(False)
        self._watch(runtime.fileno(), self._catch_up)

    def _catch_up(self) -> None:
        for _ in range(_BATCH):
            if self._sink is None:
                return
            try:
                count = self._sink.recv_into(self._buffer)
            except BlockingIOError:
                return
            except ConnectionError:
                count = 0
            if not count:
                self._forget(self._sink.fileno())
                self._sink = None
                # No sandbox runs on without its trace. In a build, the trace ends as soon as the guest has
                # been saved, and `runsc checkpoint` must be left to finish.
                if self._warden:
                    os.kill(os.getpid(), signal.SIGTERM)
            elif record := self._trace.record(bytes(self._buffer[:count])):
                self._record(*record)
