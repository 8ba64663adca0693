"""Frames: where an output's scripts run in the ``interactive`` mode.

Two frames are nested. The inner one holds the guest's document. It has no origin, so it cannot reach the
page, and it inherits a content security policy that allows no request. The outer one holds only that policy
and the inner frame. It is needed because a frame may navigate itself unless its parent's policy forbids it.
"""

import re
from html import escape

from .message import Report

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' blob:; style-src 'unsafe-inline'; "
    "img-src data: blob:; media-src data: blob:; font-src data:; frame-src data:; worker-src blob:; "
    "base-uri 'none'; form-action 'none'"
)
_HEAD = (
    f'<!DOCTYPE html><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    '<meta http-equiv="x-dns-prefetch-control" content="off">'
)
_FILL = "display: block; width: 100%; height: 100%; border: 0"

# A frame cannot size itself without a script in the page. It starts at the height that its metadata
# asks for, and the reader can drag its corner.
DEFAULT_HEIGHT = 480
_HEIGHTS = (24, 2000)

_SCRIPTED = re.compile(r"<script[\s>]|\son[a-z]{3,24}=", re.IGNORECASE)


def guest_environment(mode: str) -> dict[str, str]:
    """Variables for the guest's kernel, which make plotting libraries write self-contained outputs."""
    return {} if mode == "safe" else {"JUPYTER_SANDBOX_OUTPUTS": mode}


def has_script(html: str) -> bool:
    return _SCRIPTED.search(html) is not None


def script_document(script: str) -> str:
    """A document that runs a JavaScript output, with the ``element`` that Jupyter would give it."""
    body = script.replace("</script", "<\\/script")
    return f'<div id="element"></div><script>{body}</script>'


def frame(document: str, height: float, report: Report) -> str:
    # Escaping twice turns each of the characters &, " and < into as many as ten.
    report.spend("frames", len(document) + 9 * sum(map(document.count, '&"<')))
    inner = f'<!DOCTYPE html><body style="margin: 0; font-family: sans-serif">{document}'
    outer = f'{_HEAD}<html style="height: 100%"><body style="margin: 0; height: 100%">{_iframe(inner)}'
    pixels = round(min(max(height, _HEIGHTS[0]), _HEIGHTS[1]))
    box = f"height: {pixels}px; resize: vertical; overflow: hidden; padding-bottom: 8px; background: white"
    # JupyterLab drops the frame from a notebook that is not trusted, and shows what it held.
    fallback = escape("Interactive output. Trust the notebook, or run the cell, to see it.")
    return f'<div style="{box}">{_iframe(outer, fallback)}</div>'


def _iframe(document: str, fallback: str = "") -> str:
    # An attribute may hold "<", but an exporter that reads HTML line by line would take it for a tag.
    source = document.replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;")
    return f'<iframe sandbox="allow-scripts" style="{_FILL}" srcdoc="{source}">{fallback}</iframe>'
