"""The panel in a real JupyterLab under a base URL, on real sandboxes."""

import http.server
import re
import threading

import nbformat
import pytest
from playwright.sync_api import expect

from kernel_provisioner import audit
from tests.browser.lab import PLAIN, SANDBOXED, Lab, Notebook
from tests.browser.panel import Panel
from tests.server.logs import add_cell, file, writing

ROUTES = "**/jupyter-sandbox/v1/**"


@pytest.fixture(scope="module")
def lab(sandbox_home, tmp_path_factory):
    arguments = ["--ServerApp.base_url=/user/ada/", "--JupyterNotebookApp.expose_app_in_browser=True"]
    lab = Lab(tmp_path_factory.mktemp("lab"), arguments=arguments)
    yield lab
    lab.stop()


@pytest.fixture
def port():
    """Of a web server on loopback."""

    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


def run(notebook, code):
    """Add a cell at the end, and run it."""
    script = f"source => {notebook.PANEL}.model.sharedModel.addCell({{cell_type: 'code', source}}) && null"
    notebook.page.evaluate(script, code)
    index = notebook.page.evaluate(f"{notebook.PANEL}.model.cells.length") - 1
    notebook.run(index)
    return notebook.cell(index)


def test_from_the_launcher_to_allowing_a_host_and_undoing_a_delete(lab, page, port, sandbox_home, tmp_path):
    results = lab.project / "results.csv"
    results.write_text("a,b\n1,2\n")
    lab.visit(page)
    page.locator('.jp-LauncherCard[data-category="Notebook"]', has_text="Sandboxed Python").first.click()
    notebook, panel = Notebook(page, None), Panel(page)
    expect(panel.indicator).to_have_text("Sandboxed")
    panel.open()
    expect(panel.node).to_contain_text("Sandboxed in gVisor")
    expect(panel.fact("Project")).to_have_text(str(lab.project))
    expect(panel.fact("Memory")).to_contain_text(re.compile(r"\d+ MiB of "))

    deleting = run(notebook, "!rm results.csv")
    expect(deleting.locator(".jp-Sandbox-mark")).to_contain_text("1 file")
    expect(panel.rows.filter(has_text="runrm results.csv")).to_be_visible()
    expect(panel.rows.filter(has_text="deleteresults.csv")).to_be_visible()

    host = f"host.internal:{port}"
    fetch = f"import urllib.request; urllib.request.urlopen('http://{host}').status"
    expect(run(notebook, fetch).locator(".jp-Sandbox-mark")).to_contain_text("blocked")
    panel.button(f"Blocked. Allow {host}").first.click()
    expect(panel.dialog.get_by_role("textbox")).to_have_value(host)
    panel.answer("Always Allow")
    expect(panel.fact("Hosts")).to_have_text(host)
    expect(run(notebook, fetch).locator(".jp-Cell-outputArea")).to_contain_text("204")
    assert host in lab.policy.read_text()
    panel.button(f"Revoke {host}").click()
    expect(panel.fact("Hosts")).to_contain_text("None")

    panel.heading(1).click()
    expect(deleting).to_have_class(re.compile("jp-mod-active"))
    panel.button("Review or undo changes").click()
    expect(panel.dialog.locator('[data-sign="-"]')).to_have_text(["-a,b", "-1,2"])
    assert not results.exists()
    panel.answer("Undo")
    expect(page.get_by_text("Took back 1 change.")).to_be_visible()
    assert results.read_text() == "a,b\n1,2\n"

    expect(panel.badge).to_have_text("Verified")
    with page.expect_download() as download:
        panel.button("Export the audit log").click()
    download.value.save_as(tmp_path / "export")
    assert audit.verify(sandbox_home, tmp_path / "export").id == notebook.kernel_id


def test_more_time_stopping_and_a_kernel_that_is_not_sandboxed(lab, page):
    lab.configure(cell_timeout="10m")
    notebook, panel = lab.create(page, ["import time; time.sleep(3000)"]), Panel(page).open()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    panel.button("Give the running cell more time").click()
    panel.dialog.get_by_role("combobox").select_option(label="1 h")
    panel.answer("Add")
    expect(panel.fact("Cell")).to_contain_text("1 h")

    panel.button("Stop the sandbox").click()
    panel.answer("Stop")
    expect(notebook.output(0)).to_contain_text("SandboxLost")
    expect(panel.node).to_contain_text("Sandbox stopped")
    expect(panel.heading(1)).to_contain_text("SandboxLost")
    page.wait_for_function(f"!{notebook.PANEL}.sessionContext.session?.kernel")

    page.evaluate(f"{notebook.PANEL}.sessionContext.changeKernel({{name: '{PLAIN}'}}).then(() => null)")
    expect(panel.indicator).to_have_text("Not sandboxed")
    expect(panel.button("Change Kernel")).to_be_visible()


def test_a_long_live_log_through_a_lost_connection(lab, page, sandbox_home):
    markup = '<img src="x" onerror="window.fired = true">\u202egpj.exe'
    with writing(sandbox_home) as (kernel_id, log):
        add_cell(log, 1, (file(f"out/{n}.txt") for n in range(70_000)))
        for cell in range(2, 10_002):
            add_cell(log, cell, [file(f"cell-{cell}")])
        lab.visit(page)
        page.evaluate("jupyterapp.commands.execute('sandbox:show')")
        panel = Panel(page)
        expect(panel.node).to_contain_text("No notebook")
        panel.pick_log(kernel_id)
        expect(panel.heading(10_001)).to_be_visible()

        # By keyboard alone, to the last of the oldest cell's rows.
        for key in ("End", "ArrowUp", "ArrowRight", "End", "ArrowUp"):
            panel.tree.press(key)
        expect(panel.details).to_contain_text("out/69999.txt")
        assert panel.tree.get_by_role("treeitem").count() < 100
        panel.tree.press("Home")
        panel.tree.press("Escape")

        log.append("cell", {"event": "start", "kind": "execute", "code": markup}, cell=10_002)
        log.append(*file("before"), cell=10_002)
        expect(panel.rows.first).to_contain_text("before")
        page.route(ROUTES, lambda route: route.abort())
        expect(panel.node.get_by_role("alert")).to_contain_text("does not answer")
        log.append(*file(markup, verdict="denied"), cell=10_002)
        page.unroute(ROUTES)
        log.append(*file("after"), cell=10_002)
        expect(panel.heading(10_002)).to_contain_text("2 files, 1 blocked")
        shown = ["before", markup.replace("\u202e", r"\u{202e}"), "after", "cell-10001"]
        for index, text in enumerate(shown):
            expect(panel.rows.nth(index).locator("bdi")).to_have_text(text)
        assert panel.node.locator("img").count() == 0

    panel.node.get_by_role("combobox").select_option("Blocked")
    expect(panel.rows).to_have_count(1)
    panel.node.get_by_role("combobox").select_option("All")
    panel.node.get_by_role("searchbox").fill("OUT/4242.")
    expect(panel.rows).to_have_text(["createout/4242.txt"])

    path = audit.log_path(sandbox_home, kernel_id)
    path.write_bytes(path.read_bytes().replace(b"out/7.txt", b"out/8.txt"))
    panel.badge.click()
    expect(panel.badge).to_have_text("Tampered")


def test_notebook_7(lab, page):
    cells = [nbformat.v4.new_code_cell("open('seven.txt', 'w').close()")]
    metadata = {"kernelspec": {"name": SANDBOXED, "display_name": "Sandboxed Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), lab.project / "seven.ipynb")
    page.goto(f"{lab.url}notebooks/seven.ipynb?token={lab.token}")
    page.wait_for_function("window.jupyterapp !== undefined")
    notebook, panel = Notebook(page, None), Panel(page)
    expect(panel.indicator).to_have_text("Sandboxed")
    notebook.run(0)
    notebook.cell(0).get_by_role("button", name="1 file").click()
    expect(panel.rows.filter(has_text="seven.txt").first).to_be_visible()
    expect(panel.details).to_contain_text("open('seven.txt'")


def test_a_stalled_warden_is_reported_for_its_kernel_alone_until_it_answers(lab, page):
    notebook, panel = lab.create(page, ["open('before.txt', 'w').close()"]), Panel(page)
    other = lab.project / "other.ipynb"
    other.write_text(notebook.path.read_text())
    notebook.run(0)
    status = re.compile(f"/jupyter-sandbox/v1/kernels/{notebook.kernel_id}")
    message = "The warden of <b>this</b> is stalled."

    # The delay is in the page, because a route's handler that slept would hold up every other request.
    page.add_init_script("""{
        const fetch = window.fetch;
        window.fetch = async request => {
            const response = await fetch(request);
            return response.status === 409 ? new Promise(done => setTimeout(done, 3000, response)) : response;
        };
    }""")
    page.route(status, lambda route: route.fulfill(status=409, json={"message": message}))
    notebook = lab.open(page, notebook.path.name)  # This page has never seen the sandbox's status.
    expect(panel.indicator).to_have_text("Sandbox not responding")
    expect(panel.indicator).to_have_attribute("title", message)
    expect(panel.open().node.get_by_role("alert")).to_contain_text(message)
    expect(panel.rows.filter(has_text="before.txt").first).to_be_visible()
    run(notebook, "open('during.txt', 'w').close()")
    expect(panel.rows.filter(has_text="during.txt").first).to_be_visible()
    expect(panel.badge).to_have_text("Verified")

    notebook.command("docmanager:open", path=other.name)
    expect(panel.node).to_contain_text("Sandboxed in gVisor")
    expect(panel.node).not_to_contain_text(message)
    expect(panel.button("Allow a host")).to_be_visible()

    notebook.command("docmanager:open", path=notebook.path.name)
    expect(panel.node.get_by_role("alert")).to_contain_text(message)
    page.unroute(status)
    expect(panel.indicator).to_have_text("Sandboxed")
    expect(panel.node).not_to_contain_text(message)
