"""Charts: the specifications of plotly, Vega-Lite and Vega, which pass as data under a type of our own.

The libraries' own types never pass, because their renderers draw in the page. Ours is drawn by the extension,
in a frame that allows no request and no script but its own. That frame is what makes a chart safe, since a
library can compute an address as it draws. The checks here refuse early what could not load there, so that
the user gets a note and the log gets a record.
"""

import json
import re
from typing import Any

from . import shapes
from .message import Report, TooCostly
from .shapes import Shape, as_dict, as_list, either, flag, list_of, number, pick, word

# Its value is JSON in a string. A notebook file would indent an object, and so grow several times larger.
CHART = "application/vnd.jupyter-sandbox.chart.v1"

_TYPES = re.compile(r"application/vnd\.(plotly|vegalite|vega)\.v\d{1,2}[+.]json")
_TILED = re.compile(r"(?:scatter|choropleth|density)map(?:box)?")
# Keys under which a chart keeps the user's own rows, where "url" or "source" is only a column's name.
_PLOTLY_ROWS = frozenset({"customdata", "meta", "geojson", "labelalias"})
_VEGA_ROWS = frozenset({"datasets", "values"})
# Keys under which Vega-Lite and Vega give a mark its picture and its link.
_MARK_PROPERTIES = frozenset({"mark", "image", "encoding", "enter", "update", "hover"})

_PLOTLY_CONFIG: dict[str, Shape] = {
    **dict.fromkeys(("staticPlot", "editable", "responsive", "showTips", "showAxisDragHandles"), flag),
    **dict.fromkeys(
        ("displayModeBar", "scrollZoom", "doubleClick"), either(flag, shapes.matching(r"[a-z3+]+"))
    ),
    **dict.fromkeys(("modeBarButtonsToAdd", "modeBarButtonsToRemove"), list_of(word)),
    "doubleClickDelay": number,
    "edits": lambda value: isinstance(value, dict) and all(map(flag, value.values())),
}
_PICTURE: dict[str, Shape] = {"filename": shapes.text, **dict.fromkeys(("width", "height", "scale"), number)}
_EMBED_OPTIONS: dict[str, Shape] = {
    "theme": word,
    "renderer": shapes.one_of("svg", "canvas"),
    "actions": flag,
    **dict.fromkeys(("formatLocale", "timeFormatLocale"), lambda value: isinstance(value, dict)),
}


class _Refused(Exception):
    """The chart would be empty without what it cannot load. The argument names what is withheld."""


def library_of(mime: str) -> str | None:
    """The library that draws outputs of this type, if it is one of ours."""
    match = _TYPES.fullmatch(mime)
    return match and match[1]


def description(library: str) -> str:
    """What a client shows that cannot draw the chart."""
    name = {"vegalite": "Vega-Lite", "vega": "Vega"}.get(library, library)
    return f"[sandbox] A {name} chart. The Sandbox extension draws it in JupyterLab and Notebook 7."


def clean(library: str, spec: Any, report: Report) -> str | None:
    """The value of a ``CHART`` output, or None if the chart is withheld."""
    if not shapes.shallow(spec):
        raise TooCostly
    try:
        if not isinstance(spec, dict):
            raise _Refused("output type")
        checked = _plotly(spec, report) if library == "plotly" else _vega(spec, report)
    except _Refused as refusal:
        report.withhold(refusal.args[0])
        return None
    try:
        chart = {"library": library, "spec": checked}
        text = json.dumps(chart, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:  # A number that JSON cannot hold.
        report.withhold("output type")
        return None
    report.spend("charts", len(text))
    return text


def _is_carried(source: Any) -> bool:
    return not isinstance(source, str) or source.startswith("data:image/")


def _plotly(figure: dict[str, Any], report: Report) -> dict[str, Any]:
    traces = [trace for trace in as_list(figure.get("data")) if isinstance(trace, dict)]
    if any(isinstance(kind := trace.get("type"), str) and _TILED.fullmatch(kind) for trace in traces):
        raise _Refused("map tiles")
    config = pick(figure.get("config"), _PLOTLY_CONFIG)
    if picture := pick(as_dict(figure.get("config")).get("toImageButtonOptions"), _PICTURE):
        config["toImageButtonOptions"] = picture
    parts = {"data": traces, "layout": as_dict(figure.get("layout")), "frames": as_list(figure.get("frames"))}
    return {**_plotly_part(parts, report), "config": config}


def _plotly_part(part: Any, report: Report) -> Any:
    if isinstance(part, list):
        return [_plotly_part(each, report) if isinstance(each, dict | list) else each for each in part]
    if not isinstance(part, dict):
        return part
    kept = {}
    for key, value in part.items():
        if key == "geojson" and isinstance(value, str):
            raise _Refused("chart data")
        if key == "source" and not _is_carried(value):
            report.withhold("remote content")
        elif key != "__proto__":
            kept[key] = value if key in _PLOTLY_ROWS else _plotly_part(value, report)
    return kept


def _vega(spec: dict[str, Any], report: Report) -> dict[str, Any]:
    kept: dict[str, Any] = _vega_part({**spec, "usermeta": None}, "", report)
    kept["usermeta"] = {
        "embedOptions": pick(as_dict(spec.get("usermeta")).get("embedOptions"), _EMBED_OPTIONS)
    }
    return kept


def _vega_part(part: Any, parent: str, report: Report) -> Any:
    if isinstance(part, list):
        return [_vega_part(each, parent, report) if isinstance(each, dict | list) else each for each in part]
    if not isinstance(part, dict):
        return part
    kept = {}
    for key, value in part.items():
        if (parent, key) == ("data", "url"):
            raise _Refused("chart data")
        if parent in _MARK_PROPERTIES and key == "href":
            report.withhold("chart link")
        elif parent in _MARK_PROPERTIES and key == "url" and not _is_carried(_constant(value)):
            report.withhold("remote content")
        elif key != "__proto__":
            kept[key] = value if key in _VEGA_ROWS else _vega_part(value, key, report)
    return kept


def _constant(channel: Any) -> Any:
    return channel.get("value") if isinstance(channel, dict) else channel
