"""The question about an unlisted host, in JupyterLab and in Notebook 7."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser.lab import Lab, Notebook
from tests.contract.test_asking import CONNECT
from tests.gates.network.servers import Server, echo

IMITATION = """
from IPython.display import HTML
HTML('''<div class="jp-Sandbox-prompt" style="position: fixed; top: 0; z-index: 9999">
<div role="group" aria-label="Connection request">imitation</div></div>''')
"""


@pytest.fixture(scope="module")
def lab(sandbox_home, tmp_path_factory):
    arguments = ["--ServerApp.base_url=/user/ada/", "--JupyterNotebookApp.expose_app_in_browser=True"]
    lab = Lab(tmp_path_factory.mktemp("lab"), arguments=arguments)
    yield lab
    lab.stop()


@pytest.fixture
def servers():
    servers = [Server(echo), Server(echo)]
    yield servers
    for server in servers:
        server.close()


def start(notebook, index):
    notebook.select(index)
    notebook.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")


def test_each_answer_lets_the_cell_go_on(lab, page, servers):
    one, two = (server.port for server in servers)
    lab.configure(unlisted_hosts="ask")
    cells = [f"{CONNECT}print(connect({one}), connect({one}))", f"{CONNECT}print(connect({two}))", IMITATION]
    notebook = lab.create(page, cells)
    prompt = page.get_by_role("group", name="Connection request")

    def press(label):
        prompt.get_by_role("button", name=label, exact=True, disabled=False).click()

    expect(notebook.run(2)).to_contain_text("imitation")
    assert (prompt.count(), page.locator(".jp-Sandbox-prompt").count()) == (0, 0)

    start(notebook, 0)
    expect(prompt).to_contain_text(f"Cell 2 wants to connect to host.internal:{one}")
    prompt.get_by_role("button", name="Allow for this kernel", disabled=False).dispatch_event("click")
    box, cells_box = prompt.bounding_box(), page.locator(".jp-Notebook").bounding_box()
    assert box["y"] + box["height"] <= cells_box["y"] + 1 and servers[0].connections == 0
    press("Allow once")
    press("Deny")
    expect(notebook.output(0)).to_contain_text("hello ConnectionRefusedError")
    expect(prompt).to_have_count(0)

    # The first cell of a restarted kernel asks too.
    page.evaluate(f"{notebook.PANEL}.sessionContext.restartKernel()")
    start(notebook, 0)
    press("Allow for this kernel")
    expect(notebook.output(0)).to_contain_text("hello hello")
    assert "allow_hosts" not in lab.policy.read_text()

    notebook.save()
    page.goto(f"{lab.url}notebooks/{notebook.path.name}?token={lab.token}")
    page.wait_for_function("window.jupyterapp !== undefined")
    notebook = Notebook(page, notebook.path)
    start(notebook, 1)
    expect(prompt).to_contain_text(f"host.internal:{two}")
    press("Always allow")
    expect(notebook.output(1)).to_contain_text("hello")
    expect(page.get_by_text("Saved in")).to_be_attached()
    assert json.dumps(f"host.internal:{two}") in lab.policy.read_text()
