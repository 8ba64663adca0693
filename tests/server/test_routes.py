"""The routes, on one real server. They are one module so that it starts once."""

import json
import subprocess
import sys

import psutil
import pytest

from kernel_provisioner import audit
from kernel_provisioner.server import changes, checkpoints, kernels, logs, ports, questions, staged
from kernel_provisioner.server.route import ID, Route
from tests.kernels import PATIENCE, ROOT, eventually
from tests.server.logs import add_cell, file, writing

ROUTES = [
    (
        "GET" if route.act is Route.act else "POST",
        path.replace(ID, "some-id").partition("(")[0],
        route.resource,
    )
    for module in (kernels, logs, changes, checkpoints, ports, questions, staged)
    for path, route in (module.ROUTES[:1] if module is questions else module.ROUTES)
]
ROUTES = [(method, path + "1" * path.endswith("/"), resource) for method, path, resource in ROUTES]


@pytest.fixture(scope="module")
def running(server):
    """The id of a sandboxed kernel that the server started, and a function that runs a cell in it."""
    kernel_id = server.start_kernel("sandboxed-python")
    client = server.client(kernel_id)

    def run(code):
        reply = client.execute(code, reply=True, timeout=PATIENCE)["content"]
        assert reply["status"] == "ok", reply
        return max(group["cell"] or 0 for group in server.get(f"logs/{kernel_id}/groups")["groups"])

    yield kernel_id, run
    client.stop_channels()
    server.call("DELETE", f"/api/kernels/{kernel_id}")


# Who may call


@pytest.mark.parametrize(("method", "path", "resource"), ROUTES)
def test_each_route_needs_a_login_and_consent(server, method, path, resource):
    xsrf = {"cookies": {"_xsrf": "abcd"}, "headers": {"X-XSRFToken": "abcd"}}
    assert server.call(method, path, token=False, **xsrf).status_code == 403
    action = "read" if method == "GET" else "write"
    for refused in ("sandbox", resource):
        assert server.call(method, path, headers={"X-Refuse": f"{action} {refused}"}).status_code == 403
    assert server.call(method, path).status_code in (200, 400, 404)
    assert server.call("POST" if method == "GET" else "GET", path).status_code == 405


@pytest.mark.parametrize("path", [path for method, path, _ in ROUTES if method == "POST"])
def test_a_login_cookie_alone_changes_nothing(server, path):
    cookies = {each.name: each.value for each in server.call("GET", "logs").cookies}
    assert server.call("GET", "logs", token=False, cookies=cookies).ok
    response = server.call("POST", path, token=False, cookies=cookies)
    assert response.status_code == 403
    assert "xsrf" in response.text.lower()


def test_only_a_page_that_may_answer_is_asked(server, running):
    def handshake(**options):
        headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
        headers |= {"Sec-WebSocket-Key": "A" * 22 + "==", **options.pop("headers", {})}
        with server.call(
            "GET", f"kernels/{running[0]}/questions", headers=headers, stream=True, **options
        ) as got:
            return got.status_code

    assert handshake() == 101
    assert handshake(token=False) == 403
    for refused in ("sandbox", "kernels"):
        assert handshake(headers={"X-Refuse": f"write {refused}"}) == 403
    cookies = {each.name: each.value for each in server.call("GET", "logs").cookies}
    assert handshake(token=False, cookies=cookies) == 101
    assert handshake(token=False, cookies=cookies, headers={"Origin": "http://other.invalid"}) == 403


def test_the_docs_list_each_route():
    text = (ROOT / "docs/panel.md").read_text()
    for method, path, _ in ROUTES:
        assert f"`{method} {path.replace('some-id', 'ID').replace('/1', '/SEQ')}`" in text


@pytest.mark.parametrize("bad", ["..%2Fkeys%2Faudit", ".hidden", "a%00b", "a%2Fb", "a%0A", "a" * 129])
def test_an_id_that_is_no_name_reaches_no_route(server, bad):
    for path in (f"kernels/{bad}", f"logs/{bad}/export", f"logs/{bad}/changes"):
        assert server.call("GET", path).status_code == 404


def test_polling_does_not_count_as_activity(server):
    before = server.get("/api/status")["last_activity"]
    server.get("logs")
    assert server.get("/api/status")["last_activity"] == before


# Logs


def test_following_a_log_gives_each_record_once(server, sandbox_home):
    with writing(sandbox_home) as (kernel_id, log):
        add_cell(log, 1, [file(f"f{n}") for n in range(250)], code="make()")
        first = server.get(f"logs/{kernel_id}/groups")
        assert server.get(f"logs/{kernel_id}/groups", after=first["seq"])["groups"] == []
        add_cell(log, 2, [file(".git/config", "write", "denied")])
        second = server.get(f"logs/{kernel_id}/groups", after=first["seq"])
    assert [(each["cell"], each["counts"]) for each in second["groups"]] == [(2, {"blocked": 1})]
    group = first["groups"][1]
    assert (group["title"], group["cell_id"], group["counts"]) == ("make()", "id-1", {"files": 250})
    pages = [server.get(f"logs/{kernel_id}/rows", cell=1, after=seq - 1)["rows"] for seq in group["pages"]]
    assert [row["path"] for page in pages for row in page] == [f"f{n}" for n in range(250)]
    found = server.get(f"logs/{kernel_id}/groups", text="F24", type="file")["groups"]
    assert [(each["cell"], each["rows"]) for each in found] == [(1, 11)]


def test_a_long_log_is_read_in_strides(server, sandbox_home):
    with writing(sandbox_home) as (kernel_id, log):
        add_cell(log, 1, [file("same", "write")] * logs._STRIDE)
    first = server.get(f"logs/{kernel_id}/groups")
    rest = server.get(f"logs/{kernel_id}/groups", after=first["seq"])
    assert (first["more"], rest["more"]) == (True, False)
    assert [(each["rows"], each["counts"]) for each in rest["groups"]] == [(logs._STRIDE, {"files": 1})]


def test_a_huge_record_is_clipped(server, sandbox_home):
    with writing(sandbox_home) as (kernel_id, log):
        add_cell(log, 1, [("exec", {"argv": ["x" * 1000] * 1000, "pid": 7})], code="#" * 1_000_000)
    (row,) = server.get(f"logs/{kernel_id}/rows", cell=1)["rows"]
    assert row["clipped"] and row["pid"] == 7 and len(json.dumps(row)) < 5_000
    record = server.get(f"logs/{kernel_id}/records/2")
    assert record["clipped"] and 10_000 < len(record["code"]) < 200_000
    assert server.call("GET", f"logs/{kernel_id}/records/99").status_code == 404


def test_an_export_verifies_and_an_edited_log_is_not_exported(server, sandbox_home, tmp_path):
    (server.project / "report.ipynb").touch()
    with writing(sandbox_home, notebook=str(server.project / "report.ipynb")) as (kernel_id, log):
        add_cell(log, 1, [file("evidence")])
    listed = server.get("logs")["logs"][0]
    assert (listed["id"], listed["contents_path"]) == (kernel_id, "report.ipynb")
    assert server.get(f"logs/{kernel_id}/verify")["status"] == "intact"
    (tmp_path / "export").write_bytes(server.call("GET", f"logs/{kernel_id}/export").content)
    assert audit.verify(sandbox_home, tmp_path / "export").records == 4

    assert server.get(f"logs/{kernel_id}/groups")["seq"] == 4
    path = audit.log_path(sandbox_home, kernel_id)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))
    assert server.get(f"logs/{kernel_id}/groups", after=4)["seq"] == 2
    assert server.get(f"logs/{kernel_id}/verify")["status"] == "tampered"
    assert server.call("GET", f"logs/{kernel_id}/export").status_code == 409


@pytest.mark.parametrize("query", ["after=-1", "after=x", "limit=101", "type=nonsense", "cell=0"])
def test_a_bad_query_is_refused(server, query):
    response = server.call("GET", f"logs/some-id/rows?{query}")
    assert response.status_code == 400
    assert query.partition("=")[0] in response.json()["message"]


# Kernels


def test_only_a_warden_makes_a_kernel_sandboxed(server, running, sandbox_home):
    status = server.get(f"kernels/{running[0]}")["status"]
    assert (status["isolation"], status["project"]) == ("gvisor", str(server.project))
    assert server.get(f"kernels/{running[0][:8]}") == server.get("kernels/last") == {"kind": "unknown"}
    assert server.call("POST", "kernels/last/stop").status_code == 404

    plain = server.start_kernel("python3")
    audit.AuditLog.open(sandbox_home, plain, max_size=None).close()  # As its code could.
    assert server.get(f"kernels/{plain}") == {"kind": "plain"}


def test_allow_revoke_and_extend(server, running):
    kernel = f"kernels/{running[0]}"
    assert server.post(f"{kernel}/allow", host="once.test")["saved_in"] is None
    assert server.post(f"{kernel}/allow", host="ever.test", always=True)["saved_in"] == str(server.policy)
    assert server.call("POST", f"{kernel}/allow", json={"host": "*", "always": True}).status_code == 409
    assert 'allow_hosts = ["ever.test"]' in server.policy.read_text()
    assert server.post(f"{kernel}/revoke", host="once.test") == {"allow_hosts": ["ever.test"]}

    before = server.get(kernel)["status"]["time_left"]
    server.post(f"{kernel}/extend", setting="lifetime", seconds=3600)
    assert server.get(kernel)["status"]["time_left"] > before
    idle = server.call("POST", f"{kernel}/extend", json={"setting": "cell_timeout", "seconds": 1})
    assert (idle.status_code, idle.json()) == (409, {"message": "No cell is running."})


def test_one_rule_of_a_host_is_revoked_alone_and_localhost_is_explained(server, running):
    kernel, rules = f"kernels/{running[0]}", {"db.test", "db.test:5432", "db.test:6379"}
    for rule in rules:
        server.post(f"{kernel}/allow", host=rule)
    assert rules - set(server.post(f"{kernel}/revoke", host="db.test", exact=True)["allow_hosts"]) == {
        "db.test"
    }
    assert not rules & set(server.post(f"{kernel}/revoke", host="db.test")["allow_hosts"])

    refusal = server.call("POST", f"{kernel}/allow", json={"host": "localhost:51789", "always": True})
    assert refusal.status_code == 409 and "allow host.internal:51789," in refusal.json()["message"]
    assert "localhost" not in server.policy.read_text()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("kernels/ID/allow", b"\xff"),
        ("kernels/ID/allow", b"[]"),
        ("kernels/ID/allow", b'{"host": "a.test", "always": "no"}'),
        ("kernels/ID/extend", b'{"setting": "memory", "seconds": 1}'),
        ("kernels/ID/extend", b'{"setting": "lifetime", "seconds": -1}'),
        ("logs/ID/undo", b"{}"),
        ("logs/ID/undo", b'{"cell": 1, "redo": true}'),
    ],
)
def test_a_bad_body_is_refused(server, running, path, body):
    assert server.call("POST", path.replace("ID", running[0]), data=body).status_code == 400


def test_diff_undo_and_redo(server, running):
    kernel_id, run = running
    notes = server.project / "notes.txt"
    notes.write_text("old\n")
    cell = run("open('notes.txt', 'w').write('new\\n')")
    run("open('later.txt', 'w').close()")
    (own,) = server.get(f"logs/{kernel_id}/changes", cell=cell, only="true")["changes"]
    assert (own["path"], own["diff"]) == ("notes.txt", "@@ -1,1 +1,1 @@\n-old\n+new\n")
    since = server.get(f"logs/{kernel_id}/changes", cell=cell)
    assert (since["total"], since["by_later_cells"]) == (2, 1)

    notes.write_text("the user's own\n")
    refused = server.call("POST", f"logs/{kernel_id}/undo", json={"cell": cell})
    assert [each["path"] for each in refused.json()["conflicts"]] == ["notes.txt"]
    assert server.post(f"logs/{kernel_id}/undo", cell=cell, force=True)["restored"] == 2
    assert notes.read_text() == "old\n"
    server.post(f"logs/{kernel_id}/undo", redo=True)
    assert notes.read_text() == "the user's own\n"
    logged = server.get(f"logs/{kernel_id}/rows", type="policy", text="undo")["rows"]
    assert len(logged) == 2


def test_stop_ends_another_programs_kernel(server, start):
    kernel = start()
    busy = kernel.begin("import time; time.sleep(600)")
    assert server.get(f"kernels/{kernel.id}")["status"]["state"] == "busy"
    server.post(f"kernels/{kernel.id}/stop")
    assert server.get(f"kernels/{kernel.id}")["kind"] == "stopped"
    assert kernel.result(busy).error == "SandboxLost"
    assert eventually(lambda: kernel.records("sandbox")[-1].get("reason")) == "killed"


def test_the_routes_for_a_gateway_need_nothing_of_linux():
    code = (
        "import sys; from kernel_provisioner.server import elsewhere, trust;"
        "from kernel_provisioner.server.remote import marks, routes;"
        "print(*(name for name in sys.modules if name.startswith('kernel_provisioner.')))"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.split(".")[1] for name in loaded.split()} == {"errors", "locations", "server"}


def test_a_stalled_warden_is_a_conflict_for_its_own_kernel_alone(server, running):
    other = server.start_kernel("sandboxed-python")
    warden = psutil.Process(server.get(f"kernels/{other}")["status"]["pid"])
    warden.suspend()
    try:
        response = server.call("GET", f"kernels/{other}")
        assert response.status_code == 409 and "did not answer within 3 s" in response.text
        assert server.get(f"kernels/{running[0]}")["kind"] == "running"
    finally:
        warden.resume()
        server.call("DELETE", f"/api/kernels/{other}")
