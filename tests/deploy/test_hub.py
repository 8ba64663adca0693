"""deploy/jupyterhub_config.py for real: a Hub, its proxy, the service, two Unix users and a browser.

The accounts exist only in the test's own /etc.
"""

import json
import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.conftest import _FLAGS
from tests.browser.lab import WAIT
from tests.browser.panel import Panel
from tests.deploy.namespaces import Namespaces, terminate
from tests.deploy.web import Api, free_port
from tests.kernels import PATIENCE, ROOT, eventually

pytestmark = pytest.mark.timeout(600)

PROXY = ROOT / "build/proxy/node_modules/.bin/configurable-http-proxy"  # From npm, by `make test-deploy`.
PANEL = "jupyter-sandbox/v1"
PASSWORD = secrets.token_hex(12)
# Ada's home is open to Bob, so that what keeps him from her work is the mode that the Hub gave it.
ACCOUNTS = f"""
    useradd --system jupyter-sandbox; groupadd jupyter
    useradd --uid 61301 --create-home --groups jupyter ada; chmod 755 /home/ada
    useradd --uid 61302 --create-home --groups jupyter bob
    printf '%s:{PASSWORD}\\n' ada bob | chpasswd
    (umask 077; echo root-only > /etc/roots-own)
"""
SERVICE = """
[service]
[defaults]
isolation = "gvisor"
preload = "off"
pool_size = 0
memory = "512MiB"
[ceilings]
memory = "512MiB"
allow_hosts = ["allowed.example.org"]
[quotas]
kernels = 2
"""
# Only what a shared test machine needs: free ports, patience, and a token to act for users with.
OVERRIDES = """
load_subconfig("{root}/deploy/jupyterhub_config.py")
c.JupyterHub.bind_url = "http://127.0.0.1:{0}"
c.JupyterHub.hub_bind_url = "http://127.0.0.1:{1}"
c.ConfigurableHTTPProxy.api_url = "http://127.0.0.1:{2}"
c.ConfigurableHTTPProxy.command = ["{node}", "{proxy}"]
c.Spawner.http_timeout = c.Spawner.start_timeout = 600
c.Spawner.args += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
c.JupyterHub.services = [dict(name="test", api_token="{token}")]
scopes = ["admin:users", "admin:servers", "tokens"]
c.JupyterHub.load_roles = [dict(name="test", services=["test"], scopes=scopes)]
"""


class Hub:
    def __init__(self, machine, url, token):
        self.machine, self.url, self._api = machine, url, Api(f"{url}hub/api/", token)

    def server_of(self, name):
        """Starts it if need be."""
        self._api.call("POST", f"users/{name}")
        self._api.call("POST", f"users/{name}/server")
        eventually(lambda: self._api.ask("GET", f"users/{name}")["server"], PATIENCE * 3)
        return Api(f"{self.url}user/{name}/", self._api.ask("POST", f"users/{name}/tokens")["token"])

    def configure(self, name, text):
        self.machine.output("tee", ".jupyter/sandbox.toml", user=name, input=text)

    def refusal(self, server):
        """What JupyterLab's dialog would show for a kernel that does not start."""
        name = secrets.token_hex(4)
        answer = server.call("POST", "api/sessions", path=name, type="console", kernel={})
        assert not answer.ok
        return answer.json()["message"]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("hub"), secrets.token_hex(16)
    ports, node = [free_port() for _ in range(3)], Path(shutil.which("node")).resolve()
    (folder / "sandbox.toml").write_text(SERVICE)
    (folder / "config.py").write_text(
        OVERRIDES.format(*ports, root=ROOT, node="/run/bin/node", proxy=PROXY, token=token)
    )
    (folder / "state").mkdir()
    mounts = [
        (node, "/run/bin/node", True),
        (folder, "/run/hub", False),
        (folder / "state", "/var/lib/jupyter-sandbox", False),
        (folder / "sandbox.toml", "/etc/jupyter/sandbox.toml", True),
    ]
    with ExitStack() as stack:
        machine = Namespaces(folder / "log", mounts=mounts, prepare=ACCOUNTS)
        stack.callback(machine.close)
        service = machine.start("jupyter-sandbox", "serve")
        stack.callback(terminate, service)
        process = machine.start("env", "--chdir=/run/hub", "jupyterhub", "-f", "config.py")
        stack.callback(terminate, process)
        machine.wait_for("Listening on", service)
        machine.wait_for("JupyterHub is now running", process)
        yield Hub(machine, f"http://127.0.0.1:{ports[0]}/", token)


@pytest.fixture(scope="module")
def ada(hub):
    """Her server, with a kernel that has run a cell."""
    server = hub.server_of("ada")
    server.kernel = server.ask("POST", "api/kernels", path="")["id"]
    server.run(server.kernel, "open('plan.txt', 'w').write('hers')")
    return server


@pytest.fixture(scope="module")
def bobs_server(hub):
    return hub.server_of("bob")


@pytest.fixture
def bob(hub, bobs_server):
    yield bobs_server
    hub.configure("bob", "")
    for kernel in bobs_server.ask("GET", "api/kernels"):
        bobs_server.call("DELETE", f"api/kernels/{kernel['id']}")


def test_a_user_logs_in_and_has_the_kernel_and_the_panel(hub):
    expect.set_options(timeout=WAIT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(WAIT * 2000)
        page.goto(hub.url)
        page.get_by_label("Username").fill("ada")
        page.get_by_label("Password").fill(PASSWORD)
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(f"{hub.url}user/ada/lab*")

        card = page.locator('.jp-LauncherCard[data-category="Notebook"]')
        card.first.wait_for()
        expect(card.locator(".jp-LauncherCard-label")).to_have_text(["Sandboxed Python"])
        expect(page.locator(".jp-LauncherCard", has_text="Terminal")).to_have_count(0)
        card.click()
        panel = Panel(page)
        expect(panel.indicator).to_have_text("Sandboxed")
        page.locator(".jp-Notebook .cm-content").fill("open('first.txt', 'w').close()\n%pwd")
        page.keyboard.press("Shift+Enter")
        expect(page.locator(".jp-OutputArea-executeResult")).to_contain_text("/home/ada/work")

        panel.open()
        expect(panel.node).to_contain_text("gVisor")
        expect(panel.rows.filter(has_text="first.txt").first).to_be_visible()
        expect(panel.badge).to_contain_text("Verified")
        browser.close()
    assert hub.machine.output("stat", "-c", "%U", "/home/ada/work/first.txt") == "ada\n"
    server = hub.server_of("ada")
    for session in server.ask("GET", "api/sessions"):
        server.ask("DELETE", f"api/sessions/{session['id']}")


def test_the_server_is_locked_down(hub, bob):
    assert not bob.call("POST", "api/kernels", name="python3").ok
    assert bob.call("POST", "api/terminals").status_code == 404
    assert not bob.call("PUT", "api/contents/..%2F.bashrc", type="file", format="text", content="").ok


def test_nobody_sees_signals_or_reads_anothers_kernel(hub, ada, bob):
    hers = ada.kernel
    assert Api(ada.url, bob.token).call("GET", f"{PANEL}/logs").status_code == 403
    assert bob.ask("GET", f"{PANEL}/kernels/{hers}") == {"kind": "unknown"}
    assert bob.call("POST", f"{PANEL}/kernels/{hers}/stop").status_code == 404
    assert bob.call("GET", f"{PANEL}/logs/{hers}/export").status_code == 404
    assert hers not in bob.call("GET", f"{PANEL}/logs").text

    # Nor with a shell, as over SSH.
    (log,) = [each for each in ada.ask("GET", f"{PANEL}/logs")["logs"] if each["id"] == hers]
    warden = ada.ask("GET", f"{PANEL}/kernels/{hers}")["status"]["pid"]
    assert hers not in hub.machine.output("jupyter-sandbox", "ps", "--json", user="bob")
    assert hub.machine.run("jupyter-sandbox", "kill", hers, user="bob").returncode == 1
    assert "not permitted" in hub.machine.run("sh", "-c", f"kill {warden}", user="bob").stderr
    assert "Permission denied" in hub.machine.run("cat", log["path"], user="bob").stderr
    assert ada.run(hers, "print(open('plan.txt').read())") == "hers\n"


def test_nobody_edits_their_own_log(hub, ada):
    (path,) = [each["path"] for each in ada.ask("GET", f"{PANEL}/logs")["logs"] if each["id"] == ada.kernel]
    assert "plan.txt" in hub.machine.output("cat", path, user="ada")
    for script in ('echo >> "$0"', 'rm "$0"', 'chmod u+w "$0"', 'mv "${0%/*}" "${0%/*}.old"'):
        assert hub.machine.run("sh", "-c", script, path, user="ada").returncode, script
    assert ada.ask("GET", f"{PANEL}/logs/{ada.kernel}/verify")["status"] == "intact"


def test_nobody_gets_what_they_cannot_read(hub, ada, bob):
    hub.machine.output("install", "-d", "-m", "755", "/home/ada/work/inner", user="ada")
    for text, words in (
        ('mounts = ["/home/ada/work"]', "/home/ada/work"),
        ('project = "/home/ada/work/inner"', "Permission denied"),
        ('secrets.KEY = {file = "/etc/roots-own", hosts = ["allowed.example.org"]}', "Permission denied"),
    ):
        hub.configure("bob", text)
        assert words in hub.refusal(bob)


def test_ceilings_and_quotas_hold_and_the_administrator_sees_all(hub, ada, bob):
    hub.configure("bob", 'memory = "8GiB"\nallow_hosts = ["other.example.org"]')
    first, second = (bob.ask("POST", "api/kernels", path="")["id"] for _ in range(2))
    status = bob.ask("GET", f"{PANEL}/kernels/{first}")["status"]
    assert (status["memory_limit"], status["allow_hosts"], status["weaker"]) == (512 << 20, [], [])
    refused = bob.call("POST", f"{PANEL}/kernels/{first}/allow", host="other.example.org")
    assert refused.status_code == 409 and "ceiling" in refused.text
    assert "quota" in hub.refusal(bob)

    listed = map(json.loads, hub.machine.output("jupyter-sandbox", "ps", "--json").splitlines())
    assert {each["id"] for each in listed} >= {ada.kernel, first, second}
