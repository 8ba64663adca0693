"""JupyterLab in Chromium. ``lab.create(page, cells)`` gives a notebook on a sandboxed kernel."""

import shutil
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.lab import WAIT, Lab
from tests.browser.markers import Markers

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    # Nothing leaves loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *.localhost",
]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.timeout(600))


# Playwright keeps an event loop running in its thread, which other packages' tests must not find.
@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "The browser tests need Chromium on PATH: install what .ci/packages/browser.txt lists."
    expect.set_options(timeout=WAIT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="package")
def lab(sandbox_home, tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"), arguments=["--JupyterNotebookApp.expose_app_in_browser=True"])
    yield lab
    lab.stop()


@pytest.fixture
def page(browser, lab):
    """A page in a fresh profile. Afterwards the kernels end and the sandbox's settings are reset."""
    context = browser.new_context(viewport={"width": 1280, "height": 900})
    context.set_default_timeout(WAIT * 1000)
    yield context.new_page()
    for each in context.pages:
        each.close()
    lab.end_kernels(context.request)
    lab.configure()
    context.close()


@pytest.fixture
def markers(page):
    markers = Markers()
    threading.Thread(target=markers.server.serve_forever, daemon=True).start()
    page.add_init_script("window.fired = {}")
    yield markers
    markers.server.shutdown()
    markers.server.server_close()
