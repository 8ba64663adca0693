"""Links to files, text for a cell, pages, ipympl's canvas, and the mode that filters nothing."""

import json
from html import escape
from urllib.parse import unquote, urljoin

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st

from kernel_provisioner.api.outputs import Outputs
from kernel_provisioner.sanitize import GuestMessage, OutputFilter, Place, canvas, cell_text
from kernel_provisioner.sanitize.links import file_link
from kernel_provisioner.sanitize.message import LIMITS
from tests.sanitize.checks import display, send
from tests.sanitize.test_properties import KEYS, TYPES, quick, soup, values

PLACE = Place("/home/a/project", "/home/a/project/notes")
PNG = b"\x89PNG\r\n"


def link(address, place=PLACE):
    data, withheld = display("text/html", f'<a href="{escape(address)}">a</a>', OutputFilter("safe", place))
    return BeautifulSoup(data["text/html"], "html.parser").a.get("href"), withheld


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("./out/a b.csv", "out/a%20b.csv"),
        ("../data/a.csv", "../data/a.csv"),
        ("/home/a/project/notes/a.csv", "a.csv"),
        ("a.csv?reset#b", "a.csv%3Freset%23b"),
        ("./javascript:a", "javascript%3Aa"),
    ],
)
def test_a_link_to_a_file_in_the_project_passes(address, expected):
    assert link(address) == (expected, [])
    assert link(address, place=None) == (None, ["link"])


@pytest.mark.parametrize(
    "address",
    [
        "../../a",
        "%2e%2e/%2E%2E/a",
        "../../project2/a",
        "/api/kernels",
        "//host/a",
        "\\\\host",
        "javascript:a",
    ],
)
def test_a_link_to_anything_else_is_withheld(address):
    assert link(address) == (None, ["link"])


@quick
@given(soup(["..", "/", "/", ".", "%2e", "%252e", "%2f", "\\", ":", "?", "\t", "project", "\ud800"]))
def test_any_link_stays_in_the_project(address):
    if path := file_link(address, PLACE):
        assert f"{urljoin('http://a/project/notes/', path)}/".startswith("http://a/project/")
        assert f"{urljoin('http://a/project/notes/', './' + unquote(path))}/".startswith("http://a/project")


def test_text_for_a_cell_becomes_an_output():
    def reply(text):
        payload = [{"source": "set_next_input", "text": text, "replace": True}]
        content = {"status": "ok", "payload": payload}
        return OutputFilter("safe").filter(GuestMessage("execute_reply", content))

    passed, output = reply("a = 1").messages
    assert passed.content["payload"] == []
    assert json.loads(output.content["data"][cell_text.CELL_TEXT]) == {"text": "a = 1", "replace": True}
    too_long = reply("a" * (cell_text.MAX_TEXT + 1))
    assert (len(too_long.messages), too_long.withheld[0].what) == (1, "oversized output")
    assert display(cell_text.CELL_TEXT, '{"text": "a"}')[1] == ["output type"]


PAGE = '<script src="https://a.invalid/leaflet@1.9.4/dist/leaflet.js"></script><script>draw()</script>'
FRAMED = f'<div><iframe srcdoc="{escape(PAGE)}" style="border: none"></iframe></div>'


@pytest.mark.parametrize("source", [FRAMED, f"<h1>Title</h1>{FRAMED}{FRAMED}"])
def test_a_page_gets_our_copy_of_its_library_and_safe_mode_offers_it_a_frame(source):
    data, withheld = display(
        "text/html", source, OutputFilter("interactive", None, lambda name: f"our {name}")
    )
    assert "our leaflet.js" in data["text/html"] and "a.invalid" not in data["text/html"] and not withheld
    assert display("text/html", source, OutputFilter("interactive"))[1] == ["remote script"]
    result = OutputFilter("safe").filter(GuestMessage("display_data", {"data": {"text/html": source}}))
    assert 'Put `outputs = "interactive"` in ~/.jupyter/sandbox.toml' in result.withheld[0].note


@quick
@given(soup([FRAMED, PAGE, '<iframe srcdoc="', '"', ">", "<", "&#", "9" * 5000, "</iframe>", "<link "]))
def test_any_page_stays_in_its_frame(source):
    data, _ = display("text/html", f"<script>{source}", OutputFilter("interactive", None, str))
    assert [tag.name for tag in BeautifulSoup(data["text/html"], "html.parser").find_all()] == [
        "div",
        "iframe",
    ]


def test_each_page_counts_towards_the_limit_on_tags(monkeypatch):
    monkeypatch.setitem(LIMITS, "nodes", 10)
    source = '<iframe srcdoc="">' * 11
    assert display("text/html", source, OutputFilter("interactive"))[1] == ["oversized output"]


def open_canvas(outputs, version="^0.12", **state):
    state |= {"_model_name": "MPLCanvasModel", "_view_name": "MPLCanvasView"}
    state |= {"_model_module": canvas.MODULE, "_model_module_version": version}
    content = {"comm_id": "a", "target_name": "jupyter.widget", "data": {"state": state}}
    message, withheld = send("comm_open", content, outputs)
    return message.content["data"]["state"], withheld


def to_canvas(outputs, fields, *buffers):
    data = {"method": "custom", "content": {"data": json.dumps(fields)}}
    return send("comm_msg", {"comm_id": "a", "data": data}, outputs, buffers)[0]


@pytest.mark.parametrize(
    "state",
    [
        {"_data_url": "https://a.invalid/a.png"},
        {"_cursor": "url(https://a.invalid), auto"},
        {"_size": [1e6, 1e6]},
        {"toolitems": [["a", "a", "a b", "a"]]},
    ],
)
def test_a_canvas_fetches_nothing(state):
    passed, withheld = open_canvas(OutputFilter("safe"), **state)
    assert passed["_model_name"] == "MPLCanvasModel"
    assert (state.keys() & passed.keys(), withheld) == (set(), ["widget state"])


def test_a_canvas_of_an_unknown_version_is_withheld():
    passed, withheld = open_canvas(OutputFilter("safe"), "^0.5")
    assert (passed["_model_name"], withheld) == ("HTMLModel", ["widget"])


def test_a_canvas_gets_pictures_and_one_download_for_each_click():
    outputs, save = OutputFilter("safe"), {"type": "save", "format": "png"}
    assert open_canvas(outputs, _data_url="AAAA")[0]["_data_url"] == "data:image/png;base64,AAAA"
    assert to_canvas(outputs, {"type": "binary"}, PNG).buffers == [PNG]
    assert to_canvas(outputs, {"type": "binary"}, b"<svg>") is None
    assert to_canvas(outputs, {"type": "comm_closed"}) is None
    assert to_canvas(outputs, save, PNG) is None
    outputs.observe("comm_msg", {"data": {"content": {"type": "toolbar_button", "name": "save_figure"}}})
    assert to_canvas(outputs, {**save, "format": "html"}, PNG) is None
    assert to_canvas(outputs, save, PNG).buffers == [PNG]
    assert to_canvas(outputs, save, PNG) is None


@quick
@given(st.sampled_from(["binary", "rubberband", "save", "draw"]) | values, values)
def test_any_message_to_a_canvas(kind, value):
    outputs = OutputFilter("safe")
    open_canvas(outputs, **dict.fromkeys([*canvas.TRAITS, "_data_url"], value))
    passed = to_canvas(outputs, {"type": kind, "x0": value, "format": value}, PNG)
    assert "<" not in repr(passed)


@pytest.mark.parametrize(
    ("msg_type", "content"),
    [
        ("display_data", {"data": {"application/javascript": "a"}, "metadata": {"isolated": True}}),
        ("comm_open", {"comm_id": "a", "target_name": "other", "data": {"a": 1}}),
        ("execute_reply", {"status": "ok", "execution_count": 1, "payload": [{"source": "set_next_input"}]}),
        ("other", {"a": 1}),
    ],
)
def test_unfiltered_passes_everything(msg_type, content):
    passed = send(msg_type, content, OutputFilter("unfiltered"), [b"a"], {"a": 1})
    assert passed == (GuestMessage(msg_type, content, {"a": 1}, [b"a"]), [])


@quick
@given(st.dictionaries(st.sampled_from(KEYS), values, max_size=6))
def test_any_unfiltered_message_can_be_read_by_the_python_api(content):
    gathered = Outputs()
    for msg_type in TYPES:
        gathered.add(msg_type, send(msg_type, content, OutputFilter("unfiltered"))[0].content)
        assert isinstance(gathered.text() or "", str)
        gathered.merged(), gathered.images()
