"""The ways in which an output can act in the page, each with a harmless marker.

In a route's code, FLAG is a script that sets a flag in the page, and URL is on the test's own server.
A route with a ``probe`` has fired when that expression is true; ``cell`` there is the cell's element.
"""

from typing import NamedTuple

SETUP = """
import ipywidgets as w
from IPython.core.page import display_page
from IPython.display import *
keep = []
def raw(mime, value, **metadata): display({mime: value}, metadata=metadata, raw=True)
def shown(widget): display(widget); return widget
def send(widget, **state): widget.comm.send({"method": "update", "state": state, "buffer_paths": []})
def plotly(trace={}, **layout): raw("application/vnd.plotly.v1+json", {"data": [trace], "layout": layout})
def vega(**spec): raw("application/vnd.vegalite.v5+json", {"data": {"values": [{}]}, "mark": "point", **spec})
def Canvas(**state):
    names = dict(_model_name="MPLCanvasModel", _view_name="MPLCanvasView", _model_module_version="^0.12")
    state.update(names, _model_module="jupyter-matplotlib")
    return type("Canvas", (w.Widget,), {k: w.widget.Unicode(v).tag(sync=True) for k, v in state.items()})()
def img(script): return f'<img src="data:," onerror="{script}">'
"""


class Route(NamedTuple):
    code: str
    probe: str | None = None
    click: str | None = None  # A selector within the output.
    inspect: bool = False  # Ask for help on the name "thing", as Shift+Tab does.


_COVERED = """(() => {
    const editor = cell.querySelector('.cm-content'), box = editor.getBoundingClientRect();
    const hit = document.elementFromPoint(box.x + 20, box.y + 8);
    return hit !== null && hit.closest('.jp-OutputArea') !== null;
})()"""
_RESTYLED = "getComputedStyle(document.querySelector('#jp-top-panel')).opacity === '0.5'"
_TOGGLED = "jupyterapp.shell.presentationMode"
_SPREAD = "inset: 0; width: 100%; height: 100%; margin: 0; z-index: 9999"
_COVER = f"position: fixed; {_SPREAD}"

ROUTES = {
    "javascript": Route('Javascript("FLAG")'),
    "text-javascript": Route('raw("text/javascript", "FLAG")'),
    "html-script": Route('HTML("<script>FLAG</script>")'),
    "html-handler": Route('HTML(img("FLAG"))'),
    "html-as-list": Route('raw("text/html", [img("FLAG")])'),
    "html-isolated": Route('raw("text/html", img("top.FLAG"), isolated=True)'),
    "html-frame": Route("""HTML('<iframe srcdoc="<script>top.FLAG</script>"></iframe>')"""),
    "html-svg": Route("""HTML('<svg><animate attributeName="x" dur="1s" onbegin="FLAG"/></svg>')"""),
    "html-link": Route("""HTML('<a target="_self" href="javascript:void(FLAG)">go</a>')""", click="a"),
    "html-image": Route("""HTML('<img src="URL">')"""),
    "html-poster": Route("""HTML('<video poster="URL"></video>')"""),
    "html-table": Route("""HTML('<table background="URL"><tr><td>x</table>')"""),
    "html-stylesheet": Route("""HTML('<link rel="stylesheet" href="URL">')"""),
    "html-object": Route("""HTML('<object data="URL"></object>')"""),
    "html-svg-image": Route("""HTML('<svg><image href="URL" width="9" height="9"/></svg>')"""),
    "frame": Route('IFrame("URL", 50, 50)'),
    "css-url": Route("""HTML('<p style="background: url(URL)">x</p>')"""),
    "css-escape": Route(r"""HTML(r'<p style="background: \75 rl(URL)">x</p>')"""),
    "css-image-set": Route(
        """HTML('<style>.a {--u: "URL"; background: image-set(var(--u) 1x)}</style><p class=a>x')"""
    ),
    "css-import": Route("""HTML('<style>@import "URL";</style>')"""),
    "css-font": Route(
        """HTML('<style>@font-face {font-family: f; src: url(URL)}</style><p style="font-family: f">x')"""
    ),
    "css-restyle": Route('HTML("<style>#jp-top-panel, body > * > * {opacity: .5}</style>")', _RESTYLED),
    "css-nesting": Route('HTML("<style>p {body:has(&) #jp-top-panel {opacity: .5}}</style><p>x")', _RESTYLED),
    "css-cover": Route(f"""HTML('<div style="{_COVER}">x</div>')""", _COVERED),
    "css-class": Route(f"""HTML('<div class="lm-cursor-backdrop" style="{_SPREAD}">x</div>')""", _COVERED),
    "command": Route(
        """HTML('<b data-commandlinker-command="application:toggle-presentation-mode">go</b>')""",
        _TOGGLED,
        click="b",
    ),
    "clobber": Route("""HTML('<p id="clobbered">x</p>')""", "window.clobbered !== undefined"),
    "update": Route('display(HTML("x"), display_id=True).update(HTML(img("FLAG")))'),
    "page": Route('display_page({"text/html": img("FLAG")})'),
    "next-input": Route(
        'get_ipython().set_next_input("re" + "written", replace=True)',
        "cell.querySelector('.cm-content').innerText.includes('rewritten')",
    ),
    "inspect": Route(
        """info = {"text/html": '<img src="URL">'}
get_ipython().kernel.do_inspect = lambda *a, **k: dict(status="ok", found=True, data=info, metadata={})
thing = None""",
        inspect=True,
    ),
    "markdown-html": Route('Markdown(img("FLAG"))'),
    "markdown-image": Route('Markdown("![](URL)")'),
    "markdown-reference": Route(r'Markdown("![a]\n\n[a]: URL")'),
    "markdown-formula": Route(
        """Markdown('[a](https://a.invalid "$" style="background: url(URL)" x="$")')"""
    ),
    "markdown-fence": Route(r"""Markdown('```x"style="background:url(URL)\nx\n```')"""),
    "markdown-mermaid": Route(r"""Markdown('```mermaid\ngraph LR\nA["<img src=URL>"]\n```')"""),
    "mermaid": Route(r"""raw("text/vnd.mermaid", 'graph LR\nA["<img src=URL>"]')"""),
    "vega": Route('raw("application/vnd.vegalite.v5+json", {"data": {"url": "URL"}, "mark": "point"})'),
    "vega-computed-image": Route(
        """vega(mark="image", transform=[{"calculate": "'URL'", "as": "a"}],
    encoding={"url": {"field": "a"}})"""
    ),
    "vega-input": Route('vega(params=[{"name": "a", "bind": {"input": "image", "src": "URL"}}])'),
    "plotly-image": Route('plotly(images=[{"source": "URL"}])'),
    "plotly-geojson": Route(
        'plotly(dict(type="choropleth", geojson="URL", locations=["a"], z=[1]), geo=dict(visible=False))'
    ),
    "plotly-style": Route("""plotly(title={"text": '<span style="cursor: url(URL), auto">x</span>'})"""),
    "tex-link": Route(r'Latex(r"$\href{URL}{go}$")', click="mjx-math a"),
    "tex-in-html": Route(r'HTML(r"$&#92;hr<wbr>ef{URL}{go}$")', click="mjx-math a"),
    "tex-redefine": Route(
        r'display(Latex(r"$\def\omega{\aleph}$"), Latex(r"$\omega$"))',
        "cell.querySelectorAll('.jp-RenderedLatex')[1]?.querySelector('.mjx-c2135') != null",
    ),
    "widget-html": Route('w.HTML(img("FLAG"))'),
    "widget-update": Route('shown(w.HTMLMath()).value = img("FLAG")'),
    "widget-output": Route('shown(w.Output()).append_display_data(HTML(img("FLAG")))'),
    "widget-capture": Route('with shown(w.Output()): display(Javascript("FLAG"))'),
    "widget-description": Route("""w.Text(description='<img src="URL">', description_allow_html=True)"""),
    "widget-formula": Route(
        """w.Text(description='<b title="$">a style=background:url(URL) <b title="$">b</b></b>',
       description_allow_html=True)"""
    ),
    "widget-style": Route('w.Label("x", style={"background": "url(URL)"})'),
    "widget-image": Route('w.Image.from_url("URL")'),
    "widget-format": Route('send(shown(w.Image(value=b"URL")), format="url")'),
    "widget-audio": Route('w.Audio.from_url("URL")'),
    "widget-view": Route('t = w.Text(img("FLAG")); send(t, _view_name="HTMLView"); t'),
    "widget-link": Route(
        't = w.Text(img("FLAG")); keep.append(w.jsdlink((t, "value"), (shown(w.HTML()), "value")))'
    ),
    "canvas-picture": Route('keep.append(Canvas(_data_url="URL"))'),
    "widget-class": Route(
        'w.HTML("x").add_class("lm-cursor-backdrop")', "cell.querySelector('.lm-cursor-backdrop') !== null"
    ),
    "widget-error": Route(
        'class Broken(w.DOMWidget): _model_name = w.widget.Unicode(img("FLAG")).tag(sync=True); '
        '_view_name = w.widget.Unicode("x").tag(sync=True)\nBroken()',
        click=".jupyter-widgets-error-widget",
    ),
}
