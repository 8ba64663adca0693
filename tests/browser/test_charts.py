"""plotly and altair with the default settings: live, saved, reopened and exported."""

import json
import subprocess
import sys

import nbformat
from playwright.sync_api import expect

from kernel_provisioner.sanitize.charts import CHART
from tests.browser.lab import PLAIN
from tests.browser.test_frames import inside
from tests.guest.test_preload import WATCH

PLOTLY = """
import plotly.graph_objects as go
go.Figure(go.Bar(x=["a", "b", "c"], y=[1, 3, 2]), {"title": "</script>{{ 1 }} é"})
"""
ALTAIR = """
import altair as alt, pandas
picked = alt.selection_point()
table = pandas.DataFrame({"x": list("abc"), "y": [1, 3, 2], "url": "https://example.invalid"})
alt.Chart(table).transform_calculate(twice="2 * datum.y").mark_bar().add_params(picked).encode(
    x="x", y="y", tooltip="twice:Q", color=alt.condition(picked, alt.value("red"), alt.value("gray")))
"""
OUTLINES = """
import plotly.io
plotly.io.renderers.default = "notebook"
go.Figure(go.Choropleth(locations=["FRA", "BRA"], z=[1, 2]))
"""
CAPTURED = """
import ipywidgets
display(captured := ipywidgets.Output())
with captured: go.Figure(go.Bar(y=[1, 2])).show()
"""
PNG = b"\x89PNG\r\n\x1a\n"


def bars(chart):
    return chart.locator(".bars .point, .mark-rect path")


def saved_by(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, download.value.path().read_bytes()[:8]


def nbconvert(lab, *arguments):
    command = [sys.executable, "-m", "nbconvert", *arguments]
    subprocess.run(command, cwd=lab.project, env=lab.environment, check=True)


def output_sizes(path):
    cells = json.loads(path.read_text())["cells"]
    return [len(json.dumps(cell["outputs"], indent=1)) for cell in cells]


def test_charts_work_live_and_after_they_are_saved(lab, page):
    notebook = lab.create(page, [PLOTLY, ALTAIR, OUTLINES, CAPTURED])
    assert not page.evaluate("performance.getEntries().some(each => each.name.includes('/outputs/'))")

    plotly = inside(notebook.run(0))
    expect(bars(plotly)).to_have_count(3)
    plotly.locator(".nsewdrag").hover()
    expect(plotly.locator(".hovertext")).to_contain_text("3")
    ticks = plotly.locator(".ytick").all_text_contents()
    plotly.locator("[data-title='Zoom in']").click()
    expect(plotly.locator(".ytick")).not_to_have_text(ticks)
    assert saved_by(page, plotly.locator("[data-title^='Download plot']")) == ("newplot.png", PNG)

    altair = inside(notebook.run(1))
    bars(altair).nth(1).click()
    expect(altair.locator(".mark-rect path[fill=gray]")).to_have_count(2)
    bars(altair).nth(2).hover()
    expect(altair.locator("#vg-tooltip-element")).to_contain_text("4")
    assert saved_by(page, altair.get_by_role("button", name="Save as PNG")) == ("visualization.png", PNG)

    expect(inside(notebook.run(2)).locator(".choroplethlocation")).to_have_count(2)
    expect(bars(inside(notebook.run(3)))).to_have_count(2)
    expect(page.get_by_text("[sandbox]")).to_have_count(0)

    # A frame loads afresh when its cell is moved.
    notebook.select(0)
    notebook.command("notebook:move-cell-down")
    expect(bars(inside(notebook.output(1)))).to_have_count(3)
    notebook.command("notebook:move-cell-up")
    notebook.save()
    ours = output_sizes(notebook.path)

    # A copy with another cell has no signature, so Lab does not trust it.
    document = nbformat.read(notebook.path, as_version=4)
    document.cells[2:] = [nbformat.v4.new_code_cell("'not signed'")]
    nbformat.write(document, lab.project / "charts.ipynb")
    notebook = lab.open(page, "charts.ipynb")
    assert not page.evaluate(f"{notebook.PANEL}.model.cells.get(0).trusted")
    for index in range(2):
        expect(bars(inside(notebook.output(index)))).to_have_count(3)

    nbconvert(lab, "--to", "html", "--template", "classic", "charts.ipynb")
    page.route("https://**/*", lambda route: route.abort())  # nbconvert's own page names a CDN.
    served = f"{lab.url}nbconvert/html/charts.ipynb?token={lab.token}"
    for address in ((lab.project / "charts.html").as_uri(), served):
        page.goto(address)
        outputs = page.locator("[data-sandbox-chart]")
        expect(inside(outputs.first).locator(".gtitle")).to_contain_text("{{ 1 }} é")
        expect(bars(inside(outputs.last))).to_have_count(3)

    execute = [
        "--to",
        "notebook",
        "--execute",
        f"--ExecutePreprocessor.kernel_name={PLAIN}",
        "--output=plain",
    ]
    nbconvert(lab, *execute, "charts.ipynb")
    plain = output_sizes(lab.project / "plain.ipynb")
    assert ours[0] <= plain[0] and ours[1] <= plain[1]


def test_a_chart_that_no_gate_has_checked_gets_no_further_than_its_frame(lab, page, markers):
    """Any notebook file can hold our type, so the frame must hold by itself."""
    url, flag = markers.url, "document.body.dataset.ran = 1"
    rows = {"values": [{"name": "picture"}]}
    charts = [
        ("vegalite", {"data": {"url": f"{url}/data"}, "mark": "point"}),
        ("plotly", {"data": [{"y": [1]}], "layout": {"images": [{"source": f"{url}/image"}]}}),
        ("plotly", {"layout": {"title": {"text": f'<a href="{url}/link" target="_self">go</a>'}}}),
        ("vegalite", {"data": rows, "mark": "point", "params": [
            {"name": "a", "bind": {"input": "image", "src": f"{url}/input"}}]}),
    ]  # fmt: skip
    cells = []
    for library, spec in charts:
        chart = {"library": library, "spec": {"data": [], "config": {}, **spec}}
        output = nbformat.v4.new_output("display_data", {CHART: json.dumps(chart, separators=(",", ":"))})
        cells.append(nbformat.v4.new_code_cell("", outputs=[output]))
    kernel = {"name": PLAIN, "display_name": PLAIN}
    document = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(document, lab.project / "unchecked.ipynb")
    notebook = lab.open(page, "unchecked.ipynb")

    for index in (0, 1):
        expect(inside(notebook.output(index)).get_by_text("Withheld content")).to_be_attached()
    linked = inside(notebook.output(2))
    notebook.select(2)
    linked.get_by_text("go", exact=True).dispatch_event("click")
    expect(linked.get_by_text("A link in a chart does not open")).to_be_attached()

    # Even a library that had a flaw could start no script, and would find no WebRTC.
    body = inside(notebook.output(3)).locator("body")
    expect(body.locator("svg.marks")).to_be_attached()
    found = body.evaluate(
        """(body, flag) => {
            const { nonce } = document.querySelector('script');
            body.append(Object.assign(document.createElement('script'), { nonce, textContent: flag }));
            return [body.dataset.ran, origin, Object.getOwnPropertyNames(window).filter(n => /RTC/.test(n))];
        }""",
        flag,
    )
    assert found == [None, "null", []]
    with page.expect_event("framenavigated"):
        body.evaluate("(_, url) => { location = url }", f"{url}/navigation")
    assert markers.requested == set()


def test_preloaded_libraries_send_charts_too(start):
    kernel = start(preload="auto")
    kernel.run(WATCH)
    for code in (PLOTLY, ALTAIR, OUTLINES, "import plotly.express as px; px.line(table, x='x', y='y')"):
        result = kernel.run(code)
        (output,) = result.of("display_data", "execute_result")
        assert (CHART in output["data"], result.stderr) == (True, "")
    assert not kernel.value("any(map(imported, ['altair', 'plotly.express', 'plotly.io._renderers']))")
