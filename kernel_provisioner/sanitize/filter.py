"""The filter's entry point: it decides which messages may pass, and which module rebuilds each."""

from typing import Any

from . import cell_text, debugger, shapes, unfiltered
from .bundles import Bundles
from .links import Place
from .message import Filtered, GuestMessage, Report
from .outputs import OUTPUT_TYPES, clean_content
from .pages import Libraries
from .replies import Replies
from .shapes import pick
from .widgets import Widgets

# Only the server may send "restarting" or "dead", because they make JupyterLab drop its connection.
_STATES = ("busy", "idle", "starting")
_DISPLAYS = ("display_data", "execute_result", "update_display_data")

# Messages that hold only plain values: the shape of each field, and its value if it lacks that shape.
_PLAIN: dict[str, tuple[dict[str, shapes.Shape], dict[str, Any]]] = {
    "execute_input": (
        {"code": shapes.text, "execution_count": shapes.integer},
        {"code": "", "execution_count": 0},
    ),
    "clear_output": ({"wait": shapes.flag}, {"wait": False}),
    "input_request": ({"prompt": shapes.text, "password": shapes.flag}, {"prompt": "", "password": False}),
    "iopub_welcome": ({"subscription": shapes.text}, {"subscription": ""}),
}
_REPLY_METADATA = {
    "started": shapes.matching(r"[\dTZ:.+-]+"),
    "status": shapes.word,
    "engine": shapes.identifier,
    "dependencies_met": shapes.flag,
}


class OutputFilter:
    """Filters all that one sandbox sends, in order. One call at a time, from any thread."""

    def __init__(
        self, mode: str, place: Place | None = None, libraries: Libraries = lambda name: None
    ) -> None:
        if mode not in ("safe", "interactive", "unfiltered"):
            raise ValueError(f"outputs must be 'safe', 'interactive' or 'unfiltered', not {mode!r}")
        self._unfiltered = mode == "unfiltered"
        self._place = place
        self._interactive = mode == "interactive"
        self._bundles = Bundles(self._interactive, libraries)
        self._widgets = Widgets(self._bundles)
        self._replies = Replies(self._bundles, self._widgets)

    def observe(self, msg_type: str, content: dict[str, Any]) -> None:
        """Take note of a message from the client. This may be called while ``filter`` runs."""
        if msg_type == "complete_request":
            self._replies.expect_completion(shapes.as_dict(content))
        elif msg_type == "comm_msg":
            self._widgets.observe(shapes.as_dict(content))

    def filter(self, message: GuestMessage) -> Filtered:
        """Return what the client gets in place of ``message``. The argument is not modified.

        For a reply, that is the reply and then any outputs to show with it.
        """
        report = Report(self._interactive, self._place)
        if not isinstance(message.content, dict):
            message = GuestMessage(message.msg_type, {})
        if self._unfiltered:
            return Filtered([unfiltered.completed(message)], [])
        messages = [] if (clean := self._rebuild(message, report)) is None else [clean]
        if message.msg_type == "execute_reply":
            messages += cell_text.offer(message.content, report)
        return Filtered(messages, report.withheld)

    def _rebuild(self, message: GuestMessage, report: Report) -> GuestMessage | None:
        kind, content = message.msg_type, message.content
        if kind in OUTPUT_TYPES or kind in _DISPLAYS:
            clean = clean_content(kind, content, self._bundles, report)
            if kind in _DISPLAYS and ("transient" in content or kind == "update_display_data"):
                clean["transient"] = pick(content.get("transient"), {"display_id": shapes.text})
            return GuestMessage(kind, clean)
        if kind == "status" and content.get("execution_state") in _STATES:
            return GuestMessage(kind, {"execution_state": content["execution_state"]})
        if kind in _PLAIN:
            fields, defaults = _PLAIN[kind]
            return GuestMessage(kind, {**defaults, **pick(content, fields)})
        if kind.endswith("_reply"):
            clean = self._replies.clean(kind, content, report)
            return GuestMessage(kind, clean, pick(message.metadata, _REPLY_METADATA))
        if kind == "comm_msg":
            return self._widgets.update(message, report)
        if kind == "comm_open":
            return self._widgets.open(message, report)
        if kind == "comm_close":
            return self._widgets.close(message)
        if kind == "debug_event":  # debugpy sends some of its own, which no client of Jupyter reads.
            event = debugger.clean_event(content)
            return None if event is None else GuestMessage(kind, event)
        report.withhold("message")
        return None
