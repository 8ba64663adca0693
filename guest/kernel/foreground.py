"""Runs the command of ``jupyter sandbox run``, with each of its standard streams on a stream to the caller.

``layout`` names what descriptors 0, 1 and 2 lead to, and two with one name share it. The caller connects a
stream for orders, and then one for each name. ``terminal`` is a pseudo-terminal made here; the others are
pipes. An order is a line of JSON: a ``signal``, or the window's ``size``.
"""

from __future__ import annotations

import errno
import fcntl
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import termios
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, Callable

from . import commands

_BLOCK = 1 << 18
_PIPE = 1 << 20  # The most that a pipe holds, and so the most that a command can have left in one.
# Seconds that the output of what the command left running is waited for. A `tee` may still be writing.
_STRAGGLERS = {"terminal": 0.05, "stdout": 2.0, "stderr": 2.0}
_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo")
_IUTF8 = 0o40000


def run(
    name: str, argv: list[str], layout: list[str], size: list[int], variables: dict[str, str]
) -> dict[str, Any]:
    """Returns its ``status``, the bytes ``sent`` on each stream, and whether a pipe was ``left`` open."""
    with ExitStack() as stack:
        with commands.listen(name) as listener:
            streams = {each: commands.accept(listener) for each in dict.fromkeys(["orders", *layout])}
        for stream in streams.values():
            stack.callback(_hang_up, stream)
        ours, theirs = {}, {}
        for each in dict.fromkeys(layout):
            ours[each], theirs[each] = _open(each, layout[0] == "terminal", size)
        try:
            process = _start(argv, [theirs[each] for each in layout], layout, variables)
        finally:
            for fd in theirs.values():
                os.close(fd)
        command = _Command(process, ours.get("terminal"))
        _thread(command.obey, streams["orders"])
        _thread(_copy_input, streams[layout[0]], ours[layout[0]], layout[0] == "stdin")
        outputs = [_thread(command.copy, each, ours[each], streams[each]) for each in set(layout[1:])]
        try:
            status = command.wait()
            for thread in outputs:
                thread.join()
        except BaseException:
            command.signal(signal.SIGKILL)
            raise
        return {"status": status, "sent": command.sent, "left": command.left}


def _thread(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _hang_up(stream: socket.socket) -> None:
    with suppress(OSError):
        stream.shutdown(socket.SHUT_WR)


def _open(name: str, interactive: bool, size: list[int]) -> tuple[int, int]:
    """Our end, and the command's."""
    if name != "terminal":
        reading, writing = os.pipe()
        return (writing, reading) if name == "stdin" else (reading, writing)
    master, slave = os.openpty()
    modes = termios.tcgetattr(slave)
    modes[0] |= _IUTF8
    if not interactive:  # The host's terminal is not raw then, and makes its own line ends.
        modes[1] &= ~termios.OPOST
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    _resize(master, size)
    return master, slave


def _resize(terminal: int, size: list[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))


def _start(
    argv: list[str], ends: list[int], layout: list[str], variables: dict[str, str]
) -> subprocess.Popen[bytes]:
    def take_terminal() -> None:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        try:
            os.close(os.open("/dev/tty", os.O_RDWR))
        except OSError:  # In older releases of gVisor that name leads nowhere, and /dev is ours to change.
            with suppress(OSError):
                os.symlink(os.ttyname(0), "/dev/.tty")
                os.rename("/dev/.tty", "/dev/tty")

    def start(argv: list[str]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            argv,
            env=commands.environment(given, terminal=interactive),
            stdin=ends[0],
            stdout=ends[1],
            stderr=ends[2],
            start_new_session=True,
            preexec_fn=take_terminal if interactive else None,
        )

    interactive = layout[0] == "terminal"
    given = {name: value for name, value in variables.items() if name not in commands.chosen}
    if (kind := given.get("TERM")) and not any(os.path.exists(f"{at}/{kind[0]}/{kind}") for at in _TERMINFO):
        given["TERM"] = "xterm-256color"
    try:
        return start(argv)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return start(["/bin/sh", shutil.which(argv[0]) or argv[0], *argv[1:]])  # A script with no `#!` line.


def _copy_input(stream: socket.socket, fd: int, closes: bool) -> None:
    with suppress(OSError):
        while data := memoryview(stream.recv(_BLOCK)):
            while data:
                data = data[os.write(fd, data) :]
    if closes:
        os.close(fd)


class _Command:
    def __init__(self, process: subprocess.Popen[bytes], terminal: int | None) -> None:
        self.sent: dict[str, int] = {}
        self.left = False
        self._process, self._terminal = process, terminal
        self._ended, self._end = os.pipe()
        self._held = False  # The caller has stopped it.

    def signal(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, number)

    def wait(self) -> int:
        while os.WIFSTOPPED(status := os.waitpid(self._process.pid, os.WUNTRACED)[1]):
            if not self._held:  # No shell is there to bring it back from Ctrl-Z.
                self.signal(signal.SIGCONT)
        os.close(self._end)
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def obey(self, orders: socket.socket) -> None:
        with suppress(OSError):
            for order in map(json.loads, orders.makefile("rb")):
                if "signal" in order:
                    self._held = order["signal"] == signal.SIGSTOP
                    self.signal(order["signal"])
                elif self._terminal is not None:
                    _resize(self._terminal, order["size"])
                    self._tell_of_resize()
        self.signal(signal.SIGHUP)  # The caller has gone.

    def _tell_of_resize(self) -> None:
        """gVisor does not signal a change of size, nor always say which job is in the foreground."""
        groups = set()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if os.getsid(pid) == self._process.pid:
                    groups.add(os.getpgid(pid))
        for group in groups:
            with suppress(OSError):
                os.killpg(group, signal.SIGWINCH)

    def copy(self, name: str, fd: int, stream: socket.socket) -> None:
        """Only time in which there is nothing to read counts as waiting, so a slow reader loses nothing."""
        poller, patience, self.sent[name] = select.poll(), _STRAGGLERS[name], 0
        for each in (fd, self._ended):
            poller.register(each, select.POLLIN)

        def move() -> int:
            data = os.read(fd, _BLOCK)
            self.sent[name] += len(data)
            stream.sendall(data)
            return len(data)

        with suppress(OSError):  # A terminal ends with EIO, and a stream when the caller's reader has gone.
            while self._ended not in dict(poller.poll()) and move():
                pass
            poller.unregister(self._ended)
            last = self.sent[name] + 4 * _PIPE
            while True:
                began = time.monotonic()
                if self.sent[name] > last or not poller.poll(max(0.0, patience) * 1000):
                    self.left = self.left or name != "terminal"
                    break
                patience -= time.monotonic() - began
                if not move():
                    break
        _hang_up(stream)
        if name != "terminal":
            os.close(fd)  # If the command writes more, it gets SIGPIPE.
