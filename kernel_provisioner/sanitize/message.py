"""What goes into the filter, what comes out, and the report kept on the way."""

from dataclasses import dataclass, field
from typing import Any

from ..policy import remedy
from .links import Place


@dataclass(slots=True)
class GuestMessage:
    msg_type: str
    content: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    buffers: list[bytes] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Withheld:
    """One kind of content that was removed. Its texts quote nothing from the guest but a checked name."""

    what: str
    note: str
    shown: bool = False  # The note is already in the output.


@dataclass(slots=True)
class Filtered:
    messages: list[GuestMessage]
    withheld: list[Withheld]


_NOTES = {
    "script": "a script.",
    "chart data": "a chart that loads its data by URL. Load the data in the cell, and give it to the chart.",
    "chart link": "the links of a chart, which cannot open from its frame. Show them in a tooltip instead.",
    "map tiles": "a map's tiles, which the browser would fetch.",
    "remote content": "content that the browser would fetch. Load it in the cell and display its bytes.",
    "remote script": "a script that the browser would fetch. Have the library put it in the output.",
    "link": "a link that is neither to a web address nor to a file in the project. Print its address.",
    "embedded content": "a frame, form or plug-in. Display plain HTML or an image instead.",
    "style": "a style that could reach beyond its output. Style the output's own elements instead.",
    "TeX macro": "TeX with a macro beyond standard mathematics. Write the formula without it.",
    "output type": "an output of a type that is not known to be safe. Display it as HTML or an image.",
    "media": "media in an unknown format. Use a common one, such as PNG, SVG, WAV or MP4.",
    "oversized output": "an output too large or tangled to check. Show less, or write it to a file.",
    "cell rewrite": "text that would be written into a cell. Print it instead.",
    "cell text": "text for a cell. With the Sandbox extension, a button here shows it and writes it.",
    "widget": "a widget that brings its own code. Only the standard ipywidgets and ipympl are shown.",
    "widget state": "a widget setting that is not known to be safe. Use its standard traits and values.",
    "widget link": "a browser-side link between these traits. Use ipywidgets.link or dlink instead.",
    "comm": "a message for a browser extension. Only the standard ipywidgets may use comms.",
    "message": "a message that is not part of the kernel protocol. Use display() instead.",
}
# What only ``outputs = "unfiltered"`` can show. A script is one of these where it cannot have a frame.
_UNFILTERED = frozenset({"script", "remote script", "map tiles", "output type", "widget", "comm"})

# What one message may cost. Each is a few seconds of work at most, and far beyond what a browser
# shows comfortably.
LIMITS = {
    "markup": 32 << 20,  # Characters of HTML, SVG and TeX, embedded media included.
    "nodes": 500_000,  # Tags, attributes, runs of text and TeX macros.
    "names": 4 << 20,  # Characters of ids and classes.
    "css": 1 << 20,  # Characters of style sheets and of distinct style attributes.
    "markdown": 256 << 10,  # Characters.
    "parsing": 2000,  # Milliseconds of processor time on Markdown; the longest ordinary text needs half.
    "frames": 64 << 20,  # Characters put in frames, with the libraries that each one needs.
    "pages": 128 << 20,  # Characters of pages to look through, and of the libraries put in them.
    "charts": 64 << 20,  # Characters of charts' specifications, with their data.
}


class TooCostly(Exception):
    """A part of the message is over one of the limits."""


def note(what: str, interactive: bool = False) -> str:
    text = f"Withheld {_NOTES[what]}"
    if what == "script" and not interactive:
        return f"{text} Scripts can run in isolated frames. {remedy('outputs', 'interactive')}"
    if what in _UNFILTERED:
        risk = "To lift the filter, you must trust the code with your Jupyter login."
        return f"{text} {risk} {remedy('outputs', 'unfiltered')}"
    return text


class Report:
    """What has been withheld from one message, and what the message has cost so far."""

    __slots__ = ("_interactive", "_spent", "_withheld", "place")

    def __init__(self, interactive: bool = False, place: Place | None = None) -> None:
        self.place = place  # Links to files are judged from here.
        self._interactive = interactive
        self._withheld: dict[str, Withheld] = {}
        self._spent: dict[str, int] = {}

    def withhold(self, what: str) -> None:
        if what not in self._withheld:
            self._withheld[what] = Withheld(what, note(what, self._interactive))

    def show(self, what: str) -> str:
        """Withhold something, and return the note to put in its place."""
        self._withheld[what] = shown = Withheld(what, note(what, self._interactive), shown=True)
        return f"[sandbox] {shown.note}"

    def spend(self, resource: str, amount: int) -> None:
        self._spent[resource] = spent = self._spent.get(resource, 0) + amount
        if spent > LIMITS[resource]:
            raise TooCostly

    @property
    def withheld(self) -> list[Withheld]:
        return list(self._withheld.values())
