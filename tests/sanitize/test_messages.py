"""Each type of message, and the bundles in them."""

import html

import pytest

from kernel_provisioner.sanitize import GuestMessage, OutputFilter
from tests.sanitize.checks import display, send

ACTIVE = {"text/html": "<b onclick=marker>a</b>", "application/javascript": "marker", "text/plain": "a"}
CLEAN = {"text/html": "<b>a</b>", "text/plain": "a"}


@pytest.mark.parametrize(
    ("msg_type", "content"),
    [
        ("stream", {"name": "stderr", "text": "\x1b[31m<b> https://example.org"}),
        ("status", {"execution_state": "idle"}),
        ("error", {"ename": "E", "evalue": "<b>", "traceback": ["a", "b"]}),
        ("execute_input", {"code": "1", "execution_count": 1}),
        ("execute_result", {"execution_count": 1, "data": {"text/plain": "1"}, "metadata": {}}),
        ("display_data", {"data": {"image/png": "iVBO\n"}, "metadata": {"image/png": {"width": 3}}}),
        ("display_data", {"data": {"application/json": ["a"]}, "metadata": {}, "transient": {}}),
        ("update_display_data", {"data": CLEAN, "metadata": {}, "transient": {"display_id": "a"}}),
        ("clear_output", {"wait": True}),
        ("input_request", {"prompt": "a", "password": True}),
        ("iopub_welcome", {"subscription": ""}),
        ("execute_reply", {"status": "ok", "execution_count": 1, "payload": [], "user_expressions": {}}),
        ("history_reply", {"status": "ok", "history": [[0, 1, "a"], [0, 2, ["b", None]]]}),
        ("is_complete_reply", {"status": "incomplete", "indent": "    "}),
        ("shutdown_reply", {"status": "ok", "restart": True}),
        ("create_subshell_reply", {"status": "ok", "subshell_id": "a-1"}),
        ("debug_event", {"type": "event", "seq": 1, "event": "stopped", "body": {"threadId": 1}}),
        ("debug_reply", {"type": "response", "success": True, "body": {"supportsLogPoints": True}}),
    ],
)
def test_ordinary_messages_lose_only_what_is_not_listed(msg_type, content):
    message, withheld = send(msg_type, {**content, "extra": 1}, buffers=[b"x"], metadata={"extra": 1})
    assert (message.msg_type, message.content, withheld) == (msg_type, content, [])
    assert (message.metadata, message.buffers) == ({}, [])


@pytest.mark.parametrize(
    ("msg_type", "content"),
    [
        ("display_data", {"data": ACTIVE}),
        ("execute_result", {"data": ACTIVE}),
        ("update_display_data", {"data": ACTIVE}),
        ("inspect_reply", {"status": "ok", "found": True, "data": ACTIVE}),
        ("execute_reply", {"status": "ok", "payload": [{"source": "page", "data": ACTIVE}]}),
        ("execute_reply", {"status": "ok", "user_expressions": {"a": {"status": "ok", "data": ACTIVE}}}),
        ("debug_reply", {"command": "evaluate", "body": {"data": ACTIVE}}),
    ],
)
def test_a_bundle_is_cleaned_wherever_it_is(msg_type, content):
    message, withheld = send(msg_type, content)
    assert repr(CLEAN) in repr(message.content)
    assert withheld == ["script"]


@pytest.mark.parametrize(
    ("mime", "value"),
    [
        ("application/pdf", "AAAA"),
        ("text/vnd.mermaid", "graph"),
        ("application/vnd.vegalite.v5+json", "{}"),
        ("application/vnd.jupyter-sandbox.chart.v1", '{"library":"vega","spec":{}}'),
        ("image/png", '"><script>'),
        ("text/html", {"toString": 1}),
        ("application/vnd.jupyter.widget-view+json", {"model_id": "<b>"}),
    ],
)
def test_other_types_leave_a_note(mime, value):
    data, withheld = display(mime, value)
    assert list(data) == ["text/plain"] and data["text/plain"].startswith("[sandbox] Withheld")
    assert len(withheld) == 1


def test_metadata_keeps_only_sizes_and_backgrounds():
    metadata = {"isolated": True, "fragment": "#a", "filenames": {"image/png": "../a"}, "width": '"'}
    message, _ = send("display_data", {"metadata": {**metadata, "needs_background": "light"}})
    assert message.content["metadata"] == {"needs_background": "light"}


def test_unknown_messages_are_dropped_but_a_reply_stays_one():
    assert send("status", {"execution_state": "restarting"}) == (None, ["message"])
    assert send("execute_request", {"code": "1"}) == (None, ["message"])
    assert send("debug_event", {"event": "runInTerminal"})[0] is None
    reply, _ = send("other_reply", {"status": "ok", "data": ACTIVE})
    assert reply.content["status"] == "error" and "data" not in reply.content


def test_no_payload_writes_a_cell():
    payload = [{"source": "set_next_input", "text": "x", "replace": False}]
    result = OutputFilter("safe").filter(GuestMessage("execute_reply", {"status": "ok", "payload": payload}))
    assert (result.messages[0].content["payload"], result.withheld[0].what) == ([], "cell text")


@pytest.mark.parametrize(
    ("start", "match", "expected"), [(4, "print", ["print"]), (0, "print", []), (4, "a\nb", [])]
)
def test_a_completion_keeps_to_the_cursors_line(start, match, expected):
    outputs = OutputFilter("safe")
    outputs.observe("complete_request", {"code": "a=1\npri\nb=2", "cursor_pos": 7})
    content = {"status": "ok", "matches": [match], "cursor_start": start, "cursor_end": 7}
    assert send("complete_reply", content, outputs)[0].content["matches"] == expected


def test_kernel_info_names_no_page_and_no_exporter():
    language = {"version": "3.11.2", "nbconvert_exporter": "marker.X", "file_extension": "/../marker"}
    content = {"status": "ok", "language_info": language, "help_links": [{"text": "a", "url": "marker"}]}
    reply, _ = send("kernel_info_reply", content)
    assert "marker" not in repr(reply.content)
    assert reply.content["language_info"]["version"] == "3.11.2"


@pytest.mark.parametrize("mime", ["text/html", "application/javascript"])
def test_interactive_scripts_go_in_two_frames_under_a_policy(mime):
    from bs4 import BeautifulSoup

    script = '"></iframe>&quot;<script>marker</script>'
    data, withheld = display(mime, script, OutputFilter("interactive"))
    assert (list(data), withheld) == (["text/html"], [])
    assert "<script" not in data["text/html"]
    page = BeautifulSoup(data["text/html"], "html.parser")
    assert [tag.name for tag in page.find_all()] == ["div", "iframe"]
    outer = BeautifulSoup(page.iframe["srcdoc"], "html.parser")
    assert outer.meta["content"].startswith("default-src 'none'") and outer.script is None
    assert page.iframe["sandbox"] == outer.iframe["sandbox"] == ["allow-scripts"]
    assert "marker" in html.unescape(outer.iframe["srcdoc"])


@pytest.mark.parametrize("mode", ["safe", "interactive"])
def test_our_own_html_comes_back_unchanged(mode):
    outputs = OutputFilter(mode)
    first, _ = display("text/html", "<style>b {color: red}</style><script>1</script>", outputs)
    assert display("text/html", first["text/html"], outputs) == (first, [])


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'safe', 'interactive' or 'unfiltered'"):
        OutputFilter("off")
