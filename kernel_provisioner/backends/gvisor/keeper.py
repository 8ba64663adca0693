"""The keeper: runsc's parent, which reads gVisor's trace and speaks the gates' protocol to the warden."""

import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from ... import linux
from ...errors import GuestFault
from ...link import Link, LinkClosed
from . import spec, stage, trace

_LOG_TAIL = 8 << 10  # Bytes of runsc's output that are kept. The guest can write there without end.


class Keeper:
    """Made inside the namespaces. ``warden`` is None while a snapshot is built: nothing is logged then."""

    def __init__(self, warden: Link | None, log: int) -> None:
        self._warden = warden
        self._log = log
        self._tail = b""
        self._trace = trace.Trace()
        self._sink: socket.socket | None = None
        self._buffer = memoryview(bytearray(trace.MAX_PACKET))
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}

    def run(self, main: Callable[[], int | None], stdin: int, keep: tuple[int, ...] = ()) -> int:
        """Run ``main`` as the first process of the pid namespace, until it ends or we get SIGTERM."""
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(str(spec.TRACE))
        listener.listen()
        output, their_output = os.pipe()

        def first_process() -> int | None:
            for source, target in ((stdin, 0), (their_output, 1), (their_output, 2)):
                os.dup2(source, target)
            stage.mount_proc()
            return main()

        child = linux.fork("runsc", first_process, keep=(stdin, their_output, *keep))
        for fd in (stdin, their_output, *keep):
            os.close(fd)
        ended = os.pidfd_open(child)

        def kill(*_: object) -> None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(ended, signal.SIGKILL)

        signal.signal(signal.SIGTERM, kill)
        self._poller.register(ended, select.POLLIN)
        self._watch(listener.fileno(), lambda: self._accept(listener))
        self._watch(output, lambda: self._read_output(output))
        if self._warden:
            self._watch(self._warden.fileno(), self._answer)
        try:
            while ready := [fd for fd, _ in self._poller.poll()]:
                if ready == [ended]:
                    break
                for fd in ready:
                    self._handlers.get(fd, lambda: None)()
        except LinkClosed:
            pass
        except GuestFault as fault:
            self._send({"event": "fault", "text": str(fault)})
        finally:
            kill()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) & 0xFF

    def _watch(self, fd: int, handler: Callable[[], object]) -> None:
        self._handlers[fd] = handler
        self._poller.register(fd, select.POLLIN)

    def _forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poller.unregister(fd)

    def _send(self, message: dict[str, object]) -> None:
        if self._warden:
            self._warden.send(message)

    def _accept(self, listener: socket.socket) -> None:
        self._forget(listener.fileno())
        self._sink, _ = listener.accept()
        with suppress(ConnectionError):
            self._sink.recv_into(self._buffer)
            self._sink.send(trace.HANDSHAKE)
        self._sink.setblocking(False)
        self._watch(self._sink.fileno(), self._drain)

    def _drain(self, most: int = 256) -> None:
        """Pass on what the trace holds. Bounded, so that a flood cannot put off the warden's requests."""
        for _ in range(most):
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
                os.kill(os.getpid(), signal.SIGTERM)  # No sandbox runs on without its trace.
            elif record := self._trace.record(bytes(self._buffer[:count])):
                self._send({"event": "record", "type": record[0], "fields": record[1]})

    def _read_output(self, output: int) -> None:
        if data := os.read(output, 1 << 16):
            self._tail = (self._tail + data)[-_LOG_TAIL:]
            with suppress(OSError):
                os.pwrite(self._log, self._tail, 0)
        else:
            self._forget(output)

    def _answer(self) -> None:
        assert self._warden
        for _ in self._warden.ready():
            self._drain()
            self._send({"event": "done"})
