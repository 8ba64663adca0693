"""The panel of a JupyterLab whose kernels run behind a real Kernel Gateway, in a folder of its own."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.lab import PLAIN, Lab
from tests.browser.panel import Panel
from tests.browser.test_asking import start
from tests.browser.test_checkpoints import REWIND, await_automatic
from tests.contract.test_asking import CONNECT
from tests.deploy.gateway import GATEWAY, Gateway
from tests.gates.network.servers import Server, echo
from tests.kernels import ISOLATION

SETTINGS = f'isolation = "{ISOLATION}"\npool_size = 0\npreload = "off"\n'
UNLOCKED = [
    *GATEWAY[:-1],
    "--api=kernel_provisioner.server",
    "--JupyterWebsocketPersonality.list_kernels=True",
]


@pytest.fixture(scope="module")
def gateway(sandbox_home, tmp_path_factory):
    policy = tmp_path_factory.mktemp("settings") / "sandbox.toml"
    environ = {"JUPYTER_SANDBOX_POLICY": str(policy)}
    with Gateway(tmp_path_factory.mktemp("remote"), UNLOCKED, environ=environ, base="far/") as gateway:
        gateway.policy = policy
        yield gateway


@pytest.fixture(scope="module")
def lab(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    environment = {"JUPYTER_GATEWAY_AUTH_TOKEN": gateway.token, "JUPYTER_SANDBOX_HOME": str(folder / "state")}
    lab = Lab(folder, environment, [f"--gateway-url={gateway.url}"])
    yield lab
    lab.stop()


@pytest.fixture
def server():
    server = Server(echo)
    yield server
    server.close()


def test_the_panel_shows_and_controls_a_remote_sandbox(lab, page, gateway, server, sandbox_home):
    gateway.policy.write_text(SETTINGS + 'unlisted_hosts = "ask"\nlifetime = "2h"\n')
    (notes := gateway.project / "notes.txt").write_text("mine\n")
    cells = [f"{CONNECT}x = 1; print(connect({server.port}))", "x = 2; open('notes.txt', 'w').write('lost')"]
    notebook, panel = lab.create(page, [*cells, "print(x)"]), Panel(page)
    expect(panel.indicator).to_have_text("Remote sandbox")
    panel.open()
    expect(panel.fact("Gateway")).to_have_text(gateway.place)
    expect(panel.fact("Project")).to_have_text(str(gateway.project))

    start(notebook, 0)
    prompt = page.get_by_role("group", name="Connection request")
    expect(prompt).to_contain_text(f"host.internal:{server.port}, on the gateway")
    prompt.get_by_role("button", name="Allow once", disabled=False).click()
    expect(notebook.output(0)).to_contain_text("hello")
    await_automatic(page, notebook, sandbox_home, 1)

    panel.button("Allow a host").click()
    panel.dialog.get_by_label("Host").fill("data.invalid")
    panel.answer("Always Allow")
    expect(panel.fact("Hosts")).to_contain_text("data.invalid")
    assert "data.invalid" in gateway.policy.read_text() and "data.invalid" not in lab.policy.read_text()
    panel.button("Give the sandbox more time").click()
    panel.answer("Add")
    expect(panel.fact("Lifetime")).to_contain_text(re.compile("^2 h 5"))

    notebook.run(1)
    notebook.cell(1).locator(".jp-Sandbox-mark button").click()
    panel.button("Review or undo changes").click()
    expect(panel.dialog).to_contain_text("+lost")
    panel.answer("Undo")
    expect(notebook.cell(1).locator(".jp-Sandbox-mark")).to_have_text("1 file undone")
    assert notes.read_text() == "mine\n"
    page.evaluate("void jupyterapp.commands.execute('sandbox:redo')")
    panel.answer("Redo")
    expect(notebook.cell(1).locator(".jp-Sandbox-mark")).to_have_text("1 file")

    notebook.cell(1).get_by_role("button", name=REWIND, exact=True).click()
    panel.answer("Rewind")
    expect(notebook.cell(1)).to_contain_text("Taken back")
    expect(notebook.run(2)).to_have_text("1")
    assert notes.read_text() == "mine\n"
    page.evaluate("void jupyterapp.commands.execute('sandbox:take-back')")
    panel.answer("Take Back")
    expect(notebook.cell(1).locator(".jp-Sandbox-mark")).to_have_text("1 file")
    expect(notebook.run(2)).to_have_text("2")
    assert notes.read_text() == "lost"
    notes.write_text("mine\n")
    expect(panel.badge).to_have_text("Verified")
    assert gateway.token not in page.content()

    gateway.policy.write_text(SETTINGS + 'project_mode = "staged"\n')
    ended = notebook.kernel_id
    page.evaluate(
        f"{notebook.PANEL}.sessionContext.changeKernel({{name: 'sandboxed-python'}}).then(() => null)"
    )
    notebook.run(1)
    panel.button("Review…").click()
    expect(panel.dialog).to_contain_text("+lost")
    assert notes.read_text() == "mine\n"
    panel.answer("Apply")
    expect(panel.node).to_contain_text("No staged changes")
    assert notes.read_text() == "lost"

    page.evaluate(f"{notebook.PANEL}.sessionContext.changeKernel({{name: '{PLAIN}'}}).then(() => null)")
    expect(panel.node).to_contain_text("does not list it as sandboxed")  # The indicator may have no room.
    panel.pick_log(ended)
    expect(panel.node.locator(".jp-Sandbox-name")).to_have_text(notebook.path.name)
    expect(panel.tree).to_contain_text("Rewound to after cell 1")

    lab.end_kernels(page.context.request)
    gateway.stop()
    expect(panel.node).to_contain_text(f"The gateway at {gateway.place} refuses the connection")
