"""What works in safe mode after one click by the user, and ipympl's canvas."""

import re

from playwright.sync_api import expect

from tests.browser.test_charts import PNG, saved_by

LINK = """
from IPython.display import FileLink
open("my results é.txt", "w").write("forty-two")
FileLink("my results é.txt")
"""
CANVAS = """
%matplotlib widget
import matplotlib.pyplot as plt
figure, axes = plt.subplots(num="<b>label</b>")
axes.set_facecolor("red")
"""
CENTRE = "c => [...c.getContext('2d').getImageData(c.width / 2, c.height / 2, 1, 1).data].join()"


def test_load_and_file_link(lab, page):
    (lab.project / "loaded.py").write_text("print('<b>loaded</b>')  # \u202e\n")
    notebook = lab.create(page, ["%load loaded.py", LINK, "get_ipython().set_next_input('below')"])

    output = notebook.run(0)
    expect(output.locator("pre")).to_contain_text("print('<b>loaded</b>')  # <U+202E>")
    assert notebook.source(0) == "%load loaded.py"
    output.get_by_role("button", name="Replace This Cell").click()
    expect(output).to_contain_text("was written")
    assert notebook.source(0) == "# %load loaded.py\nprint('<b>loaded</b>')  # \u202e\n"

    notebook.run(2).get_by_role("button", name="Add a Cell Below").click()
    assert notebook.source(3) == "below"

    link = notebook.run(1).get_by_role("link")
    expect(link).to_have_attribute("href", re.compile("/files/"))  # Lab has taken the link over.
    link.click()
    expect(page.locator(".jp-FileEditor")).to_contain_text("forty-two")


def test_ipympl_draws_zooms_and_downloads(lab, page):
    notebook = lab.create(page, [CANVAS, "axes.get_xlim()[0] > 0"])
    output = notebook.run(0)
    expect(output.locator(".jupyter-matplotlib-header")).to_have_text("<b>label</b>")
    picture, top = output.locator("canvas").first, output.locator("canvas").last
    page.wait_for_function(f"c => ({CENTRE})(c) === '255,0,0,255'", arg=picture.element_handle())

    top.hover()
    expect(output.locator(".jupyter-matplotlib-footer")).to_contain_text("0.")
    output.locator("button[title^=Zoom]").click()
    top.drag_to(top, source_position={"x": 200, "y": 150}, target_position={"x": 400, "y": 300})
    assert saved_by(page, output.get_by_title("Download plot"))[1] == PNG
    expect(notebook.run(1)).to_contain_text("True")
    expect(page.get_by_text("[sandbox]")).to_have_count(0)
