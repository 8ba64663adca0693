"""The standard ipywidgets: their models, and what each trait may hold.

Shapes are strict even for text that is never markup, because ipywidgets shows the message of any
exception as HTML, and a value of the wrong type tends to be quoted in one.
"""

from typing import Any, NamedTuple

from . import canvas
from .shapes import (
    Shape,
    either,
    flag,
    integer,
    list_of,
    matching,
    names,
    number,
    one_of,
    optional,
    text,
    word,
)

BASE, CONTROLS, OUTPUT = "@jupyter-widgets/base", "@jupyter-widgets/controls", "@jupyter-widgets/output"


class Model(NamedTuple):
    name: str
    module: str
    view: str | None
    view_module: str | None
    value: str  # What its "value" trait is: a key of VALUES, or "html", "label", "image" or "recording".
    version: str = "2.0.0"  # Of its module. It chooses the code that the page loads.


def _controls(value: str, listing: str) -> list[Model]:
    """Each name is a model whose view has the same name, or "model:view"."""
    pairs = (name.partition(":") for name in listing.split())
    return [
        Model(f"{model}Model", CONTROLS, f"{view or model}View", CONTROLS, value) for model, _, view in pairs
    ]


_STYLES = names(
    "Button Checkbox Description HTML HTMLMath Label Progress Slider Text ToggleButton ToggleButtons"
)
MODELS = {
    model.name: model
    for model in (
        Model("LayoutModel", BASE, "LayoutView", BASE, "none"),
        Model("OutputModel", OUTPUT, "OutputView", OUTPUT, "none", "1.0.0"),
        Model("LinkModel", CONTROLS, None, CONTROLS, "none"),
        Model("DirectionalLinkModel", CONTROLS, None, CONTROLS, "none"),
        *(Model(f"{name}StyleModel", CONTROLS, "StyleView", BASE, "none") for name in _STYLES),
        *_controls("none", "Accordion Box Button Controller GridBox HBox Stack Tab VBox"),
        *_controls("none", "Dropdown RadioButtons Select SelectMultiple ToggleButtons"),
        *_controls("none", "SelectionSlider SelectionRangeSlider"),
        *_controls("number", "IntSlider FloatSlider FloatLogSlider IntRangeSlider FloatRangeSlider Play"),
        *_controls("number", "IntText FloatText BoundedIntText:IntText BoundedFloatText:FloatText"),
        *_controls("number", "IntProgress:Progress FloatProgress:Progress IntsInput FloatsInput"),
        *_controls("number", "Checkbox ToggleButton Valid ControllerAxis ControllerButton"),
        *_controls("text", "Text Textarea Password Combobox"),
        *_controls("colour", "ColorPicker ColorsInput"),
        *_controls("tags", "TagsInput"),
        *_controls("date", "DatePicker Time Datetime NaiveDatetime:Datetime"),
        *_controls("files", "FileUpload"),
        *_controls("html", "HTML HTMLMath"),
        *_controls("label", "Label"),
        *_controls("image", "Image"),
        *_controls("recording", "Audio Video"),
    )
}
# ipympl's models, by name and version.
_CANVASES = {
    (f"{name}Model", version): Model(
        f"{name}Model", canvas.MODULE, f"{name}View", canvas.MODULE, "none", version
    )
    for name in ("MPLCanvas", "Toolbar")
    for version in canvas.VERSIONS
}


def model_of(state: dict[str, Any]) -> Model | None:
    """The model that a widget's state names, if it is one that may pass."""
    name, version = state.get("_model_name"), state.get("_model_module_version")
    if not isinstance(name, str):
        return None
    model = MODELS.get(name) or (_CANVASES.get((name, version)) if isinstance(version, str) else None)
    return model if model and (state.get("_model_module"), state.get("_view_name")) == model[1:3] else None


_DATE_PARTS = frozenset({"year", "month", "date", "hours", "minutes", "seconds", "milliseconds"})
_FILE: dict[str, Shape] = {"name": text, "type": text, "size": integer, "last_modified": number}


def _date(value: Any) -> bool:
    return isinstance(value, dict) and all(key in _DATE_PARTS and integer(value[key]) for key in value)


def _file(value: Any) -> bool:
    return isinstance(value, dict) and all(key in _FILE and _FILE[key](value[key]) for key in value)


def _each(shape: Shape, listing: str) -> dict[str, Shape]:
    return dict.fromkeys(listing.split(), shape)


numeric = optional(either(either(number, flag), list_of(number)))
reference = matching(r"IPY_MODEL_[\w.-]+")
_colour = matching(r"[\w#(),.% ]*")
_number_format = matching(r"(?:[\w ]?[<>=^])?[-+( ]?[$#]?\d{0,3},?(?:\.\d{1,3})?~?[a-zA-Z%]?")

VALUES: dict[str, Shape] = {
    "none": lambda value: False,
    "number": numeric,
    "text": text,
    "colour": either(_colour, list_of(_colour)),
    "tags": list_of(text),
    "date": optional(_date),
    "files": list_of(_file),
}

NUMERIC = _each(
    numeric,
    """_view_count allow_duplicates autoplay base concise connected continuous_update controls disabled
    ensure_option indent index interval loop multiple playing pressed repeat rows selected_index show_repeat
    tabbable timestamp _playing _repeat""",
)
# A trait name has the same shape in every model, so that a state is safe in whichever model receives it.
PLAIN: dict[str, Shape] = {
    **NUMERIC,
    **canvas.TRAITS,
    **_each(either(numeric, _date), "min max"),
    "step": either(numeric, one_of("any")),
    "readout": either(flag, matching(r"[^<>&\\]*")),
    **_each(optional(text), "tooltip description_tooltip placeholder accept error name mapping"),
    **_each(list_of(optional(text)), "_options_labels options titles tooltips"),
    "allowed_tags": list_of(either(text, number)),
    **_each(optional(word), "bar_style box_style button_style tag_style behavior orientation"),
    "msg_id": matching(r"[\w.-]*"),
    "icon": matching(r"[a-z0-9 -]*"),
    "icons": list_of(word),
    "readout_format": _number_format,
    **_each(optional(reference), "layout style toolbar"),
    **_each(list_of(reference), "children axes buttons"),
}
# A media subtype or a number format. "url" is excluded, because it makes the page fetch the value.
FORMAT = either(
    _number_format,
    one_of(
        *names("png jpeg jpg gif webp bmp avif ico x-icon svg+xml"),
        *names("mp3 mpeg mp4 m4a aac wav x-wav ogg oga ogv opus flac webm mov quicktime"),
    ),
)
CSS = names("""
    align_content align_items align_self border border_bottom border_left border_right border_top bottom
    display flex flex_flow grid_area grid_auto_columns grid_auto_flow grid_auto_rows grid_column grid_gap
    grid_row grid_template_areas grid_template_columns grid_template_rows height justify_content
    justify_items left margin max_height max_width min_height min_width object_fit object_position order
    overflow overflow_x overflow_y padding right top visibility width background bar_color button_color
    button_width description_width font_family font_size font_style font_variant font_weight handle_color
    text_color text_decoration""")
