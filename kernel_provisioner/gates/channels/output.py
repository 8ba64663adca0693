"""Limits the amount of the guest's output, and sanitises it before it reaches clients.

Output, widget messages and debugger events each have an allowance of their own, so that a noisy cell does
not break the widgets or the debugger.
"""

import asyncio
from collections.abc import Callable
from enum import Enum
from typing import Any

from ...policy import Policy, raising, show_size
from ...sanitize import GuestMessage, OutputFilter, Place
from . import zmtp
from .libraries import read_library
from .messages import Message
from .requests import COMMS

_LIGHT = 2 << 10  # Markup up to this size is sanitised on the event loop. Markdown is slow to sanitise.
_LIGHT_TEXT = 256 << 10
_MAX_ERROR = 64 << 10  # A cell's first error still shows after its output was cut, if it is this small.
_MAX_WITHHELD = 1000  # Kinds of withheld output that are logged for one cell; repeats fold into one record.
# The least allowance for widgets and for the debugger. A single slider takes several KiB to create.
_MIN_PROTOCOL_ALLOWANCE = 1 << 20
_TOO_LARGE = f"An output was too large to pass (over {show_size(zmtp.MAX_KEPT)}, or millions of values)."


class _Traffic(Enum):
    """The kinds of iopub message that are counted separately."""

    OUTPUT = "Output"
    WIDGETS = "Widget messages"
    DEBUGGER = "Debugger events"


def _classify(message: Message) -> _Traffic:
    """Text that an Output widget or the debugger's console displays counts as output."""
    if message.type == "debug_event" and message.content.get("event") != "output":
        return _Traffic.DEBUGGER
    if message.type not in COMMS:
        return _Traffic.OUTPUT
    data = message.content.get("data")
    state = data.get("state") if isinstance(data, dict) else None
    updates_outputs = message.type == "comm_msg" and isinstance(state, dict) and state.get("outputs")
    return _Traffic.OUTPUT if updates_outputs else _Traffic.WIDGETS


class OutputGuard:
    """Applies ``max_output`` and the sanitiser to the messages of one sandbox."""

    def __init__(
        self,
        policy: Policy,
        record: Callable[[str, dict[str, Any]], None],
        note: Callable[[str], None],
        place: Place | None = None,
    ) -> None:
        self._limit = policy.max_output
        self._filter = OutputFilter(policy.outputs, place, read_library)
        self._filtering = asyncio.Lock()
        self._record = record
        self._note = note
        self.renew()

    def renew(self) -> None:
        """Reset the allowances. The gate calls this when a client asks for code to run."""
        self._used = dict.fromkeys(_Traffic, 0)
        self._reported: set[str] = set()
        self._error_passed = False
        self._withheld: set[tuple[str, str]] = set()

    def observe(self, message: Message) -> None:
        """Show the sanitiser a client's message, which it may need in order to check the reply."""
        self._filter.observe(message.type, message.content)

    def limit(self, message: Message) -> tuple[Message | None, str | None]:
        """Return the part of an iopub message that may pass, and the reason if an allowance was exceeded."""
        traffic = _classify(message)
        if traffic is _Traffic.OUTPUT:
            return self._limit_output(message)
        if message.cut:
            return None, _TOO_LARGE
        if self._limit is not None:
            allowance = max(self._limit, _MIN_PROTOCOL_ALLOWANCE)
            # A dropped message is not counted, so one huge widget does not silence the others.
            if self._used[traffic] + message.size > allowance:
                size = show_size(allowance)
                return None, f"{traffic.value} past {size} are dropped. {raising('max_output', allowance)}"
            self._used[traffic] += message.size
        return message, None

    def _limit_output(self, message: Message) -> tuple[Message | None, str | None]:
        left = None if self._limit is None else max(0, self._limit - self._used[_Traffic.OUTPUT])
        self._used[_Traffic.OUTPUT] += message.size
        if self._limit is not None and self._used[_Traffic.OUTPUT] > self._limit:
            size = show_size(self._limit)
            reason = f"Output past max_output ({size}) is cut. {raising('max_output', self._limit)}"
        elif message.cut:
            reason = _TOO_LARGE
        else:
            return message, None
        if message.type == "error" and message.size <= _MAX_ERROR and not self._error_passed:
            self._error_passed = True
            return message, reason
        text = message.content.get("text")
        if message.type == "stream" and isinstance(text, str) and left:
            message.content["text"] = text.encode(errors="replace")[:left].decode(errors="ignore") + "\n"
            return message, reason
        return None, reason

    def admits(self, size: int) -> bool:
        """Count an output that did not come as an iopub message. Returns whether it may be shown."""
        passed, reason = self._limit_output(Message({"msg_type": "display_data"}, size=size))
        if reason:
            self.report_cut(reason)
        return passed is not None

    def report_cut(self, reason: str) -> None:
        """Log a reason that ``limit`` gave and show it to the user, once for each cell."""
        if reason not in self._reported:
            self._reported.add(reason)
            fields = {"limit": "max_output", "value": self._limit, "action": "cut", "detail": reason}
            self._record("limit", fields)
            self._note(reason)

    async def sanitize(self, message: Message) -> list[GuestMessage]:
        """Return the messages that clients get in place of ``message``."""
        given = GuestMessage(message.type, message.content, message.metadata, message.buffers)
        light = _LIGHT_TEXT if message.type in ("stream", "error") else _LIGHT
        async with self._filtering:
            if message.size <= light:
                result = self._filter.filter(given)
            else:
                result = await asyncio.to_thread(self._filter.filter, given)
        for each in result.withheld:
            if (each.what, each.note) not in self._withheld and len(self._withheld) < _MAX_WITHHELD:
                self._withheld.add((each.what, each.note))
                self._record("output", {"withheld": each.what, "detail": each.note})
                if not each.shown:
                    self._note(each.note)
        return list(result.messages)
