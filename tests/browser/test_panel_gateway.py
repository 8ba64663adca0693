"""The panel of a JupyterLab whose kernels run behind a real Kernel Gateway."""

import os
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.lab import PLAIN, WAIT, Lab
from tests.browser.panel import Panel
from tests.kernels import eventually


@pytest.fixture(scope="module")
def gateway(sandbox_home, tmp_path_factory):
    """Its host and port, and its token."""
    log, token = tmp_path_factory.mktemp("gateway") / "log", os.urandom(16).hex()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "kernel_gateway", "--ip=127.0.0.1", f"--port={port}", "--port_retries=0"]
    with log.open("w") as file:
        process = subprocess.Popen(
            [*command, "--JupyterWebsocketPersonality.list_kernels=True"],
            cwd=tmp_path_factory.mktemp("remote-project"),
            env=os.environ | {"KG_AUTH_TOKEN": token},
            stdout=file,
            stderr=file,
        )
    try:
        eventually(lambda: "is available at" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield f"127.0.0.1:{port}", token
    finally:
        process.terminate()
        process.wait(WAIT)


@pytest.fixture(scope="module")
def lab(gateway, tmp_path_factory):
    environment = {"JUPYTER_GATEWAY_AUTH_TOKEN": gateway[1]}
    lab = Lab(tmp_path_factory.mktemp("lab"), environment, [f"--gateway-url=http://{gateway[0]}"])
    yield lab
    lab.stop()


def test_it_says_where_the_files_and_the_log_are(lab, page, gateway):
    notebook, panel = lab.create(page, ["1"]), Panel(page)
    expect(panel.indicator).to_have_text("Remote sandbox")
    panel.open()
    expect(panel.node).to_contain_text(f"the gateway at {gateway[0]}")
    expect(panel.node).to_contain_text("files and the audit log are on that machine")
    expect(panel.node).to_contain_text(f"jupyter sandbox audit show {notebook.kernel_id[:8]}")

    page.evaluate(f"{notebook.PANEL}.sessionContext.changeKernel({{name: '{PLAIN}'}}).then(() => null)")
    expect(panel.node).to_contain_text("does not list it as sandboxed")  # The indicator may have no room.
