"""Bundles: one output in several MIME types, with the metadata that says how to show them."""

import hashlib
from typing import Any

from . import charts, frames, markdown, markup, media, pages, shapes, tex
from .message import Report, TooCostly
from .shapes import as_dict, pick

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"

_MAX_REMEMBERED = 4096  # Digests of what we produced. An Output widget seldom holds more than a few.

_RASTERS = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp"})
_SCRIPTS = ("application/javascript", "text/javascript")
_MARKUP = frozenset({"text/html", "text/markdown", "text/latex", "image/svg+xml"})
# Clients show these types as a tree of text, or only store them for scrapbook to read.
_DATA = frozenset(
    {"application/json", "application/scrapbook.scrap.json+json", "application/scrapbook.scrap.text+json"}
)
_SCRIPTED_TYPES = ("application/vnd.bokehjs_", "application/vnd.holoviews_", *_SCRIPTS)

_VIEW = {"model_id": shapes.identifier, "version_major": shapes.integer, "version_minor": shapes.integer}
_PICTURE: dict[str, shapes.Shape] = {
    "width": shapes.number,
    "height": shapes.number,
    "unconfined": shapes.flag,
    "needs_background": shapes.one_of("light", "dark"),
    "alt": shapes.matching(r"[\w .,:;!?()-]*"),
}
_METADATA: dict[str, dict[str, shapes.Shape]] = {
    **dict.fromkeys((*_RASTERS, "image/svg+xml"), _PICTURE),
    "application/json": {"expanded": shapes.flag, "root": shapes.text},
    "scrapbook": {"name": shapes.text, "data": shapes.flag, "display": shapes.flag},
}


class Bundles:
    def __init__(self, interactive: bool, libraries: pages.Libraries) -> None:
        self._interactive = interactive
        self._libraries = libraries
        # Digests of the HTML and the charts that we produced. An Output widget sends what it shows to the
        # kernel, which sends it back. That is already clean, and cleaning HTML again would add another box.
        self._ours: dict[bytes, None] = {}

    def clean(self, holder: Any, report: Report) -> dict[str, Any]:
        """The ``data`` and ``metadata`` of a message, an output, a payload or an expression's value."""
        data, metadata = as_dict(as_dict(holder).get("data")), as_dict(as_dict(holder).get("metadata"))
        clean: dict[str, Any] = {}
        height = pick(metadata.get("text/html"), _PICTURE).get("height", frames.DEFAULT_HEIGHT)
        if library := next(filter(None, map(charts.library_of, data)), None):
            data = self._add_chart(clean, library, data, report)
        for mime, value in data.items():
            if mime not in _DATA and isinstance(value, list) and all(map(shapes.text, value)):
                value = "".join(value)  # As a notebook file stores it.
            try:
                self._add(clean, mime, value, height, report)
            except TooCostly:
                report.withhold("oversized output")
        if (data or library) and not clean and report.withheld:
            clean["text/plain"] = report.show(report.withheld[-1].what)
        return {"data": clean, "metadata": _metadata(metadata) if metadata else {}}

    def _add_chart(
        self, clean: dict[str, Any], library: str, data: dict[str, Any], report: Report
    ) -> dict[str, Any]:
        """Add the bundle's chart. Returns the pictures of it, since its other forms only load a script."""
        spec = next(value for mime, value in data.items() if charts.library_of(mime))
        try:
            if chart := charts.clean(library, spec, report):
                clean[charts.CHART] = self._remember(chart, charts.CHART)
                clean["text/plain"] = charts.description(library)
        except TooCostly:
            report.withhold("oversized output")
        return {mime: value for mime, value in data.items() if mime.startswith("image/")}

    def _add(self, clean: dict[str, Any], mime: str, value: Any, height: float, report: Report) -> None:
        if isinstance(value, str):
            if mime == "text/plain" or (mime in _RASTERS and media.is_base64(value)):
                clean[mime] = value
                return
            if mime == charts.CHART and _digest(value, mime) in self._ours:
                clean[mime] = value
                return
            if mime in _MARKUP:
                self._add_markup(clean, mime, value, height, report)
                return
            if mime in _SCRIPTS and self._interactive:
                if "text/html" not in clean:
                    document = frames.script_document(value)
                    clean["text/html"] = self._remember(frames.frame(document, height, report))
                return
        if mime in _DATA and shapes.shallow(value):
            clean[mime] = value
        elif mime == WIDGET_VIEW and "model_id" in (view := pick(value, _VIEW)):
            clean[mime] = view
        elif mime.startswith(_SCRIPTED_TYPES) and not self._interactive:
            report.withhold("script")
        else:
            report.withhold("output type")

    def _add_markup(self, clean: dict[str, Any], mime: str, text: str, height: float, report: Report) -> None:
        if mime == "text/latex":
            clean[mime] = tex.clean_latex(text, report)
        elif mime == "image/svg+xml":
            if drawing := markup.clean_svg(text, report):
                clean[mime] = drawing
            else:
                report.withhold("media")
        elif mime == "text/markdown":
            inert = markdown.is_inert(text, report)
            # Clients prefer HTML, so when both are present only text clients use the Markdown.
            if "text/html" not in clean and (not inert or markdown.has_heading(text)):
                clean["text/html"] = self._remember(markdown.to_html(text, report))
            # This comes last, so that Markdown with a heading is withheld if rendering it raises TooCostly.
            if inert:
                clean[mime] = text
        elif _digest(text, mime) in self._ours:
            clean[mime] = text
        elif self._interactive and (frames.has_script(text) or pages.has_page(text)):
            document = pages.complete(text, self._libraries, report)
            clean[mime] = self._remember(frames.frame(document, height, report))
        elif pages.is_page(text):
            report.withhold("script")
        else:
            if pages.has_page(text):
                report.withhold("script")
            clean[mime] = self._remember(markup.clean_html(text, report))

    def _remember(self, text: str, mime: str = "text/html") -> str:
        self._ours[_digest(text, mime)] = None
        if len(self._ours) > _MAX_REMEMBERED:
            del self._ours[next(iter(self._ours))]
        return text


def _digest(text: str, mime: str) -> bytes:
    """The type is part of it, because a chart's text may hold any markup and must never pass as HTML."""
    return mime.encode() + hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def _metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    clean = pick(metadata, _PICTURE)
    for key, fields in _METADATA.items():
        if kept := pick(metadata.get(key), fields):
            clean[key] = kept
    return clean
