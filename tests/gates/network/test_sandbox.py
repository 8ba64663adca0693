"""Unmodified programs in a real sandbox, against real servers on the host's loopback."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from kernel_provisioner.control import sandboxes
from kernel_provisioner.gates.network.gate import MAX_CONNECTIONS
from tests.kernels import ROOT, Kernel, command, eventually, manager_for

from . import namespace
from .servers import WHEEL, Server, Site, echo, wheel

VALUE = f"sk-{os.urandom(16).hex()}"
PASSWORD = os.urandom(8).hex()


@pytest.fixture(scope="module")
def servers(authority):
    data, digest = wheel()
    login = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()

    def private(body):
        return lambda r: r.reply(
            *((body(), 200) if r.headers["Authorization"] == login else (b"", 401)), Content_Type="text/html"
        )

    pages = {
        "/simple/tiny-demo/": private(
            lambda: f'<a href="http://127.0.0.1:{index.port}/f/{WHEEL}{digest}">x</a>'.encode()
        ),
        f"/f/{WHEEL}": private(lambda: data),
    }
    index = Site(pages)
    refs = {
        "/repo/info/refs": lambda r: r.reply(b"1" * 40 + b"\trefs/heads/main\n"),
        "/repo/HEAD": lambda r: r.reply(b"ref: refs/heads/main\n"),
    }
    found = {
        "index": index,
        "plain": Site(refs),
        "api": Site(refs, certificate=authority.issue_cert("localhost")),
        "echo": Server(echo),
    }
    yield found
    for server in found.values():
        server.close()


@pytest.fixture(scope="module")
def box(sandbox_home, tmp_path_factory, servers, authority):
    folder = tmp_path_factory.mktemp("network")
    (folder / "project").mkdir()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")} | {
        "REAL": VALUE,
        "SSL_CERT_FILE": str(folder / "ca.pem"),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"http://me:{PASSWORD}@127.0.0.1:{servers['index'].port}/simple",
    }
    plain, api = (f"host.internal:{servers[name].port}" for name in ("plain", "api"))
    settings = {"allow_hosts": [plain, api], "secrets": {"KEY": {"env": "REAL", "hosts": [api]}}}
    kernel = Kernel(manager_for(settings), folder / "project", env=environ)
    kernel.value("import json, os, socket, subprocess")
    yield kernel
    kernel.stop()


def test_a_denied_attempt_fails_with_a_note_and_a_record(box, servers):
    result = box.run("socket.create_connection(('denied.invalid', 443))")
    assert result.error == "gaierror"
    assert result.stderr.count("[sandbox]") == 1 and f"allow {box.id[:8]} denied.invalid" in result.stderr
    port = servers["echo"].port
    assert box.run(f"socket.create_connection(('host.internal', {port}))").error == "ConnectionRefusedError"
    denied = [
        (r["op"], r["host"], r["port"], r["source"]) for r in box.records("net") if r["verdict"] == "denied"
    ]
    assert denied[-2:] == [
        ("lookup", "denied.invalid", None, "host"),
        ("connect", "host.internal", port, "host"),
    ]


def test_a_refusal_at_localhost_names_the_host_s_own_name(box, servers):
    def notes(code):
        """The agent sees a refusal beside the program, so the cell waits for a lookup that follows it."""
        wait = "for _ in range(2): socket.gethostbyname('host.internal')"
        return box.run(f"{code}\n{wait}").stderr

    port = servers["echo"].port
    note = notes("socket.socket().connect_ex(('localhost', 5432))")
    assert "connect to host.internal:5432" in note and f"allow {box.id[:8]} host.internal:5432" in note
    assert f"connect to host.internal:{port}" in notes(f"os.system('curl -s localhost:{port}')")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        own = unused.getsockname()[1]
    assert notes(f"socket.socket().connect_ex(('localhost', {own}))") == ""
    serving = "with socket.create_server(('', 5432)): socket.create_connection(('localhost', 5432)).close()"
    assert "host.internal" not in notes(serving)  # The note about a new server may come.


CLIENTS = """
import urllib.request, aiohttp, httpx, requests
headers = {"Authorization": "Bearer " + os.environ["KEY"]}
header = "Authorization: " + headers["Authorization"]
async def with_aiohttp(url):
    async with aiohttp.ClientSession(headers=headers) as session, session.get(url) as reply:
        return await reply.read()
def run(*argv):
    return subprocess.run(argv, capture_output=True, check=True).stdout
replies = [
    requests.get(url, headers=headers).content,
    httpx.get(url, headers=headers).content,
    await with_aiohttp(url),
    urllib.request.urlopen(urllib.request.Request(url, headers=headers)).read(),
    run("curl", "-sS", "-H", header, url),
]
refs = run("git", "-c", f"http.extraHeader={header}", "ls-remote", url + "repo")
{json.loads(each)["headers"]["Authorization"] for each in replies} == {*headers.values()}, b"main" in refs
"""


@pytest.mark.parametrize(("name", "scheme"), [("plain", "http"), ("api", "https")])
def test_common_clients_work_and_only_tls_carries_the_secret(box, servers, name, scheme):
    server = servers[name]
    assert box.value(f"url = '{scheme}://host.internal:{server.port}/'{CLIENTS}") == (True, True)
    expected = VALUE if scheme == "https" else box.value("os.environ['KEY']")
    assert {each.headers["Authorization"] for each in server.requests} == {f"Bearer {expected}"}
    logged = [r for r in box.records("net") if r["op"] == "request" and r["port"] == server.port]
    assert len(logged) == len(server.requests) >= 6


def test_pip_installs_from_a_private_mirror_that_was_allowed_later(box):
    assert command("allow", box.id, "@pip").returncode == 0
    result = box.run("%pip install --disable-pip-version-check tiny-demo")
    assert box.run("import tiny_demo; tiny_demo.ANSWER").text == "42", result.stdout


def guest_memory(kernel):
    """gVisor keeps all of the guest's memory in files that its processes hold open."""
    warden = psutil.Process(sandboxes.find(kernel.id).status.pid)
    seen = set()
    for process in warden.children(recursive=True):
        with suppress(OSError):
            for path in Path(f"/proc/{process.pid}/fd").iterdir():
                if "runsc-memory" in os.readlink(path) and path.stat().st_ino not in seen:
                    seen.add(path.stat().st_ino)
                    yield path


def holds(path, *needles):
    """Which of ``needles`` are in a file, which may be huge and mostly holes."""
    found = set()
    with open(path, "rb") as file, suppress(OSError):
        end = 0
        while True:
            start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            data = os.pread(file.fileno(), end - start, start)
            found |= {needle for needle in needles if needle.encode() in data}
    return found


def test_secrets_are_not_in_the_guests_memory_the_snapshot_or_the_log(box, servers, sandbox_home):
    url = f"https://host.internal:{servers['api'].port}/"
    box.value(f"import requests; kept = requests.get('{url}', headers={{'X-Key': os.environ['KEY']}}).text")
    assert servers["api"].requests.pop().headers["X-Key"] == VALUE
    placeholder = box.value("os.environ['KEY']")
    in_memory = set().union(*(holds(path, VALUE, PASSWORD, placeholder) for path in guest_memory(box)))
    assert in_memory == {placeholder}
    stored = [
        path for name in ("snapshots", "logs") for path in (sandbox_home / name).rglob("*") if path.is_file()
    ]
    assert set().union(*(holds(path, VALUE, PASSWORD, "host.internal", "ipykernel") for path in stored)) == {
        "host.internal",
        "ipykernel",
    }


def test_a_person_allows_and_revokes(box, servers):
    host = f"host.internal:{servers['echo'].port}"
    connect = f"socket.create_connection(('host.internal', {servers['echo'].port}))"
    assert host in command("allow", box.id[:8], host).stdout
    assert box.value(f"s = {connect}; s.sendall(b'hi'); peer = s.getpeername(); s.recv(2)") == b"hi"
    assert command("revoke", box.id, host).returncode == 0
    assert box.run("s.recv(1)").error == "ConnectionResetError"
    assert box.run("socket.create_connection(peer)").error == "ConnectionRefusedError"
    assert [(r["action"], r["host"]) for r in box.records("policy")][-2:] == [
        ("allow", host),
        ("revoke", host),
    ]
    again = command("revoke", box.id, host)
    assert again.returncode == 1 and "it is not allowed" in again.stderr


FLOOD = """
import asyncio
async def hold():
    try:
        reader, writer = await asyncio.open_connection(address, port)
        writer.write(b"ping")
        await reader.readexactly(4)
        return writer
    except (ConnectionError, EOFError):
        return None
address = socket.gethostbyname("host.internal")
held = list(filter(None, await asyncio.gather(*(hold() for _ in range(400)))))
for writer in held:
    writer.close()
    await writer.wait_closed()
len(held)
"""


def test_a_flood_meets_the_limit_and_the_network_then_works_again(box, servers):
    port = servers["echo"].port
    sandboxes.find(box.id).allow(f"host.internal:{port}")
    result = box.run(f"port = {port}{FLOOD}")
    assert MAX_CONNECTIONS - 10 < int(result.text) <= MAX_CONNECTIONS  # Earlier tests may hold a few.
    assert result.stderr.count("which is the limit") == 1
    eventually(lambda: box.value("bool(await hold())"))
    sandboxes.find(box.id).revoke(f"host.internal:{port}")


@pytest.fixture
def postgres():
    """The port of a real server. It refuses to run as root, and others cannot enter pytest's folders."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    folder, options = tempfile.mkdtemp(), {"cwd": "/", "user": "nobody" if os.geteuid() == 0 else None}
    if options["user"]:
        shutil.chown(folder, "nobody")
    subprocess.run([programs / "initdb", "-N", "-A", "trust", "-U", "me", folder], check=True, **options)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    argv = [programs / "postgres", "-F", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", folder]
    with subprocess.Popen(argv, **options) as server:
        try:
            eventually(lambda: not subprocess.call([programs / "pg_isready", "-q", "-h", folder, "-p", port]))
            yield programs / "psql", port
        finally:
            server.terminate()
    shutil.rmtree(folder)


def test_a_database_client(box, postgres):
    psql, port = postgres
    command("allow", box.id, f"postgresql://host.internal:{port}/postgres", check=True)
    result = box.run(f"!{psql} -h host.internal -p {port} -U me -Atc 'select 6 * 7' postgres")
    assert result.stdout.strip() == "42"


def test_any_address_and_port_under_gvisor(sandbox_home, tmp_path):
    argv = [sys.executable, "-m", "tests.gates.network.namespace", tmp_path, "sandbox"]
    result = json.loads(subprocess.check_output(argv, cwd=ROOT))
    assert result["seen"] == namespace.EXPECTED
    assert result["reached"] == [41, 82, 0, 0]
    assert {each["host"] for each in result["denied"]} >= {"203.0.113.6", "2001:db8::6", "other.example.org"}
