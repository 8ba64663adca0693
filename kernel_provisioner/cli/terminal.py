"""The user's terminal during ``jupyter sandbox run``: its raw mode, and putting it back."""

import os
import select
import signal
import termios
import threading
import tty
from contextlib import nullcontext, suppress
from typing import Self

from .escapes import EscapeFilter

# A write can be cut short. Another thread's text must not then complete the sequence that it had begun.
_to_terminal = threading.Lock()


def write_all(fd: int, data: bytes) -> None:
    """Another program that shares the descriptor may have made it non-blocking."""
    left = memoryview(data)
    with _to_terminal if os.isatty(fd) else nullcontext():
        while left:
            try:
                left = left[os.write(fd, left) :]
            except BlockingIOError:
                select.select([], [fd], [])


def in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so no job control applies.
        return True


class Terminal:
    """The terminal that ``fd`` writes to. If ``interactive``, standard input is that terminal too.

    Enter it before any thread starts. It forks a process that puts the terminal back if this one is killed.
    """

    def __init__(self, fd: int, interactive: bool) -> None:
        self.fd, self.interactive = fd, interactive
        self.is_raw = False
        self.filter = EscapeFilter(interactive)
        self._modes = termios.tcgetattr(fd)
        self._undoing = b""
        self._closed = False
        self._writing = threading.Lock()

    def __enter__(self) -> Self:
        reading, self._guardian = os.pipe()
        self._guardian_pid = os.fork()
        if not self._guardian_pid:
            try:
                os.close(self._guardian)
                self._guard(reading)
            finally:
                os._exit(0)
        os.close(reading)
        return self

    def _guard(self, pipe: int) -> None:
        """Each line is what now undoes the command's sequences. A dot says that all has been undone."""
        os.setsid()
        undoing = b""
        with open(pipe, "rb") as lines:
            for line in lines:
                undoing = line.rstrip(b"\n")
        if undoing != b".":
            if self.interactive and not termios.tcgetattr(self.fd)[tty.OFLAG] & termios.OPOST:
                termios.tcsetattr(self.fd, termios.TCSANOW, self._modes)  # No shell has set its own yet.
            write_all(self.fd, undoing)

    def __exit__(self, *exception: object) -> None:
        self.restore()
        self._tell_guardian(b".")
        os.close(self._guardian)
        os.waitpid(self._guardian_pid, 0)

    def _tell_guardian(self, line: bytes) -> None:
        with suppress(OSError):
            os.write(self._guardian, line + b"\n")

    def size(self) -> list[int]:
        with suppress(OSError):
            columns, rows = os.get_terminal_size(self.fd)
            return [rows or 24, columns or 80]
        return [24, 80]

    def make_raw(self) -> None:
        if self.interactive and not self._closed:
            tty.setraw(self.fd, termios.TCSADRAIN)
            self.is_raw = True

    def make_cooked(self, when: int = termios.TCSADRAIN) -> None:
        if self.is_raw:
            self.is_raw = False
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            with suppress(termios.error):  # The terminal has been closed.
                termios.tcsetattr(self.fd, when, self._modes)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def show(self, data: bytes) -> None:
        """Write what the command has written."""
        with self._writing:
            if not self._closed:
                passed = self.filter.feed(data)
                if (undoing := self.filter.undoing()) != self._undoing:
                    self._undoing = undoing
                    self._tell_guardian(undoing)
                write_all(self.fd, passed)

    def restore(self) -> None:
        """Show no more. An answer that the command asked for and did not read must not reach the shell."""
        if not self._closed:
            self._closed = True
            with self._writing, suppress(OSError):
                write_all(self.fd, self._undoing)
            self.make_cooked(termios.TCSAFLUSH if self.filter.asked else termios.TCSADRAIN)
