"""The ports gate before a real server in a real sandbox."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import httpx
import pytest

from kernel_provisioner import AsyncSandbox, Port, Sandbox, SandboxError, audit
from kernel_provisioner.control import sandboxes
from kernel_provisioner.gates.ports.exchange import MAX_HEAD
from kernel_provisioner.gates.ports.forward import MAX_CONNECTIONS
from kernel_provisioner.ipc import wardens
from kernel_provisioner.protocol.control import HUB_VARIABLE, ForwardPort
from kernel_provisioner.warden.ports import MAX_FORWARDS
from tests.gates.ports.clients import SERVER, client, connect, is_listening, open_socket, read_all
from tests.kernels import PATIENCE, ROOT, command, eventually

PORTS = list(range(8000, 8010))
NOBODY = 65534
VISIT = {"Sec-Fetch-Dest": "document", "Sec-Fetch-Site": "cross-site"}


@pytest.fixture(scope="module")
def box(sandbox_home):
    with Sandbox(ports=PORTS) as box:
        assert box.run(f"{SERVER}\nserve(8000)").ok
        yield box


@pytest.fixture
def forward(box):
    box.run("seen.clear()")
    yield box.forward(8000)
    for each in box.ports():
        if each.open:
            box.unforward(each.port)


@pytest.fixture
def web():
    with client() as web:
        yield web


def root_of(url):
    return f"http://{urlsplit(url).netloc}"


def as_browser(web, forward, path, method="GET", **headers):
    """A request under the site's name, which Python's resolver may not know."""
    name = urlsplit(forward.browser_url)
    return web.request(
        method, f"http://127.0.0.1:{name.port}{path}", headers={"Host": name.netloc, **headers}
    )


def token_of(forward):
    return urlsplit(forward.url).path.strip("/")


def policy_records(state, box):
    records = audit.LogReader(audit.log_path(state, box.id)).records()
    return [each for each in records if each["type"] == "policy"]


# What gets in


def test_the_address_works_as_it_is_and_with_a_path_added(box, forward, web):
    fetch = f"from urllib.request import urlopen; print(urlopen({forward.url!r}).status)"
    assert subprocess.check_output([sys.executable, "-S", "-c", fetch], env={}, timeout=PATIENCE) == b"200\n"
    for url in (f"{forward.url}a/b?c=d", f"{forward.url}/a/b?c=d", f"{root_of(forward.url)}/a/b?c=d"):
        answer = web.get(url, headers={"Referer": forward.url})
        assert answer.json()["uri"] == "/a/b?c=d" and token_of(forward) not in answer.text
    assert web.head(forward.url).status_code == 200
    assert box.forward(8000) == forward


def test_nothing_reaches_the_guest_without_the_token_and_the_host(box, forward, web):
    other, parts = box.forward(8001), urlsplit(forward.url)
    refused = [
        web.get(root_of(forward.url)),
        web.get(f"{root_of(forward.url)}/{token_of(other)}/"),
        web.get(root_of(forward.url), headers={"Cookie": f"jupyter-sandbox-token={token_of(other)}"}),
        as_browser(web, forward, "/", **VISIT),
        *(
            web.get(forward.url, headers={"Host": f"{name}:{parts.port}"})
            for name in ("localhost", "127.0.0.1")
        ),
    ]
    assert [each.status_code for each in refused] == [403] * 6
    assert box.run("seen").text == "[]"


def test_a_browser_is_led_to_the_name_and_trades_the_token_for_a_cookie(box, forward, web):
    first = web.get(f"{forward.url}page?a=1", headers=VISIT)
    assert first.headers["Location"] == f"{forward.browser_url}page?a=1" and not first.cookies
    second = as_browser(web, forward, f"/{token_of(forward)}/page?a=1", **VISIT)
    assert second.headers["Location"] == f"{root_of(forward.browser_url)}/page?a=1"
    assert "HttpOnly" in second.headers["Set-Cookie"] and box.run("seen").text == "[]"
    cookie = second.headers["Set-Cookie"].partition(";")[0]
    got = as_browser(web, forward, "/", Cookie=f"a=1; {cookie}; b=2", **VISIT).json()["headers"]
    assert (got["Cookie"], got["Host"]) == ("a=1; b=2", urlsplit(forward.browser_url).netloc)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:8888"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
        {"Sec-Fetch-Site": "same-origin", "Service-Worker": "script"},
    ],
    ids=str,
)
def test_other_sites_and_service_workers_are_refused_even_with_the_cookie(box, forward, web, headers):
    cookie = f"jupyter-sandbox-token={token_of(forward)}"
    assert as_browser(web, forward, "/", Cookie=cookie, **headers).status_code == 403
    assert box.run("seen").text == "[]"


@pytest.mark.skipif(os.geteuid() and not os.environ.get("CI"), reason="It needs a second user.")
@pytest.mark.parametrize(("address", "device"), [(None, b""), ("127.0.0.1", b""), (None, b"lo")])
def test_another_user_is_refused_before_a_token_is_even_read(box, forward, address, device):
    parts = urlsplit(forward.url)
    os.seteuid(NOBODY)  # A socket belongs to the user who made it.
    try:
        theirs = socket.socket()
    finally:
        os.seteuid(0)
    with theirs:
        theirs.settimeout(PATIENCE)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
        theirs.connect((address or parts.hostname, parts.port))
        assert b"belongs to another user" in read_all(theirs)


def test_the_port_is_held_at_each_address_of_its_name_and_no_other(forward):
    assert is_listening(forward.url, "127.0.0.1") and not is_listening(forward.url, "127.0.0.2")
    with pytest.raises(OSError):  # It is in use, or this machine has no IPv6.
        socket.create_server(("::1", urlsplit(forward.url).port), family=socket.AF_INET6).close()


def test_a_request_that_is_not_http_or_too_large_is_refused(forward, web):
    with connect(forward.url) as connection:
        connection.sendall(b"\x16\x03\x01 hello\r\n\r\n")
        assert read_all(connection).startswith(b"HTTP/1.1 400")
    assert web.get(forward.url, headers={"X": "x" * MAX_HEAD}).status_code == 431


def test_a_body_waits_for_continue_and_requests_may_be_pipelined(forward):
    parts = urlsplit(forward.url)
    head = f"{parts.path}%s HTTP/1.1\r\nHost: {parts.netloc}\r\n".encode()
    with connect(forward.url) as connection:
        connection.sendall(b"POST " + head % b"one" + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        connection.sendall(b"hiGET " + head % b"two" + b"Connection: close\r\n\r\n")
        answers = read_all(connection)
    assert 0 < answers.find(b'"/one"') < answers.find(b'"/two"')


# What comes back


def verbatim(web, forward, response):
    return web.post(f"{forward.url}verbatim", content=response)


def test_the_guest_cannot_loosen_the_policy_or_set_cookies_for_others(forward, web):
    lines = [
        "Content-Security-Policy: default-src *",
        "Content-Security-Policy-Report-Only: img-src 'none'; report-uri http://localhost:1/",
        "Access-Control-Allow-Origin: *",
        "Cross-Origin-Opener-Policy: unsafe-none",
        "Refresh: 0; url=http://localhost:1/",
        "Set-Cookie: _xsrf=1; DOMAIN = localhost; Path=/",
        "Set-Cookie: jupyter-sandbox-token=0",
        "X-Own: kept",
    ]
    sent = "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n" + "\r\n".join(lines) + "\r\n\r\nbody"
    answer = verbatim(web, forward, sent)
    assert (answer.text, answer.headers["X-Own"]) == ("body", "kept")
    assert "localhost:1/" not in str(answer.headers) and "Access-Control-Allow-Origin" not in answer.headers
    assert answer.headers.get_list("Content-Security-Policy")[1].startswith("default-src 'self' ")
    assert answer.headers["Cross-Origin-Opener-Policy"] == "same-origin"
    guests, ours = answer.headers.get_list("Set-Cookie")
    assert guests == "_xsrf=1; Path=/" and token_of(forward) in ours


def test_a_redirect_stays_on_its_port(forward, web):
    def redirect(to):
        return verbatim(web, forward, f"HTTP/1.1 302 Found\r\nLocation: {to}\r\n\r\n")

    for to in ("/a?b", "a?b", "http://localhost:8000/a?b", f"{root_of(forward.url)}/a?b"):
        assert redirect(to).headers["Location"] == f"{forward.url}a?b"
    for to in ("http://localhost:1/", "//127.0.0.1:1/", "file:///nothing"):
        assert (answer := redirect(to)).status_code == 502 and "Location" not in answer.headers


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nX: " + b"x" * MAX_HEAD + b"\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n",
        b"HTTP/1.1 102 Processing\r\n\r\n" * 9 + b"HTTP/1.1 200 OK\r\n\r\n",
    ],
    ids=["nothing", "another protocol", "a large head", "an upgrade unasked", "a flood"],
)
def test_a_bad_answer_is_a_502(forward, web, response):
    assert verbatim(web, forward, response).status_code == 502


def test_an_answer_that_is_cut_short_does_not_look_complete(forward, web):
    with pytest.raises(httpx.TransportError):
        verbatim(web, forward, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n")


def test_a_stream_arrives_as_it_is_written_and_the_server_sees_its_client_leave(box, forward, web):
    box.run("events.clear()")
    with web.stream("GET", f"{forward.url}endless") as answer:
        assert next(answer.iter_lines()) == "first"
    eventually(lambda: box.run("events").text == "['left']")


def test_a_server_on_ipv6_loopback_in_another_process_is_listed_and_reached(box, forward, web):
    box.write_file("hello.txt", "hello")
    argv = "[sys.executable, '-m', 'http.server', '8002', '-b', '::1']"
    box.run(f"import subprocess, sys; child = subprocess.Popen({argv}, stderr=subprocess.DEVNULL)")
    (found,) = eventually(lambda: [each for each in box.ports() if each.port == 8002])
    assert found.command.endswith(" -m http.server 8002 -b ::1")
    assert web.get(f"{box.forward(8002).url}hello.txt").text == "hello"
    box.run("child.kill(); child.wait()")
    assert box.ports() == [Port(8000, "kernel", True), Port(8002, None, True)]


# Limits, closing and the log


def test_connections_beyond_the_limit_wait(forward):
    parts = urlsplit(forward.url)
    with ExitStack() as opened:
        first, *_, last = (opened.enter_context(connect(forward.url)) for _ in range(MAX_CONNECTIONS + 1))
        last.sendall(f"GET {parts.path} HTTP/1.0\r\nHost: {parts.netloc}\r\n\r\n".encode())
        last.settimeout(0.3)
        with pytest.raises(TimeoutError):
            last.recv(1)
        last.settimeout(PATIENCE)
        first.close()
        assert read_all(last).startswith(b"HTTP/1.1 200")


def test_only_so_many_ports_are_open(box, forward):
    for port in PORTS[:MAX_FORWARDS]:
        box.forward(port)
    with pytest.raises(SandboxError, match="Close one first"):
        box.forward(PORTS[MAX_FORWARDS])


def test_closing_cuts_the_connections_and_both_ends_are_logged(sandbox_home, box, forward):
    with closing(open_socket(forward.url)) as echo:
        echo.send("hello")
        assert echo.recv() == "hello"
        box.unforward(8000)
        with pytest.raises(ConnectionResetError):
            echo.sock.recv(1)
    assert not is_listening(forward.url)
    opened, closed = policy_records(sandbox_home, box)[-2:]
    assert (opened["action"], opened["port"]) == ("forward", 8000)
    assert [closed[key] for key in ("action", "port", "requests", "sent")] == ["unforward", 8000, 1, 7]
    assert token_of(forward) not in audit.log_path(sandbox_home, box.id).read_text()
    with pytest.raises(SandboxError, match="Port 8000 is not open"):
        box.unforward(8000)
    assert token_of(box.forward(8000)) != token_of(forward)


def test_a_port_that_the_setting_does_not_cover_is_refused_with_the_line(box):
    with pytest.raises(SandboxError) as refusal:
        box.forward(9000)
    assert f"ports = {[*PORTS, 9000]}" in str(refusal.value).replace("ports=", "ports = ")
    for wrong in (0, 65536, "8000", True):
        with pytest.raises(SandboxError, match="is not a port"):
            box.forward(wrong)


def test_a_caller_in_another_network_namespace_is_refused(box):
    with pytest.raises(SandboxError, match="another container"):
        wardens.call(sandboxes.get(box.id).address, ForwardPort(8000, os.geteuid(), network=1))


def test_the_commands_list_open_and_close(box, web):
    url = command("forward", box.id[:8], 8000).stdout.strip()
    assert web.get(url).status_code == 200
    listed = json.loads(command("ports", box.id, "--json").stdout)
    assert listed == {"port": 8000, "command": "kernel", "open": True, "refusal": None}
    assert command("forward", box.id, 8000, "--close").returncode == 0 and not is_listening(url)
    on_a_hub = command("forward", box.id, 8000, env=os.environ | {HUB_VARIABLE: "/user/ada/"})
    assert on_a_hub.returncode == 1 and "host name of its own" in on_a_hub.stderr
    assert command("ports", box.id).stdout.split()[3:] == ["8000", "closed", "kernel"]


def test_the_manuals_example_works(sandbox_home):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/ports.md").read_text())[1]
    subprocess.run(
        [sys.executable, "-c", example], env=os.environ | {"no_proxy": "*"}, check=True, timeout=PATIENCE
    )


def test_a_restart_closes_the_port_and_says_so(sandbox_home):
    async def main():
        async with AsyncSandbox(ports=[8000]) as box:
            old = await box.forward(8000)
            await box.restart()
            assert not is_listening(old.url) and await box.ports() == []
            assert "Port 8000 closed with the last sandbox" in (await box.run("1")).stderr
            assert (await box.forward(8000)).url != old.url
        return [each["action"] for each in policy_records(sandbox_home, box)]

    assert asyncio.run(main()) == ["forward", "unforward"] * 2


def test_ports_are_off_by_default_and_a_running_cell_gets_the_line_once(kernel):
    listen = "import socket, time; a, b = (socket.create_server(('', port)) for port in (8501, 0))"
    cell = kernel.begin(f"{listen}; time.sleep({PATIENCE})")
    kernel.published(cell, until=lambda message: message["content"].get("name") == "stderr")
    kernel.manager.interrupt_kernel()
    (note,) = kernel.result(cell).stderr.splitlines()
    assert "A server listens on port 8501" in note and "`ports = [8501]` in " in note
    assert kernel.run("time.sleep(0.2)").stderr == ""
    with pytest.raises(SandboxError, match=r"ports = \[8501\]"):
        kernel.sandbox().forward(8501)
