"""Text that the kernel asks to have written into a cell, as ``%load`` does.

A client would write it at once. It becomes an output instead, in which the extension shows the text and a
button that writes it.
"""

import json
from typing import Any

from .message import GuestMessage, Report
from .shapes import as_dict, as_list

CELL_TEXT = "application/vnd.jupyter-sandbox.cell-text.v1"
MAX_TEXT = 1 << 20  # Characters.


def offer(reply: dict[str, Any], report: Report) -> list[GuestMessage]:
    """The output for an ``execute_reply``, if it needs one. IPython too keeps only a cell's last request."""
    payloads = map(as_dict, as_list(reply.get("payload")))
    asked = [each for each in payloads if each.get("source") == "set_next_input"]
    if not asked or not isinstance(text := asked[-1].get("text"), str):
        return []
    if len(text) > MAX_TEXT:
        report.withhold("oversized output")
        return []
    value = json.dumps({"text": text, "replace": asked[-1].get("replace") is True})
    data = {CELL_TEXT: value, "text/plain": report.show("cell text")}
    return [GuestMessage("display_data", {"data": data, "metadata": {}})]
