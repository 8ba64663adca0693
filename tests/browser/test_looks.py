"""What people use still looks right, and still works."""

from playwright.sync_api import expect

TABLES = """
import pandas as pd
frame = pd.DataFrame({"n": [1, 2, 4], "path": [r"C:\\Users\\me", "<b>", "$5"]})
display(frame, frame.style.highlight_max("n", color="rgb(255, 255, 0)").set_caption("Styled"))
"""
PLOTS = """
import matplotlib.pyplot as plt, seaborn
from matplotlib_inline.backend_inline import set_matplotlib_formats
for kind in "png", "svg":
    plt.figure(figsize=(4, 2)); set_matplotlib_formats(kind)
    seaborn.heatmap([[1, 2], [3, 4]], annot=True).set_title(r"$\\alpha$ " + kind); plt.show()
"""
TEXT = r'''
from IPython.display import Latex, Markdown
display(Latex(r"$$\int_0^\infty e^{-x^2}dx = \frac{\sqrt\pi}{2} \quad \begin{pmatrix}a\\b\end{pmatrix}$$"))
display(Markdown("Plain **bold** $x_1^2$\n\n```python\nimport this\n```"))
display(Markdown("""## Rich <u>text</u>
- $a_1 <b_1$ and [a link](https://example.org/?a&b)

| x | y |
|---|---|
| 1 | `2` |"""))
'''
ESTIMATOR = """
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
make_pipeline(StandardScaler(), Ridge(alpha=3))
"""
DATASET = """
import xarray
xarray.Dataset({"heat": ("x", [1.5, 2.5], {"units": "kelvin"})}, coords={"x": [10, 20]})
"""
PROGRESS = """
from tqdm.notebook import tqdm
for _ in tqdm(range(3), desc="Steps"): pass
"""
WIDGETS = """
import ipywidgets as w
@w.interact(n=(0, 10), word=["a", "b"], text="x")
def show(n=2, word="a", text="x"): display(pd.DataFrame({"value": [f"{word * n}|{text}"]}))
slider, box = w.IntSlider(description=r"$\\beta$"), w.IntText()
link = w.jslink((slider, "value"), (box, "value"))
button = w.Button(description="Press", icon="check", style={"button_color": "lightgreen"})
button.on_click(lambda _: setattr(slider, "value", 42))
w.Tab([w.HBox([button, slider, box], layout={"border": "1px solid gray"})], titles=["Controls"])
"""


def test_tables_plots_and_text(lab, page):
    notebook = lab.create(page, [TABLES, PLOTS, TEXT])

    tables = notebook.run(0)
    expect(tables.locator("table.dataframe td").nth(1)).to_have_text(r"C:\Users\me")
    expect(tables.locator("table").nth(1).locator("td", has_text="4")).to_have_css(
        "background-color", "rgb(255, 255, 0)"
    )

    pictures = notebook.run(1).locator("img")
    expect(pictures).to_have_count(2)
    for picture in pictures.all():
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 200

    text = notebook.run(2)
    expect(text.locator("mjx-container")).to_have_count(3)
    expect(text.locator("mjx-merror")).to_have_count(0)
    expect(text.locator("pre code span").first).to_have_text("import")  # Highlighted by Lab itself.
    expect(text.locator("h2 u")).to_have_text("text")
    expect(text.locator("td code")).to_have_text("2")
    expect(text.get_by_role("link", name="a link")).to_have_attribute("href", "https://example.org/?a&b")
    expect(page.get_by_text("[sandbox] Withheld")).to_have_count(0)


def test_estimators_and_datasets_unfold(lab, page):
    notebook = lab.create(page, [ESTIMATOR, DATASET])

    estimator = notebook.run(0)
    expect(estimator.get_by_text("Pipeline(steps=").first).to_be_hidden()  # The fallback for no styles.
    alpha = estimator.locator("summary", has_text="Parameters").last
    assert not alpha.evaluate("e => e.checkVisibility()")
    estimator.locator("label", has_text="Ridge").click()
    expect(alpha).to_be_visible()

    dataset = notebook.run(1)
    expect(dataset.get_by_text("kelvin")).to_be_hidden()
    dataset.locator("li li", has_text="heat").get_by_title("Show/Hide attributes").click()
    expect(dataset.get_by_text("kelvin")).to_be_visible()
    expect(dataset).not_to_contain_text("Withheld")


def test_widgets_answer_and_survive_a_reload(lab, page):
    notebook = lab.create(page, ["import pandas as pd", PROGRESS, WIDGETS])
    notebook.run(0)
    expect(notebook.run(1)).to_contain_text("3/3")

    controls = notebook.run(2)
    controls.locator("select").select_option("b")
    controls.locator(".widget-text input[type=text]").fill("y & z")
    expect(controls.locator("td")).to_have_text("bb|y & z")
    button = controls.get_by_role("button", name="Press")
    expect(button).to_have_css("background-color", "rgb(144, 238, 144)")
    button.click()
    expect(controls.locator("input[type=number]")).to_have_value("42")
    expect(page.get_by_text("[sandbox] Withheld")).to_have_count(0)

    notebook.save()
    controls = lab.open(page, notebook.path.name).output(2)
    expect(controls.locator("td")).to_have_text("bb|y & z")
    controls.locator("select").select_option("a")
    expect(controls.locator("td")).to_have_text("aa|y & z")
