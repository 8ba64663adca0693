"""Pages: whole documents that an output carries in a frame of its own, as folium's maps do.

Our frame has no network. So where a page names a well-known library by its URL, our copy takes that place.
This is a convenience, and the frame is as closed as before.
"""

import re
from collections.abc import Callable
from html import unescape

from .message import Report

Libraries = Callable[[str], str | None]  # The text of one of our copies, by its name, if it is installed.

# A tag ends at the next "<" at the latest, so each search is linear.
_PAGE = re.compile(r"""<iframe\s[^<>]{0,512}?(?:srcdoc=|src=["']?data:text/html)""", re.IGNORECASE)
_SOURCE = re.compile(r'(<iframe\s[^<>]{0,512}?srcdoc=")([^"<]*+)(?=")', re.IGNORECASE)
_REMOTE = re.compile(
    r"""<(script|link)\s[^<>]{0,256}?(?:src|href)=["']((?:https?:)?//[^"'<>]{1,512}+)["'][^<>]{0,512}+>"""
    r"(?:\s{0,64}+</script>)?",
    re.IGNORECASE,
)
# What folium puts around its frame.
_WRAPPING = re.compile(
    r"</?(?:div|span|iframe)\b[^<>]*+>|Make this Notebook Trusted to load map: File -> Trust Notebook|\s++"
)
_MAX_WRAPPING = 2048
_COPIES = {
    name: re.compile(pattern)
    for name, pattern in {
        "leaflet.js": r"/leaflet[@/]1\.[\d.]+/(?:dist/)?leaflet(?:\.min)?\.js$",
        "leaflet.css": r"/leaflet[@/]1\.[\d.]+/(?:dist/)?leaflet(?:\.min)?\.css$",
        "jquery.js": r"/jquery-[123]\.[\d.]+(?:min\.)?js$",
        "d3.js": r"/d3/3\.[\d.]+/d3(?:\.min)?\.js$|/d3\.v3(?:\.min)?\.js$",
        "markers.js": r"/leaflet\.awesome-markers(?:\.min)?\.js$",
        "markers.css": r"/leaflet\.awesome-markers\.css$",
        "clusters.js": r"/leaflet\.markercluster\.js$",
        "clusters.css": r"/MarkerCluster(?:\.Default)?\.css$",
        "heat.js": r"/leaflet[_-]heat(?:\.min)?\.js$",
    }.items()
}
# Every folium page names these, and works without them.
_DISPENSABLE = re.compile(r"/bootstrap|font-?awesome|awesome\.rotate")


def has_page(html: str) -> bool:
    return _PAGE.search(html) is not None


def is_page(html: str) -> bool:
    """Whether ``html`` is one page in a frame, and nothing that could be shown without it."""
    return _lone_page(html) is not None


def _lone_page(html: str) -> str | None:
    if page := _SOURCE.search(html):
        around = html[: page.end(1)] + html[page.end() :]
        if len(around) <= _MAX_WRAPPING and around.count("<iframe") == 1 and not _WRAPPING.sub("", around):
            return page[2]
    return None


def complete(html: str, libraries: Libraries, report: Report) -> str:
    """``html`` with our copies in it. If it is no more than one page in a frame, then that page."""
    report.spend("pages", len(html))
    if (page := _lone_page(html)) is not None:
        return _with_copies(_unescaped(page, report), libraries, report)

    def inner(match: re.Match[str]) -> str:
        report.spend("nodes", 1)
        source = _with_copies(_unescaped(match[2], report), libraries, report)
        return match[1] + source.replace("&", "&amp;").replace('"', "&quot;").replace("<", "&lt;")

    return _with_copies(_SOURCE.sub(inner, html), libraries, report)


def _unescaped(text: str, report: Report) -> str:
    report.spend("pages", 8 * text.count("&"))
    try:
        return unescape(text)
    except ValueError:  # A character's number has too many digits for Python.
        return text


def _with_copies(document: str, libraries: Libraries, report: Report) -> str:
    used: set[str] = set()

    def copy(match: re.Match[str]) -> str:
        report.spend("nodes", 1)
        name = next((name for name, pattern in _COPIES.items() if pattern.search(match[2])), None)
        if name in used:
            return ""
        if name and (text := libraries(name)):
            used.add(name)
            report.spend("pages", len(text))
            return f"<script>{text}</script>" if name.endswith(".js") else f"<style>{text}</style>"
        if match[1].lower() == "script" and not _DISPENSABLE.search(match[2]):
            report.withhold("remote script")
        return match[0]

    if "L.tileLayer(" in document:
        report.withhold("map tiles")
    return _REMOTE.sub(copy, document)
