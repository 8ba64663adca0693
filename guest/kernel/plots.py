"""Makes plotly, altair and bokeh write outputs that the host can show with no network.

By default these libraries load their scripts from a CDN, or from an earlier output. plotly and altair are
made to send only a chart's specification, which the Sandbox extension draws. With ``outputs = "interactive"``
bokeh puts its scripts in each output, and so do the other two if the user picks the renderer "sandbox". This
is a convenience: the host checks or isolates whatever arrives.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Container
from html import escape
from importlib.machinery import ModuleSpec
from typing import Any, Callable

_MARGIN = 24  # Pixels around a plot, so that its frame needs no scroll bar.
# The renderers that notebooks commonly ask for by name, and that would send a script.
_PLOTLY_SCRIPTED = ("notebook", "notebook_connected", "colab", "kaggle", "iframe", "iframe_connected")
_ALTAIR_SCRIPTED = ("default", "html", "colab", "kaggle")
# These send a specification, but put its options in the output's metadata, which does not pass the gate.
_ALTAIR_REPLACED = (*_ALTAIR_SCRIPTED, "mimetype", "jupyterlab")


def _mode() -> str:
    return os.environ.get("JUPYTER_SANDBOX_OUTPUTS", "safe")


def _show(html: str, height: float) -> None:
    display = importlib.import_module("IPython.display").display
    metadata = {"text/html": {"height": height + _MARGIN}}
    display({"text/html": html, "text/plain": "<interactive plot>"}, metadata=metadata, raw=True)


def _plotly(module: Any) -> None:
    base = importlib.import_module("plotly.io._base_renderers").ExternalRenderer

    def render(self: Any, figure: dict[str, Any]) -> None:
        height = figure.get("layout", {}).get("height") or 450
        # A frame may not download, so the camera button would do nothing. fig.show(config=...) sets the rest.
        config = {"modeBarButtonsToRemove": ["toImage"], **(self.config or {})}
        to_html = importlib.import_module("plotly.io").to_html
        _show(to_html(figure, config, full_html=False, default_height=height, validate=False), height)

    module.renderers["sandbox"] = type("FrameRenderer", (base,), {"render": render, "config": None})()
    for name in _PLOTLY_SCRIPTED:
        module.renderers[name] = module.renderers["plotly_mimetype"]
    module.renderers.default = module.renderers.default or "plotly_mimetype"


def _bokeh(module: Any) -> None:
    if _mode() != "interactive":
        return

    def show(plot: Any, state: Any, notebook_handle: Any = None) -> None:
        embed = importlib.import_module("bokeh.embed")
        inline = importlib.import_module("bokeh.resources").INLINE
        _show(embed.file_html(plot, inline), getattr(plot, "height", None) or 600)

    notebook = importlib.import_module("bokeh.io.notebook")
    notebook.install_notebook_hook("jupyter", lambda *_, **__: None, show, notebook.show_app, overwrite=True)


def _altair(module: Any) -> None:
    if "sandbox" in module.renderers._plugins:  # A preloaded module is both found and revealed.
        return
    to_bundle, to_html = module.renderers._plugins["mimetype"], module.renderers._plugins["html"]

    def specify(spec: dict[str, Any], embed_options: Any = None, **_: Any) -> Any:
        if embed_options:
            # Altair looks up a locale that is given by its name. The extension has no list of them.
            helpers = importlib.import_module("altair.utils.mimebundle")
            embed_options = getattr(helpers, "preprocess_embed_options", dict)(embed_options)
            meta = spec.get("usermeta", {})
            options = {**embed_options, **meta.get("embedOptions", {})}
            spec = {**spec, "usermeta": {**meta, "embedOptions": options}}
        return to_bundle(spec)

    def render(spec: dict[str, Any], **options: Any) -> Any:
        if importlib.util.find_spec("vl_convert") is None:
            return {"text/plain": "Altair needs its scripts at hand here: %pip install vl-convert-python"}
        html = to_html(spec, **{**options, "template": "inline"})
        height = spec.get("height")
        return html, {"text/html": {"height": (height if isinstance(height, int) else 300) + 100}}

    module.renderers.register("sandbox", render)
    for name in _ALTAIR_REPLACED:
        module.renderers.register(name, specify)
    if module.renderers.active in _ALTAIR_REPLACED:
        module.renderers.enable(module.renderers.active, **module.renderers.options)


def _local_pages(module: Any) -> None:
    """Make ``IFrame("map.html")`` carry the file, which a frame could not fetch."""
    by_address = module.IFrame._repr_html_

    def by_content(self: Any) -> Any:
        source = str(self.src)
        if not (source.endswith((".html", ".htm")) and os.path.isfile(source)):
            return by_address(self)
        with open(source, encoding="utf-8-sig", errors="replace") as page:
            frame = f'<iframe srcdoc="{escape(page.read())}"></iframe>'
        height = str(self.height).removesuffix("px")
        return frame, {"height": int(height)} if height.isdecimal() else {}

    module.IFrame._repr_html_ = by_content


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "plotly.io._renderers": _plotly,
    "bokeh.io": _bokeh,
    "altair": _altair,
    "IPython.lib.display": _local_pages,
}


def _adapt(name: str) -> None:
    try:
        _ADAPTERS[name](sys.modules[name])
    except Exception as error:  # The import must succeed even if the library's API has changed.
        print(f"The sandbox cannot set {name} up to show its plots: {error!r}", file=sys.stderr)


class _Finder:
    """Finds these modules as usual, and adapts each once it has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        loader: Any = spec.loader if spec else None
        if loader is not None:
            run = loader.exec_module

            def run_and_adapt(module: Any) -> None:
                run(module)
                if module.__name__ == name:  # A zip file has one loader for all of its modules.
                    _adapt(name)

            loader.exec_module = run_and_adapt
        return spec


def adapt(loaded: Container[str]) -> None:
    for name in _ADAPTERS:
        if name in loaded:
            _adapt(name)


def install() -> None:
    """Adapt the libraries that are loaded now, and the others as they are imported."""
    adapt(sys.modules)
    sys.meta_path.insert(0, _Finder())
