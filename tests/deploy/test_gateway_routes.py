"""The panel's routes through a real gateway: who gets in, to which kernels, and the notebooks' marks."""

import json
import sys
from contextlib import closing

import pytest
import requests
import websocket

from kernel_provisioner.notebook_marks import Marks
from kernel_provisioner.server.gateway import _routes
from kernel_provisioner.server.route import ID
from tests.deploy.gateway import GATEWAY, ROUTES, Gateway
from tests.deploy.service import Service
from tests.deploy.web import Api
from tests.kernels import PATIENCE, command, eventually
from tests.server.jupyter import Server
from tests.server.test_trust import is_marked, is_trusted, notebook, save

UNLOCKED = [*GATEWAY[:-1], "--api=kernel_provisioner.server"]


def paths(kernel_id):
    """Each route of a gateway's that names a kernel, other than its status."""
    found = [path.replace(ID, kernel_id).partition("(")[0] for path, _ in _routes() if ID in path]
    return [each + "1" * each.endswith("/") for each in found if each != f"kernels/{kernel_id}"]


def listed(ask):
    return [each["id"] for each in ask("logs")["logs"]], [each["id"] for each in ask("staged")["kernels"]]


def assert_unreached(call, kernel_id):
    assert call("GET", f"kernels/{kernel_id}").json() == {"kind": "unknown"}
    for path in paths(kernel_id):
        for method in ("GET", "POST")[: 1 if path.endswith(("questions", "export")) else 2]:
            response = call(method, path)
            assert response.status_code == 404, (method, path, response.text)
            assert path.endswith("questions") or "no such kernel" in response.json()["message"]


def routes_of(gateway):
    return lambda method, path, /, **body: gateway.call(method, ROUTES + path, **body)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The laptop's. Its project is the gateway's too, as with Lima."""
    (folder := tmp_path_factory.mktemp("laptop")).joinpath("project/sub").mkdir(parents=True)
    return folder


@pytest.fixture(scope="module")
def policy(folder):
    (policy := folder / "gateway.toml").write_text(
        'isolation = "gvisor"\npool_size = 0\npreload = "off"\ncheckpoints = "manual"\npersist = ["home"]\n'
    )
    return policy


@pytest.fixture(scope="module")
def gateway(sandbox_home, folder, policy):
    environ = {"JUPYTER_SANDBOX_POLICY": str(policy)}
    with Gateway(folder / "project", environ=environ, base="far/away/") as gateway:
        yield gateway


def laptop_in(folder, gateway):
    environment = {"JUPYTER_SANDBOX_HOME": str(folder / "state"), "JUPYTER_GATEWAY_AUTH_TOKEN": gateway.token}
    return Server(folder, [f"--gateway-url={gateway.url}"], environment)


@pytest.fixture(scope="module")
def laptop(folder, gateway):
    laptop = laptop_in(folder, gateway)
    yield laptop
    laptop.stop()


@pytest.fixture(scope="module")
def kernel(laptop):
    save(laptop, "sub/a.ipynb", notebook())
    session = {"path": "sub/a.ipynb", "name": "a.ipynb", "type": "notebook"}
    return laptop.post("/api/sessions", **session, kernel={"name": "sandboxed-python"})["kernel"]["id"]


@pytest.fixture(scope="module")
def staged(gateway, policy):
    """An ended kernel of another client of the gateway, with staged changes."""
    usual = policy.read_text()
    policy.write_text(usual + 'project_mode = "staged"\n')
    staged = gateway.ask("POST", "api/kernels")["id"]
    policy.write_text(usual)
    gateway.run(staged, "open('staged.txt', 'w').close()")
    gateway.ask("DELETE", f"api/kernels/{staged}")
    return staged


def test_a_laptop_uses_the_routes(gateway, laptop, kernel):
    beside = laptop.project / "sub"
    assert gateway.run(kernel, "import os; open('made', 'w').close(); print(os.getcwd())") == f"{beside}\n"
    answer = laptop.get(f"kernels/{kernel}")
    assert (answer["kind"], answer["gateway"], answer["status"]["id"]) == ("running", gateway.place, kernel)

    assert laptop.post(f"kernels/{kernel}/allow", host="a.invalid")["allow_hosts"] == ["a.invalid"]
    assert laptop.post(f"kernels/{kernel}/revoke", host="a.invalid")["allow_hosts"] == []
    refusal = laptop.call("POST", f"kernels/{kernel}/allow", json={})
    assert refusal.status_code == 400 and "`host`" in refusal.json()["message"]
    assert "home" in laptop.get(f"kernels/{kernel}/persisted")["sizes"]
    assert gateway.place in laptop.get(f"kernels/{kernel}/ports")["obstacle"]
    assert gateway.call("POST", f"{ROUTES}kernels/{kernel}/forward", port=8000).status_code == 404

    job = laptop.call("POST", f"kernels/{kernel}/checkpoint?wait=0", json={"label": "one"})
    assert job.status_code == 202
    assert eventually(lambda: laptop.get(f"kernels/{kernel}/outcome", **job.json()).get("checkpoint"))

    (beside / "made").write_text("edited")
    refusal = laptop.call("POST", f"logs/{kernel}/undo", json={"cell": 1})
    assert refusal.status_code == 409 and refusal.json()["conflicts"][0]["path"] == "sub/made"
    assert laptop.post(f"logs/{kernel}/undo", cell=1, force=True)["restored"] == 1
    assert not (beside / "made").exists()

    (export := laptop.project.with_name("export")).write_bytes(
        laptop.call("GET", f"logs/{kernel}/export").content
    )
    assert json.loads(command("audit", "verify", str(export), "--json").stdout)["status"] == "intact"


def test_only_the_tokens_header_gets_in(gateway, kernel):
    with requests.Session() as browser:
        browser.trust_env = False
        assert browser.get(f"{gateway.url}api/kernels?token={gateway.token}").ok and browser.cookies
        for path in ("logs", "staged", "marks", "marks/clear", f"kernels/{kernel}", *paths(kernel)):
            for method in ("GET", "POST", "OPTIONS"):
                for headers in ({}, {"Authorization": "token wrong", "Origin": "http://other.invalid"}):
                    response = browser.request(method, gateway.url + ROUTES + path, headers=headers)
                    assert response.status_code == 401, (method, path)
                    assert "Access-Control-Allow-Origin" not in response.headers


def test_the_laptops_own_login_guards_the_questions(laptop, kernel):
    url = f"ws{laptop.url.removeprefix('http')}{ROUTES}kernels/{kernel}/questions"
    login, options = {"Authorization": f"token {laptop.token}"}, {"http_no_proxy": ["127.0.0.1"]}
    with closing(websocket.create_connection(url, PATIENCE, header=login, **options)) as questions:
        assert json.loads(questions.recv()) == {"questions": []}
    for header in ({}, login | {"X-Refuse": "write sandbox"}):
        with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
            websocket.create_connection(url, PATIENCE, header=header, **options)


def test_a_server_reaches_only_the_kernels_that_it_started(gateway, laptop, kernel, staged):
    other = gateway.ask("POST", "api/kernels")["id"]
    assert staged in listed(lambda path: gateway.ask("GET", ROUTES + path))[1]
    laptop.call("POST", "/api/kernels", json={"kernel_id": staged})  # Jupyter then holds that id as its own.
    assert listed(laptop.get) == ([kernel], [])
    for kernel_id in (other, staged):
        assert_unreached(laptop.call, kernel_id)
    refusal = laptop.call("POST", f"kernels/{kernel}/persisted/clear")
    assert refusal.status_code == 409 and other[:8] in refusal.text and other not in refusal.text
    gateway.ask("DELETE", f"api/kernels/{other}")


def test_a_kernel_belongs_to_the_token_that_started_it(gateway, kernel, staged):
    """These gateways have the first one's Unix user, state directory and project, and are not locked down."""
    with Gateway(gateway.project, UNLOCKED) as other:
        assert listed(lambda path: other.ask("GET", ROUTES + path)) == ([], [])
        for kernel_id in (kernel, staged):
            assert_unreached(routes_of(other), kernel_id)
            refusal = other.call("POST", "api/kernels", name="sandboxed-python", kernel_id=kernel_id)
            assert refusal.status_code == 403 and "cannot choose the id" in refusal.text
    with Gateway(gateway.project, UNLOCKED, gateway.token) as same:
        assert same.ask("POST", f"{ROUTES}logs/{staged}/apply")["applied"] == 1
        assert (gateway.project / "staged.txt").exists()


def test_without_a_token_it_serves_nothing(gateway):
    with Gateway(gateway.project, UNLOCKED, token="") as open_to_all:
        response = Api(open_to_all.url, "").call("GET", f"{ROUTES}logs")
    assert response.status_code == 501 and "KG_AUTH_TOKEN" in response.text


def test_the_laptop_heeds_the_gateways_marks(sandbox_home, gateway, laptop, kernel):
    save(laptop, "sub/b.ipynb", notebook())
    assert is_trusted(laptop, "sub/b.ipynb")
    gateway.run(kernel, "text = open('b.ipynb').read(); open('b.ipynb', 'w').write(text)")
    assert is_marked(laptop, "sub/b.ipynb") and not is_trusted(laptop, "sub/b.ipynb")
    assert laptop.call("PATCH", "/api/contents/sub/b.ipynb", json={"path": "c.ipynb"}).ok
    assert not is_trusted(laptop, "c.ipynb")

    marked = str(laptop.project / "c.ipynb")
    assert routes_of(gateway)("POST", "marks/clear", path=marked, sha256="other").status_code == 409
    seen = laptop.get("/api/contents/c.ipynb", hash=1)["hash"]
    laptop.post("notebooks/clear", path="c.ipynb", hash=seen)
    assert is_trusted(laptop, "c.ipynb")

    Marks(sandbox_home).add(outside := str(laptop.project.with_name("outside.ipynb")))
    assert gateway.ask("GET", f"{ROUTES}marks?path={outside}") == {"written": None}
    assert routes_of(gateway)("POST", "marks/clear", path=outside, sha256="").ok
    assert Marks(sandbox_home).written(outside)


def test_a_log_follows_its_notebook_and_outlasts_the_laptops_server(folder, gateway, laptop, kernel):
    """This ends the module's laptop, so it comes after the others that use it."""
    for old, new in (("sub/a.ipynb", "renamed.ipynb"), ("renamed.ipynb", "sub/a.ipynb")):
        assert laptop.call("PATCH", f"/api/contents/{old}", json={"path": new}).ok
        eventually(lambda new=new: laptop.get("logs")["logs"][0]["contents_path"] == new)
    laptop.stop()
    again = laptop_in(folder, gateway)
    try:
        (log,) = again.get("logs")["logs"]
        assert (log["id"], log["contents_path"]) == (kernel, "sub/a.ipynb")
        assert again.get(f"logs/{kernel}/verify")["status"] == "intact"
    finally:
        again.stop()


def test_under_the_machines_service_each_user_has_a_gateway():
    settings = '[service]\n[defaults]\nisolation = "gvisor"\npreload = "off"\npool_size = 0\n'
    locked = "--KernelGatewayApp.kernel_spec_manager_class=kernel_provisioner.server.lockdown.SandboxedOnly"
    with Service(settings + '[ceilings]\nallow_hosts = ["a.invalid"]\n') as service:
        argv = [service.python if each == sys.executable else each for each in (*GATEWAY[:-1], locked)]
        ada, bob = service.user(61501), service.user(61502)
        with (
            Gateway(ada.project, argv, "same", popen=ada.popen) as hers,
            Gateway(bob.project, argv, "same", popen=bob.popen) as his,
        ):
            kernel = hers.ask("POST", "api/kernels")["id"]
            hers.run(kernel, "open('made', 'w').close()")
            assert_unreached(routes_of(his), kernel)
            assert routes_of(hers)("POST", f"kernels/{kernel}/allow", host="a.invalid").ok
            assert routes_of(hers)("POST", f"kernels/{kernel}/allow", host="b.invalid").status_code == 409
            hers.ask("DELETE", f"api/kernels/{kernel}")
            assert hers.ask("POST", f"{ROUTES}logs/{kernel}/undo", cell=1)["restored"] == 1
            assert not (ada.project / "made").exists()
