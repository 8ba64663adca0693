"""The kernel's part in a checkpoint: it holds its output back, and brings clients up to date."""

from __future__ import annotations

import importlib
import sys
import threading
from typing import Any

_BEAT = 0.002  # Seconds.


class Hold:
    """Occupies the thread that publishes, so that output queues up behind it.

    Meanwhile that thread repeats a message of its own. The first tells the gate that all earlier output has
    arrived. The first on a new connection tells it that ZeroMQ publishes there.
    """

    def __init__(self, app: Any) -> None:
        self._released = threading.Event()
        thread = app.iopub_thread

        def repeat() -> None:
            while not self._released.is_set():
                app.session.send(thread.socket, "sandbox_held", {})
                self._released.wait(_BEAT)

        thread.schedule(repeat)

    def release(self) -> None:
        self._released.set()


def continue_count(shell: Any, last: int) -> None:
    """Number the next cell after ``last``. The cells that were taken back leave empty places in ``In``."""
    if last >= shell.execution_count:
        history = shell.history_manager
        for inputs in (history.input_hist_parsed, history.input_hist_raw):
            inputs.extend([""] * (last + 1 - len(inputs)))
        shell.execution_count = last + 1


def update_comms(app: Any, shown: list[str]) -> None:
    """Of the comms that clients have open, close those that do not exist yet, and resend the others."""
    comms = importlib.import_module("comm").get_comm_manager().comms
    widgets = getattr(sys.modules.get("ipywidgets.widgets.widget"), "_instances", {})
    for comm_id in shown:
        if comm_id not in comms:
            app.session.send(app.iopub_socket, "comm_close", {"comm_id": comm_id, "data": {}})
        elif comm_id in widgets:
            widgets[comm_id].send_state()
