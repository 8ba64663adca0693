import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_provisioner.policy import SETTINGS, Policy, PolicyError, show_duration, show_size, values
from kernel_provisioner.policy.settings import parse_settings

GiB = 1 << 30


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("cell_timeout", 90, 90.0),
        ("cell_timeout", "90", 90.0),
        ("cell_timeout", "90s", 90.0),
        ("cell_timeout", "20m", 1200.0),
        ("cell_timeout", "1.5h", 5400.0),
        ("cell_timeout", " 20 Min ", 1200.0),
        ("cell_timeout", "1h 30m", 5400.0),
        ("cell_timeout", "500ms", 0.5),
        ("cell_timeout", "OFF", None),
        ("memory", "512MiB", GiB // 2),
        ("memory", "2G", 2 * GiB),
        ("memory", "2 GB", 2 * 10**9),
        ("memory", "1.5gib", 3 * GiB // 2),
        ("memory", GiB, GiB),
        ("cpus", "0.5", 0.5),
        ("cpus", "All", None),
        ("processes", "64", 64),
        ("isolation", "MicroVM", "microvm"),
        ("project_mode", "read-only", "ro"),
        ("allow_hosts", "Example.ORG", ("example.org",)),
        ("allow_hosts", ["https://example.org/a/page?x=1", "example.org"], ("example.org",)),
        ("deny_hosts", "*", ("*",)),
        ("hide", "./data/raw", ("/data/raw",)),
        ("preload", "Auto", "auto"),
        ("preload", "off", ()),
        ("preload", "numpy, matplotlib.pyplot", ("numpy", "matplotlib.pyplot")),
        ("env", "TZ", {"TZ": None}),
        ("env", ["TZ", "A=b=c", "EMPTY="], {"TZ": None, "A": "b=c", "EMPTY": ""}),
        ("env", {"TZ": True, "Seed": 4}, {"TZ": None, "Seed": "4"}),
    ],
)
def test_spellings(name, written, meant):
    assert parse_settings({name: written}, "here") == {name: meant}


@pytest.mark.parametrize(
    ("name", "written", "says"),
    [
        ("cell_timeout", "20 minuts", "Did you mean 'minutes'"),
        ("cell_timeout", "1,5h", "not understood"),
        ("cell_timeout", "1h 30", "not understood"),
        ("cell_timeout", "", "not understood"),
        ("cell_timeout", True, "not understood"),
        ("cell_timeout", 0, "out of range"),
        ("cell_timeout", -1, "out of range"),
        ("cell_timeout", float("nan"), "out of range"),
        ("cell_timeout", float("inf"), "out of range"),
        ("task_gap", "off", "not understood"),
        ("memory", 512, "no unit counts bytes"),
        ("processes", 1.5, "whole number"),
        ("pool_size", 1000, "from 0 to 64"),
        ("isolation", "gvizor", "Did you mean 'gvisor'"),
        ("allow_hosts", ["*"], "Bad host rule '\\*'"),
        ("allow_hosts", [443], "not usable"),
        ("hide", "../secret", "can match nothing"),
        ("hide", "~/secret", "can match nothing"),
        ("hide", "data\\raw", "Separate folders with '/'"),
        ("hide", "[z-a].csv", "no valid set"),
        ("hide", "data[1", "no valid set"),
        ("hide", "#notes#", "comment"),
        ("hide", "a\n!.env", "line break"),
        ("protect", "*a" * 20, "too complex"),
        ("preload", "scikit-learn", "not a module's name"),
        ("env", {"A B": "c"}, "not a variable's name"),
        ("hide", ".env, keys/", "several patterns"),
        ("env", {"A": "1", "cell_timeout": "5s"}, "move it above"),
        ("env", {"A": False}, "needs a string"),
    ],
)
def test_a_bad_value_names_the_file_the_key_and_the_cause(name, written, says):
    with pytest.raises(PolicyError, match=f"^my.toml: {name}: .*{says}"):
        parse_settings({name: written}, "my.toml")


def test_keys_are_forgiven_but_never_guessed():
    assert parse_settings({"Cell-Timeout": 1, "cell_timeout": None}, "here") == {"cell_timeout": 1}
    with pytest.raises(PolicyError, match=r"here: unknown key 'cell_timout'\. Did you mean 'cell_timeout'"):
        parse_settings({"cell_timout": 1}, "here")
    with pytest.raises(PolicyError, match="memory is given twice"):
        parse_settings({"memory": "1G", "Memory": "2G"}, "here")


def test_a_message_cannot_steer_the_terminal():
    with pytest.raises(PolicyError) as caught:
        parse_settings({"\x1b[2J" * 500: 1}, "here")
    assert str(caught.value).isprintable() and len(str(caught.value)) < 600


_ANYTHING = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text() | st.text("019.,hmGB */!@:", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(_ANYTHING)
def test_any_value_is_understood_or_refused(value):
    for name in SETTINGS:
        try:
            parsed = parse_settings({name: value}, "here")
        except PolicyError:
            continue
        assert parsed[name] is None or parse_settings(parsed, "here") == parsed


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 10**9), st.sampled_from([1, 60, 1000, 1024, 1 << 20]))
def test_what_is_shown_reads_back(number, factor):
    assert values.size(show_size(number * factor)) == number * factor
    seconds = (number % 1000 + 1) * factor
    assert values.duration(show_duration(seconds)) == seconds


def test_a_policy_survives_json(machine):
    chosen = {"allow_hosts": "@pip", "preload": "numpy", "env": ["A", "B=1"], "memory": "off"}
    chosen["secrets"] = {"KEY": {"env": "KEY", "hosts": "example.org"}}
    policy = machine.resolve(kernelspec=chosen).policy
    assert Policy.from_json(json.loads(json.dumps(policy.to_json()))) == policy
    with pytest.raises(PolicyError, match="does not enforce"):
        Policy.from_json({"a_later_limit": 1})
