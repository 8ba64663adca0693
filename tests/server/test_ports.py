"""The routes for a kernel's ports."""

from types import SimpleNamespace

import pytest

from kernel_provisioner.protocol.control import HUB_VARIABLE, ON_A_HUB
from kernel_provisioner.server import ports
from tests.gates.ports.clients import is_listening
from tests.kernels import PATIENCE


@pytest.fixture(scope="module")
def kernel_id(server):
    usual = server.policy.read_text()
    server.policy.write_text(f"{usual}ports = [8000]\n")
    kernel_id = server.start_kernel("sandboxed-python")
    client = server.client(kernel_id)
    client.execute("import socket; a = socket.create_server(('', 8000))", reply=True, timeout=PATIENCE)
    server.policy.write_text(usual)
    yield kernel_id
    client.stop_channels()
    server.call("DELETE", f"/api/kernels/{kernel_id}")


def test_a_port_is_listed_without_its_address_and_opened_and_closed(server, kernel_id):
    url = server.post(f"kernels/{kernel_id}/forward", port=8000)["url"]
    assert ".localhost:" in url and is_listening(url, "127.0.0.1")
    listed = {"port": 8000, "command": "kernel", "open": True, "refusal": None}
    assert server.get(f"kernels/{kernel_id}/ports") == {"ports": [listed], "obstacle": None}
    server.post(f"kernels/{kernel_id}/unforward", port=8000)
    assert not is_listening(url, "127.0.0.1")


@pytest.mark.parametrize(("port", "status"), [(8001, 409), (0, 400), ("8000", 400)])
def test_a_wrong_port_is_refused(server, kernel_id, port, status):
    assert server.call("POST", f"kernels/{kernel_id}/forward", json={"port": port}).status_code == status


def test_a_browser_behind_a_proxy_is_refused(server, kernel_id):
    proxied = {"X-Forwarded-Host": "lab.invalid"}
    response = server.call("POST", f"kernels/{kernel_id}/forward", json={"port": 8000}, headers=proxied)
    assert response.status_code == 409 and "host name of its own" in response.text
    listed = server.call("GET", f"kernels/{kernel_id}/ports", headers=proxied).json()
    assert listed["obstacle"] == response.json()["message"] and not listed["ports"][0]["open"]


def obstacle(host):
    return ports.Forward.obstacle(SimpleNamespace(request=SimpleNamespace(host=host, headers={})))


def test_only_a_name_of_loopback_off_a_hub_will_do(monkeypatch):
    assert not any(map(obstacle, ["localhost:8888", "127.0.0.1", "[::1]:8888", "lab.localhost:8888"]))
    assert all(map(obstacle, ["lab.invalid:8888", "localhost.invalid"]))
    monkeypatch.setenv(HUB_VARIABLE, "/user/ada/")
    assert obstacle("localhost:8888") == ON_A_HUB
