"""``outputs = "unfiltered"``: every message passes with all that it holds.

The gate, the Python API and MCP read a few fields of outputs and replies. Only where one of those is
missing, or is not of the type that the protocol gives it, does it get a value of that type.
"""

from typing import Any

from . import shapes
from .message import GuestMessage
from .outputs import COUNT, clean_error
from .shapes import as_dict, pick

CAVEAT = (
    "Outputs are unfiltered: one can run a script in your browser with your Jupyter login, and so reach all "
    "that the sandbox keeps from the code."
)


def completed(message: GuestMessage) -> GuestMessage:
    kind, content = message.msg_type, message.content
    fields: dict[str, Any] = {}
    if kind == "stream":
        fields = {"text": "", **pick(content, {"text": shapes.text})}
        fields["name"] = "stderr" if content.get("name") == "stderr" else "stdout"
    elif kind in ("display_data", "update_display_data", "execute_result"):
        fields = {"data": _bundle(as_dict(content.get("data"))), "metadata": as_dict(content.get("metadata"))}
    elif kind == "input_request":
        fields = {
            "prompt": "",
            "password": False,
            **pick(content, {"prompt": shapes.text, "password": shapes.flag}),
        }
    elif kind.endswith("_reply") and kind != "debug_reply" and not shapes.text(content.get("status")):
        fields = {"status": "error"}
    if kind in ("execute_result", "execute_reply"):
        fields |= {"execution_count": None, **pick(content, COUNT)}
    if kind == "error" or (kind.endswith("_reply") and (content | fields).get("status") == "error"):
        fields |= clean_error(content)
    if "transient" in content:
        transient = as_dict(content["transient"]).items()
        fields["transient"] = {
            key: each for key, each in transient if key != "display_id" or shapes.text(each)
        }
    return GuestMessage(kind, content | fields, message.metadata, message.buffers)


def _bundle(data: dict[str, Any]) -> dict[str, Any]:
    """Text and pictures are strings, which a notebook file may have split into lines."""
    kept = {}
    for mime, value in data.items():
        if not mime.startswith(("text/", "image/")) or isinstance(value, str):
            kept[mime] = value
        elif shapes.list_of(shapes.text)(value):
            kept[mime] = "".join(value)
    return kept
