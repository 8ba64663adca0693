"""Fixtures for test_service.py: one service with metrics and syslog, and two users with a kernel each."""

import socket
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import psutil
import pytest
import requests

from kernel_provisioner import audit
from tests.deploy.service import Caller, Service
from tests.kernels import PATIENCE

ALICE, BOB, TEAM = 61501, 61502, 61510
CONFIG = """
[service]
metrics = "127.0.0.1:{port}"
syslog = "{syslog}"
{service}
[defaults]
isolation = "gvisor"
preload = "off"
memory = "512MiB"
cpus = 1
pool_size = 0
[ceilings]
memory = "1GiB"
lifetime = "2h"
deny_hosts = ["blocked.example"]
{ceilings}
[groups.61510.ceilings]
lifetime = "3h"
[users.61501.defaults]
pool_size = 1
{more}
"""


def get(url, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, timeout=PATIENCE, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def service():
    with Service(start=False) as service, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        syslog.bind(str(service.root / "syslog"))
        (service.root / "syslog").chmod(0o666)
        service.port, service.forwarded = free_port(), []

        def listen():
            while message := syslog.recv(1 << 16):
                service.forwarded.append(message.decode())

        def settle(**parts):
            parts = {"service": "", "ceilings": "", "more": ""} | parts
            service.configure(CONFIG.format(port=service.port, syslog=service.root / "syslog", **parts))

        def admin(*arguments):
            environ = {"JUPYTER_SANDBOX_SERVICE": str(service.socket), "HOME": str(service.root)}
            argv = [service.python, "-m", "kernel_provisioner.cli", *arguments]
            return subprocess.run(argv, env=environ, cwd="/", capture_output=True, text=True)

        service.settle, service.admin = settle, admin
        threading.Thread(target=listen, daemon=True).start()
        settle()
        service.start()
        yield service


@pytest.fixture(autouse=True)
def usual_settings(service):
    yield
    service.settle()


@pytest.fixture(scope="module")
def users(service):
    """Each has a kernel, started side by side since each builds a snapshot of their own."""
    with closing(Caller(service, ALICE, [TEAM])) as alice, closing(Caller(service, BOB)) as bob:
        ids = {}
        threads = [threading.Thread(target=lambda u=u: ids.update({u.uid: u.start()})) for u in (alice, bob)]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        alice.id, bob.id = ids[ALICE], ids[BOB]
        alice.cell(alice.id, "open('made', 'w').write('x')")
        yield alice, bob


@pytest.fixture
def alice(users):
    return users[0]


@pytest.fixture
def bob(users):
    return users[1]


@pytest.fixture
def web():
    """A server on loopback, with the paths that it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(port=server.server_port, asked=asked)
        server.shutdown()


def fetch(url):
    return f"import urllib.request; print(urllib.request.urlopen({url!r}, timeout=60).status)"


def status_of(user, kernel_id):
    return user.ask(f"status({kernel_id!r})")


def records(user, kernel_id):
    return list(audit.LogReader(audit.log_path(user.state, kernel_id)).records())


def processes(service):
    """Each has its ``name`` and ``uids`` in ``info``, which stays readable if the process ends."""
    found = []
    for each in psutil.Process(service.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            each.info = each.as_dict(["name", "uids"])
            found.append(each)
    return found
