"""Copies this process's standard streams to and from a command in a sandbox.

Each stream has a thread and a connection of its own, and blocks as a pipe would. So a slow reader slows the
command, and input that the command does not read holds up nothing else. The guest gets only bytes.
"""

import errno
import os
import queue
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from .escapes import EscapeFilter
from .terminal import Terminal, in_foreground, write_all

ESCAPE = b"\x1d"  # Ctrl-]

_BLOCK = 1 << 18
_MAX_WAITING = 4096  # Reads of the terminal that wait for the command. Each has 4 KiB at most.
_ANSWERS = b"\x1b[?;0123456789Rcn"  # All that a terminal says to the queries that pass.
_DROPPED = "The command did not read its input, and some of that was dropped."
_BACKGROUND = 0.2  # Seconds between looks at whether a job in the background may read its terminal.


def _same(one: int, other: int) -> bool:
    return os.path.samestat(os.fstat(one), os.fstat(other))


def open_missing() -> None:
    """A socket must not take the number of a standard stream that is closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def find_terminal() -> Terminal | None:
    """A command is interactive if the terminal is its input and its output, and not a pipeline's too."""
    fd = next((each for each in (1, 2) if os.isatty(each)), None)
    return None if fd is None else Terminal(fd, fd == 1 and os.isatty(0) and in_foreground(0))


class StandardStreams:
    """``layout`` is as ``guest/kernel/foreground.py`` describes it."""

    def __init__(self, terminal: Terminal | None, on_escape: Callable[[], object]) -> None:
        self.failures: list[str] = []
        self.outputs: dict[str, Future[int | None]] = {}  # Its bytes, or None if the reader had gone.
        self._terminal, self._on_escape = terminal, on_escape
        self._stopped, self._stop = os.pipe()
        stdout = "terminal" if os.isatty(1) else "stdout"
        # One stream for both keeps their order.
        stderr = stdout if _same(1, 2) else "terminal" if terminal and terminal.fd == 2 else "stderr"
        self.layout = ["terminal" if terminal and terminal.interactive else "stdin", stdout, stderr]

    def start(self, connections: dict[str, socket.socket]) -> None:
        for connection in connections.values():
            connection.setblocking(True)
        threading.Thread(target=self._copy_input, args=(connections[self.layout[0]],), daemon=True).start()
        for name in set(self.layout[1:]):
            self.outputs[name] = Future()
            self.outputs[name].set_running_or_notify_cancel()
            threading.Thread(target=self._copy_output, args=(name, connections[name]), daemon=True).start()

    def stop_input(self) -> None:
        os.write(self._stop, b".")

    def _copy_input(self, connection: socket.socket) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])  # Reading would stop a background job.
        with suppress(OSError):
            if self.layout[0] == "terminal":
                return self._copy_keys(connection)
            while data := self._read():
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)

    def _copy_keys(self, connection: socket.socket) -> None:
        """The escape must work even if the guest reads nothing, and has the terminal answer without end."""
        waiting = queue.Queue[bytes](_MAX_WAITING)
        threading.Thread(target=_send_keys, args=(waiting, connection), daemon=True).start()
        while keys := self._read():
            typed = keys.translate(None, _ANSWERS)
            for _ in b"" if typed.strip(ESCAPE) else typed:  # Pasted text may hold that byte too.
                self._on_escape()
            if not waiting.full():
                waiting.put(keys)
            elif _DROPPED not in self.failures:
                self.failures.append(_DROPPED)

    def _read(self) -> bytes:
        """Raises OSError if the command is to get neither more input nor its end."""
        while self._stopped not in select.select([0, self._stopped], [], [])[0]:
            try:
                return os.read(0, _BLOCK)
            except BlockingIOError:
                pass
            except OSError as error:
                if error.errno == errno.EIO and not in_foreground(0):
                    time.sleep(_BACKGROUND)
                    continue
                if error.errno != errno.EBADF:  # That is how nohup closes it.
                    self.failures.append(f"Standard input cannot be read: {error.strerror}.")
                return b""
        raise ConnectionAbortedError

    def _copy_output(self, name: str, connection: socket.socket) -> None:
        fd, count = self.layout.index(name, 1), 0
        other_terminal = EscapeFilter(interactive=False) if os.isatty(fd) else None
        try:
            while data := _receive(connection):
                count += len(data)
                if name == "terminal" and self._terminal:
                    self._terminal.show(data)
                else:
                    write_all(fd, other_terminal.feed(data) if other_terminal else data)
        except OSError as error:
            if error.errno != errno.EPIPE:
                self.failures.append(f"The command's output cannot be written: {error.strerror}.")
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            self.outputs[name].set_result(None)
        else:
            self.outputs[name].set_result(count)


def _send_keys(waiting: queue.Queue[bytes], connection: socket.socket) -> None:
    while True:
        with suppress(OSError):
            connection.sendall(waiting.get())


def _receive(connection: socket.socket) -> bytes:
    try:
        return connection.recv(_BLOCK)
    except OSError:  # The count then shows that the stream was cut.
        return b""
