"""The panel shows what `persist` keeps, and clears it."""

from playwright.sync_api import expect

from .panel import Panel


def test_the_panel_shows_the_size_and_clears_it(lab, page):
    lab.configure(persist=True)
    path = "import pathlib; path = pathlib.Path.home() / 'model'"
    notebook = lab.create(page, [f"{path}; path.write_bytes(bytes(3 << 20))", f"{path}; path.exists()"])
    panel = Panel(page).open()
    expect(panel.fact("Kept")).to_contain_text("home 0")
    notebook.run(0)
    expect(panel.fact("Kept")).to_contain_text("home 3")
    panel.button("Clear what this project keeps").click()
    panel.answer("Clear and Restart")
    expect(panel.fact("Kept")).to_contain_text("home 0")
    expect(notebook.run(1)).to_contain_text("False")
