"""A connection to an unlisted host waits for ``on_ask``, and a refusal at localhost gets its note."""

import json
import shutil
from pathlib import Path

import pytest

from kernel_provisioner import HostRequest, Sandbox
from tests.gates.network.servers import Server, echo
from tests.kernels import PATIENCE

CONNECT = """
import socket
def connect(port):
    try:
        with socket.create_connection(("host.internal", port)) as connection:
            connection.sendall(b"hello")
            return connection.recv(5).decode()
    except OSError as error:
        return type(error).__name__
"""


@pytest.fixture
def server():
    server = Server(echo)
    yield server
    server.close()


def test_each_answer_takes_effect_in_the_cell_that_asked(sandbox_home, server, tmp_path, monkeypatch):
    # The suite's settings choose the backend, and a size whose snapshot the other tests share.
    settings = Path(shutil.copy(Path.home() / ".jupyter/sandbox.toml", tmp_path))
    monkeypatch.setenv("JUPYTER_SANDBOX_POLICY", str(settings))
    asked, answers = [], [True, False, "nonsense", "always"]

    def on_ask(request):
        asked.append((request, server.connections))
        return answers.pop(0)

    with Sandbox(cell_timeout=PATIENCE, unlisted_hosts="ask", on_ask=on_ask) as box:
        box.run(CONNECT)
        first = box.run(f"[connect({server.port}) for _ in range(3)]")
        assert first.text == str(["hello", "ConnectionRefusedError", "ConnectionRefusedError"])
        request = HostRequest("host.internal", server.port, 2)
        assert [each for each, _ in asked] == [request] * 2 and asked[0][1] == 0
        assert "the answer was no" in first.stderr
        policy = [(each["action"], each.get("answer")) for each in first.events if each["type"] == "policy"]
        assert policy == [("ask", None), ("approve", "once"), ("ask", None), ("deny", "deny")]

        assert box.run(f"connect({server.port})").text == "'ConnectionRefusedError'"
        assert box.run(f"[connect({server.port}) for _ in range(2)]").text == str(["hello"] * 2)
        assert json.dumps(f"host.internal:{server.port}") in settings.read_text()

        # The agent sees a refusal beside the program, so the cell waits for lookups that follow it.
        code = (
            "socket.socket().connect_ex(('localhost', 5432))\n"
            + "socket.gethostbyname('host.internal')\n" * 2
        )
        assert "connect to host.internal:5432" in box.run(code).stderr
