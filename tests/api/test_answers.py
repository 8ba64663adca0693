"""The answers to file calls are the guest's to make up."""

import json
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner import SandboxError
from kernel_provisioner.api import calls, processes

READERS = {calls.contents: bytes, calls.written: type(None), calls.exit_code: int, calls.listing: list}
atoms = (
    st.none()
    | st.integers()
    | st.text("aZ=/\0é", max_size=8)
    | st.binary(max_size=3).map(bytes.hex)
    | st.just("file")
)
values = st.recursive(atoms, lambda inner: st.lists(inner, max_size=3), max_leaves=8)
answers = st.text('{}[]":,value1') | st.dictionaries(st.sampled_from(["value", "errno"]), values).map(
    json.dumps
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(answers)
def test_any_answer_gives_the_promised_type_or_a_documented_error(answer):
    for read, kind in READERS.items():
        with suppress(SandboxError, OSError):
            assert type(read(answer, "path")) is kind


@pytest.mark.parametrize("name", [b"..", b".", b"../x", b"/etc", b"a\0", b""])
def test_a_listed_name_is_one_component_of_a_path(name):
    assert calls.listing(json.dumps({"value": [[b"a".hex(), "file", 1]]}), ".")[0].name == "a"
    with pytest.raises(SandboxError):
        calls.listing(json.dumps({"value": [[name.hex(), "file", 1]]}), ".")


def test_an_answer_of_any_depth_is_refused():
    with pytest.raises(SandboxError):
        calls.contents('{"other":' + "[" * 100_000, "path")


def test_no_answer_about_a_process_raises_anything_else():
    draw = random.Random(3)
    good = {"id": "0123abcd", "command": "", "pid": 2, "exit_code": None, "end": 1, "dropped": 0}
    good["pieces"] = [["o", "eA=="]]
    odd = [None, -1, 1 << 70, "x" * 1001, "\ud800", "../", [], {}, [["x", ""]], [["o", "!"]], 1.5, True]
    taken = 0
    for _ in range(2000):
        text = json.dumps({"value": good | {draw.choice([*good, "other"]): draw.choice(odd)}})
        with suppress(calls.BadAnswer):
            read = calls.value(text[: draw.choice([None, None, 30])], processes.Read, "")
            assert (read.id, read.pid, read.end, read.dropped) == ("0123abcd", 2, 1, 0)
            assert read.pieces in ([], [("o", b"x")]) and len(read.command) <= 1000
            taken += 1
    assert 0 < taken < 1000
