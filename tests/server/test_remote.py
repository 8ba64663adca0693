"""A real Jupyter server in front of a made-up gateway, which answers as a broken or hostile one might."""

import asyncio
import json
import random
import re
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from jupyter_server.gateway.gateway_client import GatewayClient
from tornado import httpserver, netutil, web, websocket

from kernel_provisioner.server import changes, checkpoints, kernels, logs, persisted, ports, questions, staged
from kernel_provisioner.server.remote import connection, routes
from kernel_provisioner.server.route import GATEWAY_HEADER, ID, Refusal
from tests.kernels import PATIENCE
from tests.server.jupyter import Server
from tests.server.test_trust import is_trusted, notebook, save

TOKEN = "the-gateways-own-token"
KERNEL = "1-2-3-4-5"
OURS = {GATEWAY_HEADER: "1"}
MODEL = {"id": KERNEL, "name": "boxed", "last_activity": "2026-01-01T00:00:00.0Z", "connections": 0}
SPEC = {
    "resources": {},
    "spec": {"metadata": {"kernel_provisioner": {"provisioner_name": "sandbox-provisioner"}}},
}


class Answering(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "/api/" in self.path:
            specs = {"default": "boxed", "kernelspecs": {"boxed": SPEC}}
            answer = 200, {}, specs if "kernelspecs" in self.path else MODEL | {"execution_state": "idle"}
        else:
            self.server.requests.append((self.path, self.headers, body))
            answer = self.server.answer
        if answer is None:
            return
        status, headers, content = answer
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def gateway():
    """It wants TLS, with a client's certificate."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Answering) as gateway:
        gateway.authority, gateway.tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        gateway.authority.issue_cert("127.0.0.1").configure_cert(gateway.tls)
        gateway.authority.configure_trust(gateway.tls)
        gateway.tls.verify_mode = ssl.CERT_REQUIRED
        gateway.socket = gateway.tls.wrap_socket(gateway.socket, server_side=True)
        gateway.requests, gateway.place = [], f"127.0.0.1:{gateway.server_port}"
        threading.Thread(target=gateway.serve_forever, daemon=True).start()
        yield gateway
        gateway.shutdown()


@pytest.fixture(scope="module")
def laptop(sandbox_home, gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    gateway.authority.cert_pem.write_to_path(folder / "ca")
    gateway.authority.issue_cert("laptop.invalid").private_key_and_cert_chain_pem.write_to_path(
        folder / "key"
    )
    client = {"url": f"https://{gateway.place}/base", "auth_token": TOKEN, "headers": '{"X-Team": "7"}'}
    client |= {"ca_certs": folder / "ca", "client_cert": folder / "key", "client_key": folder / "key"}
    laptop = Server(folder, [f"--GatewayClient.{name}={value}" for name, value in client.items()])
    assert laptop.start_kernel("boxed") == KERNEL
    yield laptop
    laptop.stop()


def test_each_route_is_passed_on_after_the_same_login_and_consent(gateway, laptop):
    gateway.answer = 409, OURS, {"message": "from the gateway"}
    modules = (kernels, logs, changes, checkpoints, persisted, ports, questions, staged)
    for pattern, local in (each for module in modules for each in module.ROUTES):
        path = re.sub(r"\(.*", "1", pattern.replace(ID, KERNEL))
        if local is questions.Questions:
            continue
        method, action = ("GET", "read") if local.act is routes.Route.act else ("POST", "write")
        gateway.requests.clear()
        assert laptop.call(method, path, token=False).status_code == 403
        for resource in ("sandbox", local.resource, *local.other_resources):
            assert laptop.call(method, path, headers={"X-Refuse": f"{action} {resource}"}).status_code == 403
        assert not gateway.requests
        message = laptop.call(method, path).json()["message"]
        if local is ports.Forward:
            assert f"its gateway, {gateway.place}" in message and not gateway.requests
        else:
            assert (message, gateway.requests[0][0]) == (
                "from the gateway",
                f"/base/jupyter-sandbox/v1/{path}",
            )


def test_neither_side_learns_the_others_login(gateway, laptop):
    gateway.answer = 200, OURS | {"Set-Cookie": "planted=1", "Content-Type": "text/html"}, {"a": "\udcff"}
    gateway.requests.clear()
    query = {"token": laptop.token, "_xsrf": "mine", "wait": "1 &"}
    response = laptop.call(
        "POST", f"kernels/{KERNEL}/rewind", params=query, json={"cell": 2}, cookies={"mine": "1"}
    )
    ((path, headers, body),) = gateway.requests
    assert path.endswith("/rewind?wait=1+%26") and json.loads(body) == {"cell": 2}
    assert (headers["Authorization"], headers["X-Team"], headers["Cookie"]) == (f"token {TOKEN}", "7", None)
    assert response.json() == {"a": "\udcff"} and response.headers["Content-Type"] == "application/json"
    assert "planted" not in response.cookies


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, {}, TOKEN.encode()), "refuses this server's token"),
        ((404, {}, {"message": TOKEN}), "missing or older"),
        ((501, OURS, {}), "has no token"),
        ((503, {}, TOKEN.encode()), "status 503"),
        ((200, {}, {"a login page": TOKEN}), "status 200"),
        ((307, OURS | {"Location": "/base/elsewhere"}, b""), "status 307"),
        ((200, OURS, b"<html>"), "not understood"),
        ((200, OURS, b"[" * 100_000), "not understood"),
        ((200, OURS, b'{"a": 1e999}'), "not understood"),
        ((409, OURS, {"message": 1}), "not understood"),
        ((200, OURS | {"Content-Length": 10}, b"{}"), "may have done this all the same"),
        (None, "any tunnel to it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_one_sentence_and_is_not_repeated(gateway, laptop, answer, words):
    gateway.answer = answer
    gateway.requests.clear()
    response = laptop.call("POST", f"logs/{KERNEL}/undo", json={"cell": 1})
    assert response.status_code == 502 and len(gateway.requests) == 1
    assert response.json()["message"].startswith(f"The gateway at {gateway.place} ")
    assert words in response.json()["message"] and TOKEN not in response.text


def test_an_answer_has_a_bounded_size(gateway, laptop):
    gateway.answer = 200, OURS, b" " * (65 << 20)
    response = laptop.call("GET", f"logs/{KERNEL}/export")
    assert response.status_code == 502 and re.search(f"over 64 MiB.*audit export {KERNEL}", response.text)


def test_what_the_panel_acts_on_is_checked(gateway, laptop):
    (laptop.project / "mine.ipynb").touch()
    log = {"state": "live", "cells": 1, "contents_path": "mine.ipynb"}
    log["notebook"] = str(laptop.project / "mine.ipynb")
    gateway.answer = (
        200,
        OURS,
        {"logs": [log | {"id": each} for each in (KERNEL, f"../{KERNEL}", "x")], "more": False},
    )
    assert laptop.get("logs")["logs"] == [log | {"id": KERNEL, "notebook": None, "contents_path": None}]
    for path, answer in [
        ("logs", {"logs": [1]}),
        (f"kernels/{KERNEL}", {"kind": "running"}),
        (f"kernels/{KERNEL}", {}),
    ]:
        gateway.answer = 200, OURS, answer
        assert laptop.call("GET", path).status_code == 502


def test_an_older_gateway_gives_only_its_kernelspecs_word_and_has_no_marks(gateway, laptop):
    gateway.answer = 404, {}, {}
    answer = laptop.get(f"kernels/{KERNEL}")
    assert (answer["kind"], answer["listed_as_sandboxed"]) == ("remote", True) and "older" in answer["reason"]
    save(laptop, "a.ipynb", notebook())
    assert is_trusted(laptop, "a.ipynb")
    for gateway.answer in (None, (200, OURS, {"written": "soon"})):  # Now the marks cannot be read.
        assert not is_trusted(laptop, "a.ipynb")
        save(laptop, "b.ipynb", notebook())


def test_a_rename_that_the_gateway_missed_is_sent_before_a_notebook_is_trusted(gateway, laptop):
    gateway.answer = None
    save(laptop, "old.ipynb", notebook())
    assert laptop.call("PATCH", "/api/contents/old.ipynb", json={"path": "new.ipynb"}).ok
    gateway.answer = 200, OURS, {}
    gateway.requests.clear()
    for _ in range(2):
        assert laptop.call("GET", "notebooks/mark?path=new.ipynb").ok
    carry, *questions = gateway.requests
    assert json.loads(carry[2] or "{}").get("new") == str(laptop.project / "new.ipynb")
    assert all("/marks?" in path for path, _, _ in questions)


def test_any_bytes_are_an_answer_or_a_refusal():
    chance, usual = random.Random(1), b'{"message": "a\\udcff", "total": 1e9, "conflicts": [null, {}]}'
    for _ in range(3000):
        data = bytearray(usual)
        for _ in range(chance.randrange(4)):
            data[chance.randrange(len(data))] = chance.choice(b'{}[]",:\\09eN\x00\xff')
        try:
            answer = connection.decode(chance.choice([200, 409]), bytes(data))
        except Refusal as refusal:
            answer = refusal.answer
        assert json.dumps(answer, allow_nan=False).startswith("{")


def test_a_wrong_certificate_and_a_closed_port(gateway, laptop):
    """This ends the module's gateway, so it comes last."""
    trustme.CA().issue_cert("127.0.0.1").configure_cert(gateway.tls)
    assert "certificate that is not trusted" in laptop.call("GET", f"kernels/{KERNEL}").json()["message"]
    gateway.authority.issue_cert("127.0.0.1").configure_cert(gateway.tls)
    assert laptop.call("DELETE", f"/api/kernels/{KERNEL}").ok
    gateway.shutdown()
    gateway.server_close()
    assert "refuses the connection" in laptop.call("GET", f"kernels/{KERNEL}").json()["message"]


def test_a_page_that_leaves_during_the_handshake_leaves_no_connection(monkeypatch):
    async def main():
        asked, answer, closed = asyncio.Event(), asyncio.Event(), asyncio.Event()

        class Slow(websocket.WebSocketHandler):
            async def prepare(self):
                asked.set()
                await answer.wait()

            def on_close(self):
                closed.set()

        (listening,) = netutil.bind_sockets(0, "127.0.0.1")
        client = GatewayClient(url=f"http://127.0.0.1:{listening.getsockname()[1]}")
        monkeypatch.setattr(GatewayClient, "instance", lambda: client)
        server = httpserver.HTTPServer(web.Application([(".*", Slow)]))
        server.add_socket(listening)
        connecting = asyncio.create_task(connection.connect("questions"))
        await asked.wait()
        connecting.cancel()
        await asyncio.wait([connecting])
        answer.set()
        await closed.wait()
        server.stop()
        assert connecting.cancelled()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
