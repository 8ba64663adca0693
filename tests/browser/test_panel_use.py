"""The panel as a new user tries it. The tests share one page, because Lab is slow to load."""

import json
import re
import secrets

import nbformat
import pytest
from playwright.sync_api import expect

from kernel_provisioner import audit
from kernel_provisioner.control import sandboxes
from tests.browser.lab import IN_FRONT, PLAIN, SANDBOXED, WAIT, Lab, Notebook
from tests.browser.panel import Panel
from tests.kernels import eventually
from tests.server.logs import add_cell, file, writing

FOCUS = "document.activeElement"


@pytest.fixture(scope="module")
def lab(sandbox_home, tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"), arguments=["--JupyterNotebookApp.expose_app_in_browser=True"])
    yield lab
    lab.stop()


@pytest.fixture(scope="module")
def shared_page(browser, lab):
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(WAIT * 1000)
    lab.visit(page := context.new_page())
    yield page
    context.close()


@pytest.fixture
def panel(shared_page, lab):
    yield Panel(shared_page)
    shared_page.keyboard.press("Escape")
    shared_page.evaluate("[...jupyterapp.shell.widgets('main')].forEach(each => each.dispose())")
    lab.end_kernels(shared_page.context.request)
    lab.configure()


def execute(page, name, **arguments):
    """Start one of Lab's commands, which may wait for a dialog."""
    page.evaluate("([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments])


def write(lab, cells, minor=5):
    document = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    document.metadata.kernelspec = {"name": SANDBOXED, "display_name": "Sandboxed Python"}
    document.nbformat_minor = minor
    for cell in document.cells if minor < 5 else ():
        del cell["id"]
    path = lab.project / f"{secrets.token_hex(4)}.ipynb"
    path.write_text(json.dumps(document))
    return path


def turn_to(page, path):
    execute(page, "docmanager:open", path=path.name)
    page.wait_for_function(f"name => {Notebook.PANEL}?.context?.path === name", arg=path.name)
    return Notebook(page, path)


def has_focus(panel):
    panel.page.wait_for_function(f"{FOCUS}.closest('#jp-sandbox-panel') !== null")


def test_the_panel_and_the_palette_follow_the_tab_in_front(lab, panel, sandbox_home):
    page = panel.page
    a = turn_to(page, write(lab, ["open('a.txt', 'w').close()"]))
    a_id = a.kernel_id
    expect(panel.open().node).to_contain_text("Sandboxed in gVisor")

    execute(page, "console:create", kernelPreference={"name": PLAIN}, activate=True)
    expect(panel.node).to_contain_text("Not sandboxed")
    expect(panel.node.locator("header")).to_contain_text("Console")
    expect(page.locator(".jp-ConsolePanel .jp-Sandbox-indicator")).to_have_text("Not sandboxed")
    assert not page.evaluate("jupyterapp.commands.isEnabled('sandbox:stop')")
    panel.pick_log(a_id)
    expect(panel.node.get_by_role("alert")).to_contain_text("This is not the kernel that Console")
    execute(page, "terminal:create-new")
    expect(panel.node).to_contain_text("A terminal runs outside every sandbox")
    page.evaluate(f"{Notebook.PANEL}.content.session.shutdown()")

    b = turn_to(page, write(lab, ["1"]))
    b_id = b.kernel_id
    panel.pick_log(a_id)
    expect(panel.node.locator("header")).to_contain_text(a.path.name)
    page.evaluate("jupyterapp.shell.collapseRight()")
    b.run(0)
    execute(page, "sandbox:allow")
    expect(panel.dialog).to_contain_text(b.path.name)
    panel.answer("Cancel")
    execute(page, "sandbox:stop")
    expect(panel.dialog).to_contain_text(f"the sandbox of {b.path.name} ends")
    panel.answer("Stop")
    page.wait_for_function(f"!{Notebook.PANEL}.sessionContext.session?.kernel")
    running = {each.id for each in sandboxes.running()}
    assert a_id in running and b_id not in running

    a = turn_to(page, a.path)
    panel.open().button("Show all audit logs").click()
    expect(panel.button(a_id[:8])).to_contain_text(a.path.name)
    page.evaluate(f"{Notebook.PANEL}.context.rename('renamed.ipynb')")
    expect(panel.button(a_id[:8])).to_contain_text("renamed.ipynb")
    with writing(sandbox_home, notebook="/elsewhere/batch.ipynb") as (batch_id, _):
        expect(panel.button(batch_id[:8])).to_contain_text("batch.ipynbrunning")
    panel.button("Back to the active notebook").click()
    expect(panel.node.locator("header")).to_contain_text("renamed.ipynb")

    expect(panel.badge).to_have_text("Verified")
    audit.log_path(sandbox_home, a_id).unlink()
    expect(panel.indicator).to_have_text("Audit log removed")
    expect(panel.node.get_by_role("alert").first).to_contain_text("audit log was removed")
    expect(panel.badge).not_to_have_text("Verified")


def test_searching(panel, sandbox_home):
    page, net = panel.page, {"host": "data.test", "port": 8443, "verdict": "allowed", "rule": "data.test:*"}
    records = [
        ("exec", {"argv": ["sh", "-c", "echo it's here"], "path": "/bin/sh"}),
        file("my notes.txt", "rename", to="old\nnotes.txt"),
        file("big.bin", "write", bytes=2560),
        file(".git/config", "write", "denied"),
        ("net", net | {"op": "connect", "state": "closed", "sent": 10, "received": 20_000}),
        ("net", net | {"op": "connect", "host": "::1", "error": "refused"}),
        ("net", net | {"op": "request", "method": "GET", "path": "/a?b", "status": 200}),
        ("limit", {"limit": "cell_timeout", "action": "interrupted"}),
        ("output", {"withheld": "text/html"}),
    ]
    with writing(sandbox_home) as (kernel_id, log):
        add_cell(log, 1, (file(f"out/{n}.txt") for n in range(5000)))
        add_cell(log, 2, records)
    execute(page, "sandbox:show")
    panel.pick_log(kernel_id)
    box = panel.node.get_by_role("searchbox", name="Search the audit log")

    expect(panel.rows).to_have_count(len(records))
    shown = {row.get_attribute("data-seq"): " ".join(row.inner_text().split()) for row in panel.rows.all()}
    for seq, words in shown.items():
        box.fill(words)
        expect(panel.rows, words).to_have_count(1)
        expect(panel.rows, words).to_have_attribute("data-seq", seq)

    box.fill("")
    for key, pause in zip("create out/4242.", [120, 255, 260, 265, 270, 280, 300, 400] * 2, strict=True):
        box.press_sequentially(key)
        page.wait_for_timeout(pause)  # A person's pace, around the pause after which a search begins.
    expect(box).to_have_value("create out/4242.")
    expect(panel.rows).to_have_text(["createout/4242.txt"])
    panel.button("Back to the active notebook").click()


def test_marks_and_undo_in_a_notebook_that_saves_no_cell_ids(lab, panel):
    page, notes = panel.page, lab.project / "notes.txt"
    notes.write_text("old text")
    many = "for n in range(30): open(f'many-{n}', 'w').close()"
    making = "import pathlib as p; p.Path('results').mkdir(); p.Path('results/r.txt').write_text('r')\n"
    making += "p.Path('notes.txt').write_text('new text')"
    notebook = turn_to(page, write(lab, ["open('first.txt', 'w').close()", many, making], minor=4))
    for index in range(3):
        notebook.run(index)
    assert "id" not in notebook.save().cells[0]
    page.evaluate(f"{Notebook.PANEL}.dispose()")
    notebook = turn_to(page, notebook.path)
    marks = page.locator(f"{IN_FRONT} .jp-Sandbox-mark")
    expect(marks).to_have_text(["1 file", "30 files", "3 files"])

    page.evaluate("jupyterapp.shell.collapseRight()")
    marks.first.get_by_role("button").click()
    expect(panel.details).to_contain_text("first.txt")
    expect(panel.rows.filter(has_text="first.txt").first).to_be_in_viewport(ratio=1)
    for key in ("ArrowUp", "Enter"):
        panel.tree.press(key)
    expect(notebook.cell(1)).to_have_class(re.compile("jp-mod-active"))
    has_focus(panel)
    marks.last.get_by_role("button").click()

    for path in ("results/r.txt", "notes.txt"):
        notebook.command("docmanager:open", path=path)
    notebook.command("filebrowser:go-to-path", path="results")
    editor = page.locator(".jp-FileEditor:visible .cm-content")
    expect(editor).to_have_text("new text")
    eventually((lab.project / "results/.ipynb_checkpoints/r-checkpoint.txt").exists)
    panel.button("Review or undo changes").press("Enter")
    expect(panel.dialog).to_contain_text(notebook.path.name)
    panel.answer("Undo")
    expect(page.get_by_text("Took back 3 changes.")).to_be_visible()
    assert not (lab.project / "results").exists()
    expect(editor).to_have_text("old text")
    expect(page.get_by_role("tab", name="r.txt")).to_have_count(0)
    expect(page.locator(".jp-DirListing-item", has_text="first.txt")).to_be_visible()
    expect(panel.dialog).to_have_count(0)

    turn_to(page, notebook.path)
    expect(marks).to_have_text(["1 file", "30 files", "3 files undone"])
    page.wait_for_function("jupyterapp.commands.isEnabled('sandbox:redo')")
    panel.button("Redo the file changes").press("Enter")
    expect(marks.last).to_have_text("3 files")
    expect(panel.button("Redo the file changes")).to_have_count(0)
    assert notes.read_text() == "new text"
    has_focus(panel)
    panel.button("Close the details").press("Enter")
    expect(panel.tree).to_be_focused()
    for name in ("Show all audit logs", "Back to the active notebook"):
        panel.button(name).press("Enter")
        expect(panel.button(name)).to_have_count(0)
        has_focus(panel)


def test_a_busy_page_leaves_the_focus_where_the_person_has_moved_it(lab, panel):
    page = panel.page
    editor = turn_to(page, write(lab, ["1"])).cell(0).get_by_role("textbox")
    page.evaluate(
        """() => {
            const [held, request] = [[], requestIdleCallback];
            window.requestIdleCallback = callback => held.push(callback);
            window.becomeIdle = () => {
                window.requestIdleCallback = request;
                held.forEach(callback => request(callback));
                return new Promise(resolve => request(() => resolve()));
            };
        }"""
    )
    try:
        panel.open()
        editor.click()
    finally:
        page.evaluate("becomeIdle()")
    expect(editor).to_be_focused()
    panel.open()
    has_focus(panel)


def test_hosts_and_time_limits(lab, panel):
    page = panel.page
    lab.configure(allow_hosts=["host.internal", "host.internal:51789", "other.test"], task_timeout="4s")
    fetch = "import socket; socket.create_connection(('db.test:5432'.split(':')[0], 5432))"
    notebook = turn_to(page, write(lab, [fetch, "import time; time.sleep(600)"]))
    hosts, box = panel.open().fact("Hosts").locator(".jp-Sandbox-chip"), panel.dialog.get_by_role("textbox")

    panel.button("Revoke host.internal").first.dblclick()
    expect(hosts).to_have_text(["host.internal:51789", "other.test"])
    panel.button("Revoke other.test").press("Enter")
    expect(hosts).to_have_text(["host.internal:51789"])
    has_focus(panel)

    notebook.run(0)
    expect(panel.button("Blocked. Allow db.test").first).to_be_visible()
    panel.tree.press("Home")
    panel.tree.press("ArrowDown")
    panel.button("Allow…").press("Enter")
    expect(box).to_have_value("db.test:5432")
    box.fill("localhost:51789")
    expect(panel.dialog.get_by_role("alert")).to_contain_text("use host.internal:51789")
    box.fill("*.com")
    box.press("Enter")
    expect(panel.dialog.get_by_role("alert")).to_contain_text("public suffix")
    expect(box).to_have_value("*.com")
    box.fill("db.test")
    box.press("Enter")
    expect(hosts).to_have_text(["host.internal:51789", "db.test"])
    has_focus(panel)

    expect(notebook.run(1)).to_contain_text("TaskTimeout")
    expect(panel.fact("Task")).to_have_text("None left")


def test_a_restart_that_fails_and_a_sandbox_that_expires(lab, panel):
    page = panel.page
    notebook = turn_to(page, write(lab, ["6 * 7"]))
    banner = page.locator(f"{IN_FRONT} .jp-Sandbox-banner")
    lab.configure(cell_timout="5m")
    execute(page, "notebook:restart-kernel")
    panel.answer("Restart")
    expect(panel.dialog).to_contain_text(re.compile("Error Starting Kernel.*cell_timout"))
    panel.answer("Close")
    expect(panel.indicator).to_have_text("Sandbox cannot start")
    expect(notebook.run(0)).to_contain_text(re.compile("SandboxError.*cell_timout"))

    lab.configure(lifetime="30s")
    page.evaluate(
        """() => {
            window.notices = new Set();
            setInterval(() => notices.add(document.querySelector('.jp-Sandbox-banner')?.textContent), 50);
        }"""
    )
    banner.get_by_role("button", name="Restart").press("Enter")
    expect(panel.indicator).to_have_text("Sandboxed")
    expect(banner).to_have_count(0)
    page.wait_for_function(f"{FOCUS}.closest('.jp-NotebookPanel') !== null")
    panel.open()
    expect(banner).to_contain_text("reached its lifetime")
    assert any("left of this sandbox" in str(each) for each in page.evaluate("[...notices]"))

    lab.configure()
    panel.button("Restart").click()
    expect(panel.indicator).to_have_text("Sandboxed")
    expect(Notebook(page, notebook.path).run(0)).to_contain_text("42")


def test_notebook_7_in_a_narrow_window(lab, page, sandbox_home):
    here, there = write(lab, ["1", "open('seven.txt', 'w').close()"]), write(lab, ["1", "pass"])
    page.set_viewport_size({"width": 1100, "height": 700})
    page.goto(f"{lab.url}notebooks/{here.name}?token={lab.token}")
    page.wait_for_function("window.jupyterapp !== undefined")
    notebook, panel = Notebook(page, here), Panel(page)
    notebook.run(1)
    panel.open()
    for width in (1100, 800, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        for part in (panel.node, panel.button("Export the audit log"), panel.tree):
            expect(part).to_be_in_viewport(ratio=0.99)

    notebook.select(0)
    panel.pick_log(notebook.kernel_id)
    panel.heading(1).click()
    panel.button("Go to cell").click()
    expect(notebook.cell(1)).to_have_class(re.compile("jp-mod-active"))
    expect(notebook.cell(1)).to_be_in_viewport()
    assert len(page.context.pages) == 1
    panel.button("Review or undo changes").click()
    panel.answer("Undo")
    expect(notebook.cell(1).locator(".jp-Sandbox-mark")).to_have_text("1 file undone")

    with writing(sandbox_home, notebook=str(there)) as (kernel_id, log):
        log.append("cell", {"event": "start", "kind": "execute", "code": "pass"}, cell=1)  # As by papermill.
    panel.pick_log(kernel_id)
    panel.heading(1).click()
    with page.context.expect_page() as opened:
        panel.button("Go to cell").click()
    expect(opened.value.locator(".jp-Cell.jp-mod-active .cm-content")).to_have_text("pass")
    expect(notebook.cell(1)).to_be_in_viewport()
    Notebook(opened.value, there)  # Jupyter's server cannot exit while a request for a kernel is under way.
