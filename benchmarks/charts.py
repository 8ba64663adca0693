"""A kernel's first chart: until it has reached the client, with the imports that it needs."""

from collections.abc import Iterator
from functools import partial

from .harness import Bench, Kernel, Settings
from .rows import Row

_TABLE = 'import pandas\ntable = pandas.DataFrame({"x": range(100), "y": range(100)})\n'
_CHARTS = {
    "plotly": 'import plotly.graph_objects as go\ngo.Figure(go.Bar(x=["a", "b", "c"], y=[1, 3, 2]))',
    "plotly express": _TABLE + 'import plotly.express as px\npx.scatter(table, x="x", y="y")',
    "altair": _TABLE + 'import altair\naltair.Chart(table).mark_point().encode(x="x", y="y")',
}


def _first(bench: Bench, settings: Settings, code: str) -> float:
    with Kernel(settings, bench.project()) as kernel:
        seconds, outputs = kernel.run(code)
    if not any(mime != "text/plain" for each in outputs for mime in each.get("data", {})):
        raise RuntimeError(f"{code!r} showed no chart: {outputs}")
    return seconds


def charts(bench: Bench) -> Iterator[Row]:
    for name, code in _CHARTS.items():
        trials = (partial(_first, bench, settings, code) for settings in ({"pool_size": 0}, None))
        ours, plain = bench.in_turns(5, *trials)
        yield Row(f"a kernel's first chart: {name}", ours, plain, ratio=1.5)
