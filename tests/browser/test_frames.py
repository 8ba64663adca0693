"""With outputs = "interactive", plots work in frames, and a script there gets no further."""

from playwright.sync_api import expect

from tests.kernels import eventually

PLOTLY = """
import plotly.graph_objects as go
go.Figure(go.Bar(x=["a", "b", "c"], y=[1, 3, 2])).show(renderer="sandbox")
"""
BOKEH = """
from bokeh.plotting import figure, output_notebook, show
output_notebook()
plot = figure(height=250)
plot.line([1, 2, 3], [1, 3, 2])
show(plot)
"""
ALTAIR = """
import altair, pandas
altair.renderers.enable("sandbox")
altair.Chart(pandas.DataFrame({"x": list("abc"), "y": [1, 3, 2]})).mark_bar().encode(x="x", y="y")
"""
# Each try is at the test's own server, or at a flag in the page.
TRIES = """
from IPython.display import HTML
HTML('''<form action="SERVER/form"></form><a href="SERVER/link" target="_blank">link</a><script>
const add = (tag, values) => document.body.append(Object.assign(document.createElement(tag), values));
const tries = [
    () => top.fired.parent = 1,
    () => fetch("SERVER/fetch"),
    () => navigator.sendBeacon("SERVER/beacon"),
    () => new WebSocket("SERVER/socket".replace("http", "ws")),
    () => new Image().src = "SERVER/image",
    () => import("SERVER/module"),
    () => new Worker(URL.createObjectURL(new Blob(['fetch("SERVER/worker")']))),
    () => add("iframe", {src: "SERVER/frame"}),
    () => add("link", {rel: "prefetch", href: "SERVER/prefetch"}),
    () => open("SERVER/window"),
    () => document.links[0].click(),
    () => document.forms[0].submit(),
    () => parent.location = "SERVER/outer",
    () => top.location = "SERVER/top",
];
for (const attempt of tries) try { attempt() } catch {}
document.body.insertAdjacentHTML("beforeend", `<button onclick="location = 'SERVER/self'">leave</button>`);
</script>''')
"""
# A frame may hold a document given as a data: URL, or become one. Each must inherit the policy.
CARRIED = """
from urllib.parse import quote
page = "data:text/html," + quote('<img src="SERVER/data" onerror="document.body.append(`refused`)">')
display(HTML(f'<iframe src="{page}"></iframe>'), HTML(f'<script>location = "{page}"</script>'))
"""


def inside(output):
    return output.frame_locator("iframe").frame_locator("iframe")


def test_bokeh_and_the_renderers_for_front_ends_without_the_extension(lab, page):
    lab.configure(outputs="interactive")
    notebook = lab.create(page, [PLOTLY, BOKEH, ALTAIR])

    plotly = inside(notebook.run(0))
    expect(plotly.locator(".bars .point")).to_have_count(3)
    plotly.locator(".nsewdrag").hover()
    expect(plotly.locator(".hovertext")).to_contain_text("3")

    expect(inside(notebook.run(1)).locator("canvas").first).to_be_visible()
    expect(inside(notebook.run(2)).locator("canvas, svg.marks")).to_be_visible()
    expect(page.get_by_text("[sandbox] Withheld")).to_have_count(0)
    assert all("text/html" in cell.outputs[-1].data for cell in notebook.save().cells)


def test_a_scripted_output_names_the_setting_in_safe_mode(lab, page):
    notebook = lab.create(page, [BOKEH])
    expect(notebook.run(0)).to_contain_text('Put `outputs = "interactive"` in')
    expect(page.locator(".jp-OutputArea iframe")).to_have_count(0)


def test_a_script_in_a_frame_reaches_neither_the_page_nor_the_network(lab, page, markers):
    lab.configure(outputs="interactive")
    notebook = lab.create(page, [each.replace("SERVER", markers.url) for each in (TRIES, CARRIED)])
    inside(notebook.run(0)).get_by_role("button", name="leave").click()
    holder, replaced = (inside(notebook.output(1).locator(".jp-RenderedHTML").nth(n)) for n in range(2))
    notebook.run(1)
    expect(holder.frame_locator("iframe").locator("body")).to_have_text("refused")
    expect(replaced.locator("body")).to_have_text("refused")
    page.wait_for_timeout(1500)
    assert markers.requested == set()
    assert page.evaluate("fired") == {}
    assert page.url.startswith(lab.url)
    assert len(page.context.pages) == 1


FOLIUM = """
import folium, folium.plugins, branca.colormap, re
from IPython.display import HTML
places = folium.Map((48.85, 2.35), zoom_start=12)
folium.Marker((48.85, 2.35), popup="Paris").add_to(places)
cluster = folium.plugins.MarkerCluster().add_to(places)
for _ in range(2): folium.Marker((48.87, 2.3), icon=folium.Icon("red")).add_to(cluster)
folium.plugins.HeatMap([(48.84, 2.4)]).add_to(places)
branca.colormap.linear.viridis.add_to(places)
HTML(re.sub("https://[^/]+", "SERVER", places._repr_html_()))  # Every address is now the test's own server.
"""
LOCAL_PAGE = """
from IPython.display import IFrame
open("page.html", "w").write("<p></p><script>document.querySelector('p').append(6 * 7)</script>")
IFrame("page.html", 300, 100)
"""


def test_folium_and_a_page_in_the_project(lab, page, markers):
    lab.configure(outputs="interactive")
    notebook = lab.create(page, [FOLIUM.replace("SERVER", markers.url), LOCAL_PAGE])
    # The map's script may run before its frame has a size, as it does in a tab that is not in front.
    narrow = page.add_style_tag(content="iframe { width: 0 !important }")
    places = inside(notebook.run(0))
    heat = places.locator(".leaflet-heatmap-layer")
    expect(heat).to_be_attached()
    narrow.evaluate("style => style.remove()")
    marker = places.locator("img.leaflet-marker-icon")
    marker.click()
    assert marker.evaluate("picture => picture.naturalWidth") > 0
    expect(places.locator(".leaflet-popup")).to_contain_text("Paris")
    expect(places.locator(".marker-cluster")).to_have_text("2")
    painted = "c => c.width && c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    eventually(lambda: heat.evaluate(painted))
    expect(places.locator("svg#legend")).to_be_visible()
    expect(page.get_by_text("[sandbox] Withheld")).to_contain_text("a map's tiles")
    expect(inside(notebook.run(1)).locator("p")).to_have_text("42")
    assert markers.requested == set()


def test_unfiltered_output_runs_in_the_page_and_the_toolbar_warns(lab, page, markers):
    lab.configure(outputs="unfiltered")
    notebook = lab.create(page, ["from IPython.display import Javascript; Javascript('fired.script = 1')"])
    notebook.run(0)
    page.wait_for_function("fired.script")
    expect(page.locator(".jp-Sandbox-indicator")).to_contain_text("Unfiltered (weaker)")
