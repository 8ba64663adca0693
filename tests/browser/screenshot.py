"""Makes docs/panel.png. Run it with ``pytest tests/browser/screenshot.py``; no test run collects it."""

from playwright.sync_api import expect

from tests.browser.lab import WAIT
from tests.browser.panel import Panel
from tests.browser.test_checkpoints import REWIND, await_automatic
from tests.kernels import ROOT

CELLS = [
    """import pandas as pd

sales = pd.read_csv("sales.csv")
for region, rows in sales.groupby("region"):
    rows.to_csv(f"{region}.csv", index=False)
sales.groupby("region").sum()""",
    """import urllib.request

try:
    urllib.request.urlopen("https://uploads.example.com", data=sales.to_csv().encode())
except OSError as error:
    print(error)""",
    "sales = sales.head(0)\n!rm sales.csv",
]


def test_screenshot(lab, browser, sandbox_home):
    context = browser.new_context(viewport={"width": 1200, "height": 800}, device_scale_factor=1.5)
    context.set_default_timeout(WAIT * 1000)
    page = context.new_page()
    (lab.project / "sales.csv").write_text("region,units,revenue\nnorth,12,340\nsouth,7,215\nnorth,3,90\n")
    lab.configure(allow_hosts=["data.example.org"], memory="2GiB")
    notebook, panel = lab.create(page, CELLS), Panel(page).open()
    page.evaluate(f"{notebook.PANEL}.context.rename('analysis.ipynb')")
    notebook.command("application:toggle-left-area")
    page.evaluate("jupyterapp.shell._hsplitPanel.setRelativeSizes([0, 0.68, 0.32])")
    for index in range(len(CELLS)):
        notebook.run(index)
        await_automatic(page, notebook, sandbox_home, index + 1)
    notebook.cell(2).get_by_role("button", name=REWIND, exact=True).click()
    panel.answer("Rewind")
    expect(notebook.cell(2)).to_contain_text("Taken back")
    notebook.command("docmanager:save-all")
    expect(panel.button("Blocked. Allow uploads.example.com")).to_be_visible()
    expect(panel.badge).to_have_text("Verified")
    page.evaluate(f"{notebook.PANEL}.content.scrollToItem(0, 'start')")
    page.mouse.move(0, 0)
    page.screenshot(path=ROOT / "docs/panel.png")
    context.close()
