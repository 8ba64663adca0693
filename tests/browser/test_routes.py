"""Each route's marker fires on the plain kernel, and never on the sandboxed one."""

import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect

from tests.browser.lab import PLAIN, SANDBOXED, WAIT
from tests.browser.routes import ROUTES


def test_every_marker_fires_on_the_plain_kernel(lab, page, markers):
    notebook = lab.create(page, markers.cells(), PLAIN)
    notebook.run(0)
    silent = []
    for index, (name, route) in enumerate(ROUTES.items(), start=1):
        assert not markers.has_fired(notebook, index, name), f"{name} fired before it ran"
        notebook.run(index)
        deadline = time.monotonic() + WAIT / (10 if silent else 1)
        while not markers.has_fired(notebook, index, name):
            if time.monotonic() > deadline:
                silent.append(name)
                break
            markers.poke(notebook, index, route)
            page.wait_for_timeout(50)
        notebook.command("notebook:clear-cell-output")
    assert silent == []


@pytest.mark.parametrize("mode", ["safe", "interactive"])
def test_no_marker_fires_on_the_sandboxed_kernel(lab, page, markers, mode):
    lab.configure(outputs=mode)
    notebook = lab.create(page, markers.cells(), SANDBOXED)
    notebook.command("notebook:run-all-cells")
    assert markers.all_fired(notebook, inspect=True) == set()

    cells = notebook.save().cells
    assert all(cell.execution_count for cell in cells)
    assert [output for cell in cells for output in cell.outputs if output.output_type == "error"] == []
    expect(notebook.output(list(ROUTES).index("html-image") + 1)).to_contain_text("[sandbox] Withheld")

    # A reloaded page asks the kernel for the state of every widget at once.
    notebook = lab.open(page, notebook.path.name)
    expect(notebook.output(list(ROUTES).index("widget-style") + 1).locator(".widget-label")).to_have_text("x")
    assert markers.all_fired(notebook, inspect=False) == set()


def test_no_marker_fires_from_a_notebook_that_papermill_wrote(lab, page, markers):
    def jupyter(*command):
        subprocess.run([sys.executable, "-m", *command], cwd=lab.project, env=lab.environment, check=True)

    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in markers.cells()])
    document.metadata.kernelspec = {"name": SANDBOXED, "display_name": SANDBOXED, "language": "python"}
    nbformat.write(document, lab.project / "in.ipynb")
    jupyter("papermill", "in.ipynb", "out.ipynb")

    for trusted in (False, True):
        if trusted:
            jupyter("nbformat.sign", "out.ipynb")
        notebook = lab.open(page, "out.ipynb")
        video = notebook.output(list(ROUTES).index("html-poster") + 1).locator(".jp-RenderedHTML")
        assert ("jp-mod-trusted" in video.get_attribute("class")) == trusted
        if trusted:  # The widgets come from the state that was saved in the file.
            label = notebook.output(list(ROUTES).index("widget-style") + 1).locator(".widget-label")
            expect(label).to_have_text("x")
        assert markers.all_fired(notebook, inspect=False) == set()


def test_an_address_that_lab_links_in_printed_text_runs_nothing(lab, page, markers):
    """Text passes unchanged, so this rests on how Lab opens its links: in a new tab, with no opener."""
    notebook = lab.create(page, ['print("javascript://a/%0A(opener||top).fired.link=1")'])
    link = notebook.run(0).locator("a")
    expect(link).to_have_attribute("target", "_blank")
    expect(link).to_have_attribute("rel", "noopener")
    link.click()
    page.wait_for_timeout(1000)
    assert page.evaluate("fired") == {}
