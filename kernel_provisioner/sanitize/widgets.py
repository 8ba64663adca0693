"""Comms. Only those of the standard ipywidgets and of ipympl pass, and their state is checked trait by trait.

A widget's model is fixed when its comm opens: what a value may hold depends on it.
"""

import json
from collections import OrderedDict
from dataclasses import dataclass
from html import escape
from typing import Any

from . import canvas, css, markup, media, shapes, tex, traits
from .bundles import Bundles
from .message import GuestMessage, Report, TooCostly, note
from .names import guest_classes
from .outputs import clean_output
from .shapes import as_dict, as_list

TARGET = "jupyter.widget"

# Past this many widgets, the least recently updated one stops updating. One progress bar uses eleven.
MAX_WIDGETS = 50_000
MAX_LINKED = 10_000  # The most linked widgets. Their models are never forgotten.

_PROTOCOL = {"version": "2.1.0"}
_IDENTITY = frozenset(
    f"_{part}_{field}" for part in ("model", "view") for field in ("name", "module", "module_version")
)

Path = list[str | int]
Buffers = list[tuple[Path, bytes]]


@dataclass(slots=True)
class _Widget:
    model: traits.Model
    foreign: bool  # Its model is not a standard one, so a note is shown in its place.
    html_description: bool = False


class _Refused(Exception):
    """This trait's value may not pass."""


class Widgets:
    def __init__(self, bundles: Bundles) -> None:
        self._bundles = bundles
        self._widgets: OrderedDict[str, _Widget] = OrderedDict()
        self._linked: dict[str, traits.Model] = {}
        self._may_save = False  # The user has clicked a canvas's download button, and no file has come yet.

    def observe(self, content: dict[str, Any]) -> None:
        """Take note of a client's comm message."""
        if canvas.asks_to_save(content):
            self._may_save = True

    def knows(self, comm_id: str) -> bool:
        return comm_id in self._widgets

    def open(self, message: GuestMessage, report: Report) -> GuestMessage | None:
        comm_id, data = message.content.get("comm_id"), as_dict(message.content.get("data"))
        if message.content.get("target_name") != TARGET or not shapes.identifier(comm_id):
            report.withhold("comm")
            return None
        assert isinstance(comm_id, str)
        state = as_dict(data.get("state"))
        if (model := traits.model_of(state)) is None:
            widget = _Widget(traits.MODELS["HTMLModel"], foreign=True)
            report.withhold("widget")
        else:
            widget = _Widget(model, foreign=False)
        earlier = self._widgets[comm_id].model if comm_id in self._widgets else self._linked.get(comm_id)
        if earlier not in (None, widget.model):
            report.withhold("widget state")
            return None
        self._widgets[comm_id] = widget
        if len(self._widgets) > MAX_WIDGETS:
            self._widgets.popitem(last=False)
        clean, buffers = self._state(widget, state, _buffers(data, message), report, whole=True)
        content = {"comm_id": comm_id, "target_name": TARGET}
        return _message("comm_open", content, {"state": clean}, buffers, dict(_PROTOCOL))

    def update(self, message: GuestMessage, report: Report) -> GuestMessage | None:
        comm_id, data = message.content.get("comm_id"), as_dict(message.content.get("data"))
        method = data.get("method")
        if not isinstance(comm_id, str) or not shapes.identifier(comm_id):
            report.withhold("comm")
            return None
        if method == "update_states":
            states, buffers = self._states(as_dict(data.get("states")), _buffers(data, message), report)
            return _message("comm_msg", {"comm_id": comm_id}, {"method": method, "states": states}, buffers)
        widget = self._widgets.get(comm_id)
        if widget is None:
            report.withhold("comm")
            return None
        self._widgets.move_to_end(comm_id)
        state = as_dict(data.get("state"))
        whole = "_model_name" in state
        if widget.foreign and not whole:
            return None
        if method == "custom" and widget.model.module == canvas.MODULE:
            return self._to_canvas(comm_id, data.get("content"), message.buffers[:1], report)
        if method not in ("update", "echo_update"):
            report.withhold("widget state")  # The only standard custom message takes the keyboard focus.
            return None
        clean, buffers = self._state(widget, state, _buffers(data, message), report, whole)
        return _message("comm_msg", {"comm_id": comm_id}, {"method": method, "state": clean}, buffers)

    def close(self, message: GuestMessage) -> GuestMessage | None:
        comm_id = message.content.get("comm_id")
        if not shapes.identifier(comm_id):
            return None
        return GuestMessage("comm_close", {"comm_id": comm_id, "data": {}})

    def _to_canvas(
        self, comm_id: str, content: Any, files: list[bytes], report: Report
    ) -> GuestMessage | None:
        fields = canvas.message(content) or {}
        match fields.get("type"):
            case "binary" if files and media.is_raster(files[0]):
                pass
            case "save" if self._may_save:  # The page downloads the file at once.
                self._may_save = False
                files = [
                    each if each.startswith(b"%PDF-") else _media("image", each, report) for each in files
                ]
            case "binary" | "save" | None:
                report.withhold("widget state")
                return None
            case _:
                files = []
        data = {"method": "custom", "content": {"data": json.dumps(fields)}}
        return GuestMessage("comm_msg", {"comm_id": comm_id, "data": data}, {}, files)

    def _states(self, states: dict[str, Any], buffers: Buffers, report: Report) -> tuple[Any, Buffers]:
        """Clean the states of all widgets, which the kernel sends to a page that has just connected."""
        by_widget: dict[str | int, Buffers] = {}
        for path, buffer in buffers:
            if path[1:2] == ["state"]:
                by_widget.setdefault(path[0], []).append((path[2:], buffer))
        clean: dict[str, Any] = {}
        kept: Buffers = []
        for comm_id, entry in states.items():
            if (widget := self._widgets.get(comm_id)) is None:
                continue
            state = as_dict(as_dict(entry).get("state"))
            state, own = self._state(widget, state, by_widget.get(comm_id, []), report, whole=True)
            # The page applies this state to any model that it still has under the id. After a restart, that
            # could be an HTML widget of the previous sandbox.
            if widget.model.value in ("text", "tags", "label") and "<" in str(state.get("value")):
                del state["value"]
                report.withhold("widget state")
            clean[comm_id] = {
                "model_name": state["_model_name"],
                "model_module": state["_model_module"],
                "model_module_version": state["_model_module_version"],
                "state": state,
            }
            kept += [([comm_id, "state", *path], buffer) for path, buffer in own]
        return clean, kept

    def _state(
        self, widget: _Widget, state: dict[str, Any], buffers: Buffers, report: Report, whole: bool
    ) -> tuple[dict[str, Any], Buffers]:
        if widget.foreign:
            return {**_identity(widget.model), "value": f"<i>[sandbox] {escape(note('widget'))}</i>"}, []
        clean = _identity(widget.model) if whole else {}
        if whole and widget.model.value in ("html", "label"):
            clean["value"] = ""  # nbclient merges states by id, so any earlier value must be overwritten.
        if shapes.flag(state.get("description_allow_html")):
            widget.html_description = state["description_allow_html"]
        for name, value in state.items():
            if name in _IDENTITY or name in ("description_allow_html", "source", "target"):
                continue
            try:
                clean[name] = self._trait(widget, name, value, report)
            except _Refused:
                report.withhold("remote content" if (name, value) == ("format", "url") else "widget state")
            except TooCostly:
                report.withhold("oversized output")
        # The flag always accompanies the text, because the text was cleaned either as HTML or as plain text.
        if "description" in clean:
            clean["description_allow_html"] = widget.html_description
        if widget.model.view is None and ("source" in state or "target" in state):
            clean.update(self._link(widget, state.get("source"), state.get("target"), report))
        if state.get("format") == "url":
            buffers = [(["value"], b"")]
        return clean, _clean_buffers(widget.model, clean, buffers, report)

    def _trait(self, widget: _Widget, name: str, value: Any, report: Report) -> Any:
        kind = widget.model.value
        shape = traits.VALUES.get(kind) if name == "value" else traits.PLAIN.get(name)
        if shape is not None:
            if shape(value):
                return value
        elif (name in traits.CSS or name == "_data_url") and value is None:
            return None
        elif name == "_data_url" and (picture := canvas.picture(value)):
            return picture
        elif name == "format" and traits.FORMAT(value):
            return value
        elif name == "_dom_classes" and shapes.list_of(shapes.text)(value):
            return guest_classes(value, report)
        elif name == "outputs" and isinstance(value, list):
            outputs = (clean_output(output, self._bundles, report) for output in value)
            return [output for output in outputs if output is not None]
        elif isinstance(value, str):
            return _text(widget, name, value, report)
        raise _Refused

    def _link(self, link: _Widget, source: Any, target: Any, report: Report) -> dict[str, Any]:
        """Clean a link. The page copies a linked value unchecked, so it must be safe in the target trait."""
        kinds = self._kind(source), self._kind(target)
        one_way = link.model.name == "DirectionalLinkModel"
        if None not in kinds and (kinds[0] == kinds[1] or (one_way and kinds[0] == "number")):
            return {"source": source, "target": target}
        report.withhold("widget link")
        return {}

    def _kind(self, end: Any) -> str | None:
        if not (isinstance(end, list) and len(end) == 2 and traits.reference(end[0]) and shapes.word(end[1])):
            return None
        comm_id, name = end[0].removeprefix("IPY_MODEL_"), end[1]
        widget = self._widgets.get(comm_id)
        if widget is None or (comm_id not in self._linked and len(self._linked) >= MAX_LINKED):
            return None
        self._linked[comm_id] = widget.model
        if name in traits.NUMERIC or name in ("min", "max", "step"):
            return "number"
        linkable = ("number", "text", "colour", "date", "label", "html")
        return widget.model.value if name == "value" and widget.model.value in linkable else None


def _text(widget: _Widget, name: str, value: str, report: Report) -> str:
    if name in traits.CSS and (style := css.clean_value(value, report)) is not None:
        return style
    if name == "description":
        return (markup.clean_label if widget.html_description else tex.clean_label)(value, report)
    if (name, widget.model.value) == ("value", "html"):
        return markup.clean_html(value, report)
    if (name, widget.model.value) == ("value", "label"):
        return tex.clean_label(value, report)
    raise _Refused


def _identity(model: traits.Model) -> dict[str, Any]:
    """The traits that choose the code which the page loads. The guest may not pick an older version."""
    return {
        "_model_name": model.name,
        "_model_module": model.module,
        "_view_name": model.view,
        "_view_module": model.view_module,
        "_model_module_version": model.version,
        "_view_module_version": model.version,
    }


def _buffers(data: dict[str, Any], message: GuestMessage) -> Buffers:
    is_path = shapes.list_of(shapes.either(shapes.text, shapes.integer))
    pairs = zip(as_list(data.get("buffer_paths")), message.buffers, strict=False)
    return [(path, buffer) for path, buffer in pairs if is_path(path)]


def _clean_buffers(model: traits.Model, state: dict[str, Any], buffers: Buffers, report: Report) -> Buffers:
    kept: Buffers = []
    for path, buffer in buffers:
        match model.value, path:
            case "image" | "recording", ["value"]:
                kept.append((path, _media(model.value, buffer, report)))
            case "files", ["value", int(index), "content"] if 0 <= index < len(state.get("value", ())):
                kept.append((path, buffer))
            case _:
                report.withhold("widget state")
    return kept


def _media(kind: str, data: bytes, report: Report) -> bytes:
    """Return bytes that are safe in any format, because they get a URL in the page's own origin."""
    if not data or (media.is_raster(data) if kind == "image" else media.is_recording(data)):
        return data
    if kind == "image":
        try:
            if drawing := markup.clean_svg(str(data, errors="replace"), report):
                return drawing.encode()
        except TooCostly:
            report.withhold("oversized output")
    report.withhold("media")
    return b""


def _message(
    msg_type: str,
    content: dict[str, Any],
    data: dict[str, Any],
    buffers: Buffers,
    metadata: dict[str, Any] | None = None,
) -> GuestMessage:
    data = {**data, "buffer_paths": [path for path, _ in buffers]}
    return GuestMessage(msg_type, {**content, "data": data}, metadata or {}, [data for _, data in buffers])
