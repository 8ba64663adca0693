"""Charts pass as data under our own type, without what they would fetch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_provisioner.sanitize import OutputFilter, message
from kernel_provisioner.sanitize.charts import CHART
from tests.sanitize.checks import assert_inert, display, send
from tests.sanitize.test_properties import quick

PLOTLY, LITE, VEGA = (
    f"application/vnd.{name}" for name in ("plotly.v1+json", "vegalite.v6.json", "vega.v5+json")
)
URL = "https://example.invalid/a"
CARRIED = "data:image/png;base64,AAAA"


def chart(mime, spec):
    data, withheld = display(mime, spec)
    assert set(data) <= {CHART, "text/plain"}
    return CHART in data and json.loads(data[CHART])["spec"], withheld


@pytest.mark.parametrize("mode", ["safe", "interactive"])
def test_a_figure_passes_whole_and_its_scripted_form_goes_quietly(mode):
    figure = {
        "data": [{"type": "sankey", "link": {"source": [0]}, "customdata": [{"source": URL}]}],
        "layout": {"images": [{"source": CARRIED}], "template": {"data": {"scattermap": [{}]}}},
        "frames": [{"name": "é"}],
        "config": {"scrollZoom": True, "toImageButtonOptions": {"scale": 2}},
    }
    asked = {**figure, "config": {**figure["config"], "topojsonURL": URL, "plotlyServerURL": URL}}
    data = {"text/html": "<script>1</script>", PLOTLY: asked, "image/png": "AAAA"}
    passed, withheld = send("display_data", {"data": data}, OutputFilter(mode))
    assert (set(passed.content["data"]), withheld) == ({CHART, "text/plain", "image/png"}, [])
    assert json.loads(passed.content["data"][CHART]) == {"library": "plotly", "spec": figure}


def test_a_category_may_be_named_source():
    layout = {"xaxis": {"labelalias": {"source": "Origin", "geojson": "GeoJSON"}}}
    passed, withheld = chart(PLOTLY, {"layout": layout})
    assert (withheld, passed["layout"]) == ([], layout)


ALTAIR_OPTIONS = """
import json, altair, altair.utils.mimebundle as helpers, types
from guest.kernel import plots
locales = types.SimpleNamespace(get_format_locale={"de-DE": {"decimal": ","}}.get)
helpers.import_vl_convert = lambda: locales  # vl-convert is large, and only its list of locales is needed.
plots.install()
for name in ("default", "mimetype"):
    altair.renderers.enable(name, embed_options={"theme": "dark", "formatLocale": "de-DE"})
    print(json.dumps(altair.renderers.get()({"mark": "bar"})[0]))
"""


@pytest.mark.slow
def test_the_options_of_altair_reach_the_chart():
    root = Path(__file__).parents[2]
    lines = subprocess.check_output([sys.executable, "-c", ALTAIR_OPTIONS], cwd=root).splitlines()
    options = [chart(LITE, json.loads(line)[LITE])[0]["usermeta"]["embedOptions"] for line in lines]
    assert options == [{"theme": "dark", "formatLocale": {"decimal": ","}}] * 2


def test_a_column_may_be_named_url():
    rows = [{"url": URL, "data": {"url": URL}}]
    spec = {"data": {"values": rows}, "datasets": {"a": rows}, "encoding": {"url": {"field": "url"}}}
    options = {"theme": "dark", "loader": {"baseURL": URL}, "patch": URL, "config": URL}
    passed, withheld = chart(LITE, {**spec, "usermeta": {"embedOptions": options}})
    assert (passed, withheld) == ({**spec, "usermeta": {"embedOptions": {"theme": "dark"}}}, [])


@pytest.mark.parametrize(
    ("mime", "spec", "reason"),
    [
        (LITE, {"layer": [{"data": {"url": URL}}]}, "chart data"),
        (LITE, {"transform": [{"from": {"data": {"url": "a.csv"}}}]}, "chart data"),
        (VEGA, {"data": [{"name": "a", "url": {"signal": "b"}}]}, "chart data"),
        (PLOTLY, {"frames": [{"data": [{"geojson": URL}]}]}, "chart data"),
        (PLOTLY, {"data": [{"type": "scattermap"}]}, "map tiles"),
        (PLOTLY, {"data": [{"y": [float("inf")]}]}, "output type"),
        (LITE, json.loads('{"a":' * 70 + "1" + "}" * 70), "oversized output"),
    ],
)
def test_a_chart_that_could_not_load_is_withheld(mime, spec, reason):
    assert chart(mime, spec) == (False, [reason])


@pytest.mark.parametrize(
    ("mime", "spec", "reason"),
    [
        (PLOTLY, {"layout": {"images": [{"source": URL}]}}, "remote content"),
        (LITE, {"mark": {"type": "image", "url": URL}}, "remote content"),
        (VEGA, {"marks": [{"encode": {"enter": {"url": {"value": URL}}}}]}, "remote content"),
        (LITE, {"encoding": {"href": {"value": URL}}}, "chart link"),
    ],
)
def test_a_picture_or_a_link_is_left_out_of_its_chart(mime, spec, reason):
    passed, withheld = chart(mime, spec)
    assert passed and URL not in repr(passed) and withheld == [reason]


def test_a_chart_has_a_size_limit(monkeypatch):
    monkeypatch.setitem(message.LIMITS, "charts", 100)
    assert chart(LITE, {"title": "a" * 100}) == (False, ["oversized output"])


def test_our_own_chart_comes_back_as_a_chart_and_never_as_html():
    outputs = OutputFilter("safe")
    ours = display(LITE, {"title": "<img src=x onerror=x>"}, outputs)[0][CHART]
    assert display(CHART, ours, outputs) == ({CHART: ours}, [])
    assert_inert(display("text/html", ours, outputs)[0]["text/html"])


KEYS = "data layout frames config type source geojson url href mark encoding value usermeta __proto__"
specs = st.recursive(
    st.none() | st.floats() | st.sampled_from([URL, CARRIED, "scattermap", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=10,
)


@quick
@given(specs)
def test_any_specification_passes_or_leaves_a_note(spec):
    for mime in (PLOTLY, LITE):
        passed, withheld = chart(mime, spec)
        assert passed or withheld
        assert chart(mime, passed) == (passed, []) or not passed
