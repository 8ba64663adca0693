"""Checkpoints and rewind, as a person at a notebook uses them."""

import re

import nbformat
from playwright.sync_api import expect

from kernel_provisioner.control import checkpoints, sandboxes

from .lab import IN_FRONT, SANDBOXED, Notebook
from .panel import Panel

REWIND = "Rewind to before this cell"
SLIDER = """import ipywidgets
rows = [1, 2, 3]
open('rows.txt', 'w').write('kept')
early = ipywidgets.IntSlider(value=3, description='early')
early"""
DAMAGE = """import os
rows = None
early.value = 9
os.remove('rows.txt')
open('notes.txt', 'w').write('overwritten')
late = ipywidgets.IntSlider(value=5, description='late')
late"""
HOARD = "open('partial.txt', 'w').close()\nhoard = [bytearray(b'x') * 2**24 for _ in range(64)]"


def take(panel, label):
    panel.button("Take a checkpoint").click()
    panel.dialog.get_by_label("Label").fill(label)
    panel.answer("Take")


def await_automatic(page, notebook, state, cell):
    """A busy machine may leave an automatic checkpoint out, and then the same kind is asked for."""
    kernel_id = notebook.kernel_id
    while not any(each.cell == cell for each in checkpoints.index(state, kernel_id).checkpoints):
        if (sandbox := sandboxes.get(kernel_id)).status.checkpoints_note:
            checkpoints.take(sandbox, automatic=True)
        page.wait_for_timeout(200)


def test_a_rewind_gives_back_variables_files_and_widgets_and_can_be_taken_back(lab, page, sandbox_home):
    rows, notes = lab.project / "rows.txt", lab.project / "notes.txt"
    notes.write_text("my notes")
    notebook = lab.create(page, [SLIDER, DAMAGE, "print(rows, early.value)", "late"])
    panel, banner = Panel(page).open(), page.locator(f"{IN_FRONT} .jp-Sandbox-banner")
    listed = panel.node.get_by_role("region", name="Checkpoints")
    early = notebook.run(0).locator(".widget-readout")
    await_automatic(page, notebook, sandbox_home, 1)
    late = notebook.run(1).locator(".widget-readout")
    expect(early).to_have_text("9")
    expect(late).to_have_text("5")
    notebook.command("docmanager:open", path="notes.txt", options={"mode": "split-bottom"})
    editor = page.locator(".jp-FileEditor .cm-content")
    expect(editor).to_have_text("overwritten")

    notebook.cell(0).locator(".jp-InputPrompt").click(position={"x": 50, "y": 30})
    notebook.cell(0).get_by_role("button", name="Cannot rewind to before this cell").click()
    expect(panel.dialog).to_contain_text("first cell")
    panel.answer("Close")
    notebook.cell(1).get_by_role("button", name=REWIND, exact=True).click()
    expect(panel.dialog).to_contain_text("This takes back 1 cell")
    panel.answer("Rewind")
    expect(banner).to_contain_text("1 cell is taken back")
    assert (rows.read_text(), notes.read_text()) == ("kept", "my notes")
    expect(editor).to_have_text("my notes")
    expect(page.locator(".jp-DirListing-item", has_text="rows.txt")).to_be_visible()
    expect(notebook.cell(1).locator(".jp-Sandbox-mark")).to_have_text("Taken back, 2 files undone")
    expect(early).to_have_text("3")
    expect(late).to_have_count(0)
    emptied = notebook.output(1).locator(".jp-OutputArea-output")
    assert "closed this widget" in emptied.evaluate("node => getComputedStyle(node, '::after').content")
    expect(panel.tree).to_contain_text("Rewound to after cell 1")
    expect(panel.tree).not_to_contain_text("Between cells")
    expect(panel.button("Redo the file changes")).to_have_count(0)
    assert not page.evaluate("jupyterapp.commands.isEnabled('sandbox:redo')")

    banner.get_by_role("button", name="Take Back").click()
    expect(notebook.cell(1).locator(".jp-Sandbox-mark")).to_have_text("2 files")
    expect(banner).to_have_count(0)
    expect(early).to_have_text("9")
    expect(editor).to_have_text("overwritten")
    assert not rows.exists()
    notebook.cell(3).locator(".jp-InputPrompt").click()
    expect(notebook.run(3).locator(".widget-readout")).to_have_text("5")

    # A conflict stops the rewind, here from the context menu.
    notes.write_text("edited meanwhile")
    notebook.cell(1).locator(".jp-InputPrompt").click(button="right", position={"x": 50, "y": 30})
    page.get_by_role("menuitem", name="Rewind to Before This Cell").click()
    expect(panel.dialog).to_contain_text("This takes back 2 cells")
    panel.answer("Rewind")
    expect(panel.dialog.filter(has_text="Rewind Anyway?")).to_contain_text("notes.txt")
    assert notes.read_text() == "edited meanwhile" and not rows.exists()
    panel.answer("Rewind Anyway")
    expect(banner).to_contain_text("2 cells are taken back")
    assert notes.read_text() == "my notes"
    expect(early).to_have_text("3")
    early.fill("7")
    early.press("Enter")
    expect(notebook.run(2)).to_contain_text("[1, 2, 3] 7")
    expect(banner).to_have_count(0)
    expect(listed.get_by_role("button", name="Take Back…")).to_be_visible()

    # The panel's own list.
    take(panel, "<b>tuned</b>")
    listed.get_by_role("button", name="Checkpoints").click()
    expect(listed.get_by_role("listitem").first).to_contain_text("<b>tuned</b> after cell 4")
    notebook.run(1)
    panel.button("Rewind to <b>tuned</b>").click()
    panel.answer("Rewind")
    expect(early).to_have_text("7")
    expect(banner).to_contain_text("taken back")
    panel.button("Remove the checkpoint <b>tuned</b>").click()
    panel.answer("Remove")
    expect(listed).not_to_contain_text("tuned")
    panel.node.get_by_role("searchbox").fill("rewound forced")
    expect(panel.rows).to_have_text([re.compile("rewind.*to after cell 1, forced.*2 changes")])

    checkpoints.pause(sandboxes.get(notebook.kernel_id))
    expect(panel.indicator).to_have_text("Sandbox paused")
    panel.node.get_by_role("searchbox").fill("")
    expect(panel.tree).to_contain_text("Sandbox paused")
    banner.get_by_role("button", name="Resume").click()
    expect(panel.indicator).to_have_text("Sandboxed")
    expect(notebook.run(2)).to_contain_text("[1, 2, 3] 7")


def test_notebook_7_offers_the_last_checkpoint_after_an_out_of_memory_kill(lab, page, sandbox_home):
    lab.configure(memory="500MiB")
    cells = [nbformat.v4.new_code_cell(each) for each in (SLIDER, HOARD, "print(rows); early")]
    metadata = {"kernelspec": {"name": SANDBOXED, "display_name": "Sandboxed Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), lab.project / "hoard.ipynb")
    page.goto(f"{lab.url}notebooks/hoard.ipynb?token={lab.token}")
    page.wait_for_function("window.jupyterapp !== undefined")
    notebook, panel, banner = Notebook(page, None), Panel(page), page.locator(".jp-Sandbox-banner")
    notebook.run(0)
    await_automatic(page, notebook, sandbox_home, 1)
    expect(notebook.run(1)).to_contain_text("SandboxOutOfMemory")
    expect(panel.dialog).to_contain_text("Kernel Restarting")
    panel.dialog.get_by_role("button").last.click()
    expect(banner).to_contain_text("ran out of memory")
    assert (lab.project / "partial.txt").exists()
    banner.get_by_role("button", name="Rewind to the last checkpoint").click()
    expect(banner).to_contain_text("1 cell is taken back")
    assert not (lab.project / "partial.txt").exists()
    output = notebook.run(2)
    expect(output).to_contain_text("[1, 2, 3]")
    expect(output.locator(".widget-readout")).to_have_text("3")

    # A button in a Markdown cell can execute a command with any arguments, so each command only asks.
    notebook.select(1)
    for name, title in [
        ("take-back", "Take the Rewind Back?"),
        ("rewind", "Rewind to"),
        ("checkpoint", "Take a"),
    ]:
        page.evaluate("name => void jupyterapp.commands.execute(name, {force: true})", f"sandbox:{name}")
        expect(panel.dialog).to_contain_text(title)
        panel.answer("Cancel")
        expect(panel.dialog).to_have_count(0)
    assert not (lab.project / "partial.txt").exists()
