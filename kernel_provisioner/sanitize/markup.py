"""HTML and SVG, rebuilt from the allow-lists in ``elements``.

The result holds only listed elements, with every value quoted and escaped, and at most one style sheet, which
we wrote. So all parsers read it alike. nh3 then checks it again, and nests it as a browser would.
"""

import base64
import binascii
import functools
import hashlib
import re
from html import escape
from typing import TYPE_CHECKING
from urllib.parse import unquote

from . import css, elements, links, media, tex
from .message import Report, TooCostly
from .names import guest_classes, guest_name
from .tokens import End, Opaque, Start, tokenize, unescape

if TYPE_CHECKING:
    import nh3

_MAX_DEPTH = 100  # Each tag costs a parser a walk over the open elements.
_MAX_REOPENED = 16 << 20  # Characters of formatting tags that a parser could have to repeat.
_MAX_LINK = 2048
_MAX_MACRO = 64  # This is longer than the name of any allowed macro.
_MAX_CLASSES = 2048  # Characters in one class attribute.
_MAX_PASSES = 3  # One pass repairs sloppy nesting, and the next confirms that nothing more changes.

# Nothing inside can be drawn, or clicked, outside this box.
_BOX = "contain: content; overflow: auto"
# An empty element after a backslash stops MathJax from reading a macro, and the reader does not see it.
_BARRIER = "<span></span>"
_MARK = "\0"  # Stands for the barrier until the text has been escaped.
_LABEL_ELEMENTS = frozenset({"b", "code", "em", "i", "li", "ol", "span", "strong", "ul"})
_LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_LINK = re.compile(r"(?:https?://[^\s/\\]|mailto:)[^\x00-\x1f]*", re.IGNORECASE)
_SVG_URL = re.compile(r"data:image/svg\+xml(?:;[\w=-]{1,32})??(;base64)?,")
# XML forbids these, and a later step that dropped one could join a macro together.
_CONTROLS = bytes([*range(9), 11, 12, *range(14, 32)])


def clean_html(source: str, report: Report) -> str:
    writer = _Writer(report)
    body = writer.write(source)
    if "<" not in body:
        if writer.styled:  # A style sheet with no element of its own is meant for the page.
            report.withhold("style")
        return body
    body = _normalize(body)
    if not writer.styled:
        return body
    if sheet := writer.sheet():
        body = f'<div class="{writer.scope}"><style>{sheet}</style>{body}</div>'
    return f'<div style="{_BOX}">{body}</div>'


def clean_label(source: str, report: Report) -> str:
    """Clean a widget's description. ipywidgets extracts formulas from it as text, even from inside a tag."""
    return _normalize(_Writer(report, label=True).write(source))


def clean_svg(source: str, report: Report, embedded: bool = False) -> str:
    """A drawing that is safe as an image, as a document of its own, and pasted into a page."""
    writer = _Writer(report, drawing=True, embedded=embedded)
    body = writer.write(source)
    if not body:
        return ""
    body = _normalize(body).replace("&nbsp;", "&#160;").replace("\f", " ")
    root, _, rest = body.partition(">")
    sheet = writer.sheet()
    return f'{root} xmlns="http://www.w3.org/2000/svg">{f"<style>{sheet}</style>" if sheet else ""}{rest}'


@functools.cache
def _nh3_cleaner() -> "nh3.Cleaner":
    import nh3  # Imported on first use, because it takes over 1 MiB in each process.

    checked = {"class", "id", "style", "for", "name", "href", "src", "target", "type"}
    plain = elements.HTML_ATTRIBUTES | elements.SVG_STYLES | set(elements.SVG_ATTRIBUTES.values())
    return nh3.Cleaner(
        tags={*elements.HTML, *elements.SVG.values()},
        attributes={"*": checked | plain},
        url_schemes={"http", "https", "mailto", "data"},
    )


def _normalize(body: str) -> str:
    """Run nh3 until the markup stops changing. After that, no end tag can close the box around it."""
    for _ in range(_MAX_PASSES):
        before, body = body, _nh3_cleaner().clean(body)
        # Each pass drops a line break after <pre>. That does not count as a change.
        if body == before or body.replace("\n", "") == before.replace("\n", ""):
            return body
    raise TooCostly


class _Writer:
    """Turns tokens into balanced markup, and gathers the style sheets."""

    def __init__(
        self, report: Report, *, drawing: bool = False, embedded: bool = False, label: bool = False
    ) -> None:
        self._report = report
        self._drawing = drawing
        self._embedded = embedded
        self._label = label
        self._parts: list[str] = []
        self._text: list[str] = []
        self._open: list[str] = []
        self._formatting: list[int] = []  # The length of each open formatting tag.
        self._reopened = 0
        self._sheets: list[str] = []
        self._styles: dict[tuple[bool, str], str | None] = {}
        self.scope = ""
        self.styled = False

    def write(self, source: str) -> str:
        self._report.spend("markup", len(source))
        self._report.spend("markup", 5 * sum(map(source.count, "<>\"'\xa0")))  # What escaping may add.
        encoded = source.encode(errors="replace")  # JSON can carry half of a surrogate pair.
        self.scope = f"sandbox-{hashlib.sha256(encoded).hexdigest()[:16]}"
        source = encoded.translate(None, _CONTROLS).decode().replace("\ufffe", "").replace("\uffff", "")
        for token in tokenize(source, self._report):
            if isinstance(token, str):
                self._text.append(token)
            elif isinstance(token, Start):
                self._start(token)
            elif isinstance(token, End):
                self._end(token.name)
            else:
                self._opaque(token)
            if self._drawing and self._parts and not self._open:
                break
        self._flush()
        while self._open:
            self._close()
        return "".join(self._parts)

    def sheet(self) -> str:
        return "".join(css.clean_sheet(sheet, self.scope, self._report) for sheet in self._sheets)

    def _emit(self, part: str) -> None:
        self._parts.append(part)
        if self._formatting:
            self._reopened += sum(self._formatting)
            if self._reopened > _MAX_REOPENED:
                raise TooCostly

    def _flush(self) -> None:
        if not self._text:
            return
        text = "".join(self._text)
        self._text.clear()
        if self._drawing and not self._open:
            return
        if self._between_cells() and text.strip(" \t\r\n"):
            self._open_cell()
        if "\\" in text:
            text = self._defuse(text)
        self._emit(escape(text, quote=False).replace(_MARK, _BARRIER))

    def _defuse(self, text: str) -> str:
        if "svg" in self._open:
            return text.replace("\\", tex.LOOKALIKE)
        math = tex.has_math(text) and "code" not in self._open and "pre" not in self._open
        text = tex.defuse(text, self._report, "\\" + _MARK, math)
        # If the next tag is dropped later, the text after it would become part of this macro's name.
        return text + _MARK if text[-_MAX_MACRO:].rstrip(_LETTERS).endswith("\\") else text

    def _opaque(self, token: Opaque) -> None:
        if token.name == "style":
            self._sheets.append(token.content.replace("<![CDATA[", "").replace("]]>", ""))
            self.styled = True
        elif token.name == "title" and "svg" in self._open:
            self._start(Start("title", {}, False))
            self._text.append(unescape(token.content, self._report))
            self._end("title")
        elif token.name in elements.REPORTED:
            self._report.withhold(elements.REPORTED[token.name])

    def _start(self, token: Start) -> None:
        name = token.name
        svg = name == "svg" or "svg" in self._open
        if self._label:
            allowed = name in _LABEL_ELEMENTS
        else:
            allowed = name in elements.SVG if svg else name in elements.HTML and not self._drawing
        if name == "input" and token.attributes.get("type", "").lower() not in ("checkbox", "radio"):
            self._report.withhold("embedded content")
            return
        if not allowed or (name in elements.TABLE_PARENTS and "table" not in self._open):
            if name in elements.REPORTED:
                self._report.withhold(elements.REPORTED[name])
            return
        attributes = self._attributes(token, svg)
        if name == "img" and "src" not in attributes:
            self._text.append(token.attributes.get("alt", ""))
            return
        self._flush()
        self._make_room(name)
        if len(self._open) >= _MAX_DEPTH:
            raise TooCostly
        self.styled = self.styled or svg or "style" in attributes
        written = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items())
        self._emit(f"<{elements.SVG[name] if svg else name}{written}>")
        if name not in elements.VOID:
            self._open.append(name)
            if name in elements.FORMATTING:
                self._formatting.append(len(self._parts[-1]))
            if svg and token.closed:
                self._close()

    def _make_room(self, name: str) -> None:
        """End the elements that ``name`` cannot be in."""
        if name in elements.TABLE_PARENTS:
            while self._open[-1] not in elements.TABLE_PARENTS[name]:
                self._close()
        elif self._between_cells():
            self._open_cell()
        while self._open and self._open[-1] in elements.ENDS.get(name, ()):
            self._close()

    def _between_cells(self) -> bool:
        return bool(self._open) and self._open[-1] in elements.TABLE_FRAME

    def _open_cell(self) -> None:
        """Give stray content in a table a cell. A parser would move it out, in quadratic time."""
        self._make_room("td")
        self._emit("<td>")
        self._open.append("td")

    def _end(self, name: str) -> None:
        if name in self._open:
            self._flush()
            while self._close() != name:
                pass

    def _close(self) -> str:
        name = self._open.pop()
        if name in elements.FORMATTING:
            self._formatting.pop()
        self._emit(f"</{elements.SVG.get(name, name)}>")
        return name

    def _attributes(self, token: Start, svg: bool) -> dict[str, str]:
        kept: dict[str, str] = {}
        for name, value in token.attributes.items():
            if name == "xlink:href":
                name = "href"
            if (clean := self._attribute(token.name, name, value, svg)) is not None:
                kept[elements.SVG_ATTRIBUTES.get(name, name) if svg else name] = clean
        if self._label:
            style = kept.get("style", "")
            return {"style": style} if style and "\\" not in style else {}
        if token.name == "a" and not kept.get("href", "#").startswith("#"):
            kept["target"] = "_blank"
        if self._drawing and not self._open:
            kept["class"] = f"{self.scope} {kept.get('class', '')}".rstrip()
        return kept

    def _attribute(self, element: str, name: str, value: str, svg: bool) -> str | None:
        if name in (elements.SVG_ATTRIBUTES if svg else elements.HTML_ATTRIBUTES):
            return value
        if name == "style" or (svg and name in elements.SVG_STYLES):
            return self._style(value, declarations=name == "style")
        if name == "class":
            return " ".join(guest_classes(value[:_MAX_CLASSES].split(), self._report)) or None
        if name == "id" or (element, name) in (("label", "for"), ("input", "name")):
            return self._name(value) or None
        if (element, name) == ("input", "type"):
            return value.lower()
        if (element, name) == ("image", "href") or (
            name == "src" and element in ("img", "audio", "video", "source")
        ):
            return self._source(value.strip(), picture=element in ("img", "image"))
        if name == "href" and (svg or element == "a"):
            return self._link(value.strip(), svg)
        if name.startswith("on"):
            self._report.withhold("script")
        elif name in elements.FETCHING_ATTRIBUTES:
            self._report.withhold("remote content")
        elif name.startswith("data-commandlinker"):
            self._report.withhold("embedded content")
        return None

    def _name(self, name: str) -> str:
        self._report.spend("names", len(name))
        return guest_name(name)

    def _style(self, value: str, declarations: bool) -> str | None:
        key = (declarations, value)
        if key not in self._styles:
            clean = css.clean_declarations if declarations else css.clean_value
            self._styles[key] = clean(value, self._report) or None
        # A style is cleaned once, but each use adds its escapes to the output.
        if style := self._styles[key]:
            self._report.spend("markup", max(0, len(style) - len(value)))
        return style

    def _link(self, url: str, svg: bool) -> str | None:
        if url.startswith("#"):
            return f"#{name}" if (name := self._name(url[1:])) else None
        if not svg and len(url) <= _MAX_LINK:
            if _LINK.fullmatch(url):
                return url
            self._report.spend("nodes", len(url) // 8)  # Resolving a path costs as much as several tags.
            if path := links.file_link(url, self._report.place):
                return path
        self._report.withhold("remote content" if svg else "link")
        return None

    def _source(self, url: str, picture: bool) -> str | None:
        if media.is_embedded(url) and url.startswith("data:image/") == picture:
            return url
        if picture and not self._embedded and (match := _SVG_URL.match(url)):
            data = url[match.end() :]
            if not match[1]:
                self._report.spend("nodes", data.count("%"))
            try:
                source = base64.b64decode(data).decode(errors="replace") if match[1] else unquote(data)
            except (binascii.Error, ValueError):
                source = ""
            if drawing := clean_svg(source, self._report, embedded=True):
                return f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"
        self._report.withhold("media" if url.startswith("data:") else "remote content")
        return None
