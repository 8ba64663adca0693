"""The kernel's part in a checkpoint: it holds its output back, and brings clients up to date."""

from __future__ import annotations

import ctypes
import importlib
import os
import re
import sys
import threading
from contextlib import suppress
from typing import Any

_BEAT = 0.002  # Seconds.
_CHANNEL = re.compile(rb"/ports/host_100[1-4]|/run/kernel/channel-[1-4]")
_REFERENCE = re.compile(r"IPY_MODEL_([\w-]+)")

_libc = ctypes.CDLL(None)


class Hold:
    """Occupies the thread that publishes, so that output queues up behind it.

    Meanwhile that thread repeats a message of its own. The first tells the gate that all earlier output has
    arrived. The first on a new connection tells it that ZeroMQ publishes there.
    """

    def __init__(self, app: Any, number: int) -> None:
        self._released = threading.Event()
        thread = app.iopub_thread

        def repeat() -> None:
            while not self._released.is_set():
                app.session.send(thread.socket, "sandbox_held", {"number": number})
                self._released.wait(_BEAT)

        thread.schedule(repeat)

    def release(self) -> None:
        self._released.set()


class Channels:
    """Closes the kernel's channels in each forked child, which would keep them open through a checkpoint."""

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}
        os.register_at_fork(before=self._find, after_in_child=self._close)

    def _find(self) -> None:
        with suppress(OSError):
            if self._inodes and all(os.fstat(fd).st_ino == inode for fd, inode in self._inodes.items()):
                return
        self._inodes = {}
        with suppress(OSError):  # A lack of descriptors must not fail the fork.
            self._inodes = {
                fd: os.fstat(fd).st_ino for fd in map(int, os.listdir("/proc/self/fd")) if _is_channel(fd)
            }

    def _close(self) -> None:
        with suppress(OSError), open(os.devnull) as null:
            for fd in self._inodes:
                os.dup2(null.fileno(), fd, inheritable=False)
        self._inodes = {}


def _is_channel(fd: int) -> bool:
    """This asks the C library, because making a Python socket could change the descriptor's flags."""
    names = b""
    for ask in (_libc.getpeername, _libc.getsockname):
        name, size = ctypes.create_string_buffer(128), ctypes.c_uint32(128)
        if ask(fd, name, ctypes.byref(size)):
            return False
        names += name.raw
    return bool(_CHANNEL.search(names))


def continue_count(shell: Any, last: int) -> None:
    """Number the next cell after ``last``. The cells that were taken back leave empty places in ``In``."""
    if last >= shell.execution_count:
        history = shell.history_manager
        for inputs in (history.input_hist_parsed, history.input_hist_raw):
            inputs.extend([""] * (last + 1 - len(inputs)))
        shell.execution_count = last + 1


def update_comms(app: Any, shown: list[str]) -> None:
    """Close the comms that do not exist yet, resend the widgets that clients have, and open the others."""
    comms = importlib.import_module("comm").get_comm_manager().comms
    module = sys.modules.get("ipywidgets.widgets.widget")
    widgets = {id: each for id, each in getattr(module, "_instances", {}).items() if id in comms}
    known = set(shown)
    for comm_id in widgets:
        with suppress(Exception):  # A widget of the user's own must not fail the restore.
            _reopen(module, widgets, comm_id, known)
    for comm_id in shown:
        if comm_id not in comms:
            app.session.send(app.iopub_socket, "comm_close", {"comm_id": comm_id, "data": {}})
        elif comm_id in widgets:
            with suppress(Exception):
                widgets[comm_id].send_state()


def _reopen(module: Any, widgets: dict[str, Any], comm_id: str, known: set[str]) -> None:
    """A restart or an earlier rewind has closed the widget for clients. Those that it refers to go first."""
    if comm_id in known or comm_id not in widgets:
        return
    known.add(comm_id)
    state, paths, buffers = module._remove_buffers(widgets[comm_id].get_state())
    for other in _REFERENCE.findall(repr(state)):
        _reopen(module, widgets, other, known)
    metadata = {"version": module.__protocol_version__}
    widgets[comm_id].comm.open({"state": state, "buffer_paths": paths}, metadata, buffers)
