"""ipympl's canvas, the one widget from outside ipywidgets that passes.

The kernel draws, and the page only shows the pictures and reports the mouse. The widget's code in the page
writes every text as text. That was read in the versions listed here, so any other is withheld.
"""

import json
from typing import Any

from . import media, shapes
from .shapes import Shape, as_dict, flag, list_of, number, pick, text, word

MODULE = "jupyter-matplotlib"
VERSIONS = ("^0.11", "^0.12")  # ipympl 0.9 and 0.10.

_MAX_MESSAGE = 4096  # Characters of JSON in a message to the canvas. Its pictures come as buffers.
_MAX_SIDE = 1 << 14  # Pixels. The page allocates the canvas at the size that the kernel names.
_PNG_URL = "data:image/png;base64,"


def _side(value: Any) -> bool:
    return number(value) and 0 <= value <= _MAX_SIDE


def _tool(value: Any) -> bool:
    """A button's name, tooltip, icon and action."""
    return list_of(text)(value) and len(value) == 4 and word(value[2]) and shapes.identifier(value[3])


TRAITS: dict[str, Shape] = {
    **dict.fromkeys(("header_visible", "footer_visible", "resizable", "capture_scroll", "collapsed"), flag),
    **dict.fromkeys(("_rubberband_x", "_rubberband_y", "_rubberband_width", "_rubberband_height"), number),
    **dict.fromkeys(("_cursor", "_image_mode", "_current_action", "toolbar_position"), word),
    **dict.fromkeys(("_figure_label", "_message"), text),
    "pan_zoom_throttle": number,
    "toolbar_visible": shapes.either(flag, word),
    "toolitems": list_of(_tool),
    "_size": list_of(_side),
}
_MESSAGES: dict[str, dict[str, Shape]] = {
    **{kind: {} for kind in ("binary", "draw", "resize")},
    # matplotlib sends these too, and the page does nothing with them.
    **{kind: {} for kind in ("history_buttons", "navigate_mode", "capture_scroll", "refresh")},
    "rubberband": dict.fromkeys(("x0", "y0", "x1", "y1"), number),
    "save": {"format": shapes.one_of("png", "jpg", "jpeg", "svg", "pdf")},
}


def picture(value: Any) -> str | None:
    """A canvas's saved picture, as a URL that fetches nothing. ipympl sometimes leaves out its prefix."""
    if isinstance(value, str) and media.is_base64(data := value.removeprefix(_PNG_URL)):
        return _PNG_URL + data
    return None


def message(content: Any) -> dict[str, Any] | None:
    """Rebuild a message to the canvas. The page calls the method that its type names."""
    source = as_dict(content).get("data")
    if not isinstance(source, str) or len(source) > _MAX_MESSAGE:
        return None
    try:
        fields = as_dict(json.loads(source))
    except (ValueError, RecursionError):
        return None
    if not isinstance(kind := fields.get("type"), str) or kind not in _MESSAGES:
        return None
    clean = {"type": kind, **pick(fields, _MESSAGES[kind])}
    return None if kind == "save" and clean.get("format") != fields.get("format") else clean


def asks_to_save(content: dict[str, Any]) -> bool:
    """Whether a client's comm message is a click on the toolbar's download button."""
    click = as_dict(as_dict(content.get("data")).get("content"))
    return (click.get("type"), click.get("name")) == ("toolbar_button", "save_figure")
