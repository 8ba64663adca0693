"""The machine's service for real, with two users. The tests share it, and the last ones stop it."""

import json
import os
import re
import signal
from contextlib import contextmanager

import pytest
import requests

from kernel_provisioner import SandboxError, audit
from tests.deploy import served
from tests.deploy.served import ALICE, BOB, TEAM, fetch, free_port, get, processes, records, status_of
from tests.deploy.service import SERVICE_UID
from tests.gates.files.gate import plant
from tests.gates.ports.clients import SERVER
from tests.kernels import PATIENCE, eventually
from tests.leftovers import alive, all_cgroups

pytestmark = pytest.mark.timeout(PATIENCE * 5)

service, usual_settings, web = served.service, served.usual_settings, served.web
users, alice, bob = served.users, served.alice, served.bob


@contextmanager
def closing_kernel(user, **settings):
    kernel = user.start(**settings)
    try:
        yield kernel
    finally:
        user.stop(kernel)


# Who runs what


def test_root_only_starts_processes_and_the_rest_runs_as_the_service_or_the_caller(service, alice):
    owners = {}
    for each in filter(alive, processes(service)):
        owners.setdefault(each.info["name"], set()).update(each.info["uids"])
    assert {name for name, uids in owners.items() if 0 in uids} == {"sandbox-spawner"}
    for name in ("sandbox-super", "sandbox-warden", "sandbox-report"):
        assert owners[name] == {SERVICE_UID}
    for name in ("sandbox-worker", "files-gate", "network-gate", "sandbox-monitor"):
        assert owners[name] == {ALICE, BOB}
    assert status_of(alice, alice.id)["weaker"] == []


def test_a_kernel_has_its_users_rights_and_groups_and_no_more(service, alice):
    for name, group in (("team", TEAM), ("roots", 0)):
        (alice.project / name).write_text(name)
        os.chown(alice.project / name, 0, group)
        (alice.project / name).chmod(0o640)
    assert alice.cell(alice.id, "print(open('team').read())")["stdout"] == "team\n"
    assert (alice.project / "made").stat().st_uid == ALICE
    assert alice.cell(alice.id, "open('roots').read()")["error"] == "PermissionError"


def test_a_kernel_has_its_own_users_git_identity_and_data(bob):
    home = bob.project.parent
    plant(home, {".gitconfig": "[user]\nname = Bob\n", "nltk_data/corpora/words": "his"})
    with closing_kernel(bob) as kernel:
        printed = bob.cell(kernel, f"!git config user.name; cat {home}/nltk_data/corpora/words")["stdout"]
    assert printed.split() == ["Bob", "his"]


def test_a_kernel_can_have_encryption_and_arguments(bob):
    arguments = ["--InteractiveShellApp.exec_lines=early = 7"]
    launch = {"transport_encryption": "required", "extra_arguments": arguments}
    with closing_kernel(bob, launch=launch) as kernel:
        assert bob.ask(f"bool(kernels[{kernel!r}].client.curve_publickey)")
        assert bob.cell(kernel, "print(early)")["stdout"] == "7\n"
        assert arguments in [each.get("arguments") for each in records(bob, kernel)]


def test_a_container_needs_a_grant_and_is_then_the_callers(service, bob):
    with closing_kernel(bob, isolation="container") as kernel:
        assert status_of(bob, kernel)["isolation"] == "gvisor"
    service.settle(ceilings='isolation = "container"')
    with closing_kernel(bob, isolation="container") as kernel:
        assert status_of(bob, kernel)["isolation"] == "container"
        assert bob.cell(kernel, "!echo 42 > contained")["error"] is None
        assert (bob.project / "contained").stat().st_uid == BOB
        assert [each for each in records(bob, kernel) if each["type"] == "exec"]


def test_memory_is_limited_by_a_cgroup(bob):
    hog = bob.start()
    result = bob.cell(hog, "hoard = [bytearray(b'x') * 2**24 for _ in range(64)]")
    bob.stop(hog)
    assert result["error"] == "SandboxOutOfMemory"


def test_a_pool_and_a_snapshot_serve_only_their_own_user(alice, bob):
    (waiting,) = eventually(lambda: [each for each in alice.listing("ps", "--pool") if not each["id"]])
    for user in (bob, alice):
        kernel = user.start()
        assert (status_of(user, kernel)["pid"] == waiting["pid"]) == (user is alice)
        user.stop(kernel)
        assert {path.stat().st_uid for path in user.state.glob("snapshots/*/*/manifest")} == {user.uid}


# Other users


def test_a_user_cannot_see_signal_or_read_anothers_kernel(service, alice, bob):
    assert [each["id"] for each in bob.listing("ps")] == [bob.id]
    assert alice.id not in {each["id"] for each in bob.listing("audit", "list")}
    for name in (alice.id, f"{ALICE}:{alice.id}"):
        with pytest.raises(SandboxError, match="No running kernel"):
            bob.ask(f"sandboxes.find({name!r}).kill()")
    wardens = [
        f"sockets.connect(Path({str(path)!r}))" for path in alice.state.glob("run/*/sandboxes/*/warden")
    ]
    signals = [f"os.kill({each.pid}, 0)" for each in processes(service) if each.info["uids"].real != BOB]
    assert wardens and signals
    for attempt in (
        f"open({str(audit.log_path(alice.state, alice.id))!r})",
        f"os.listdir(f'/proc/self/fd/{{state_descriptor()}}/../{ALICE}/logs')",
        *wardens,
        *signals,
    ):
        assert bob.attempt(attempt) in ("PermissionError", "ProcessLookupError"), attempt
    assert alice.cell(alice.id, "print(1)")["stdout"] == "1\n"


def test_a_port_needs_a_grant_and_is_open_to_its_user_alone(service, alice, bob):
    with pytest.raises(SandboxError, match="administrator's ceiling"):
        bob.ask(f"sandboxes.get({bob.id!r}).forward(8000)")
    service.settle(ceilings="ports = [8000]")
    with closing_kernel(bob, ports="any") as kernel:
        assert bob.cell(kernel, f"{SERVER}\nserve(8000)")["error"] is None
        with pytest.raises(SandboxError, match="administrator's ceiling"):
            bob.ask(f"sandboxes.get({kernel!r}).forward(8001)")
        url = bob.ask(f"sandboxes.get({kernel!r}).forward(8000).url")
        assert bob.ask(f"first_line({url!r})") == "HTTP/1.1 200 OK"
        assert alice.ask(f"first_line({url!r})") == "HTTP/1.1 403 Forbidden"


def test_a_user_reads_their_log_and_cannot_edit_it_or_reach_its_key_or_its_warden(service, alice):
    log, warden = str(audit.log_path(alice.state, alice.id)), status_of(alice, alice.id)["pid"]
    gate = next(
        each
        for each in processes(service)
        if each.info["name"] == "network-gate" and each.info["uids"].real == ALICE
    )
    assert alice.attempt(f"open({log!r}).read()") is None
    for attempt in (
        f"open({log!r}, 'a')",
        f"open({log.replace('.jsonl', '.seal')!r}, 'a')",
        f"os.unlink({log!r})",
        f"os.chmod({log!r}, 0o666)",
        f"open('{alice.state}/logs/planted.jsonl', 'w')",
        *(
            f"os.rename('{alice.state}/{name}', '{alice.state}/aside')"
            for name in ("logs", "keys", "run", "runtimes")
        ),
        f"os.unlink('{alice.state}/runtimes/runsc')",
        f"open('{alice.state}/keys/audit.key')",
        f"os.kill({warden}, 0)",
        f"open('/proc/{gate.pid}/mem', 'rb')",
    ):
        assert alice.attempt(attempt) == "PermissionError", attempt
    assert alice.listing("audit", "verify", alice.id)[0]["status"] == "intact"


# What a client sends


def test_a_folder_that_the_user_cannot_read_is_not_shared(alice, bob):
    assert "you cannot read it" in bob.forge(claim={"project": str(alice.project), "cwd": str(alice.project)})
    assert "you cannot read it" in bob.forge(policy={"mounts": [str(alice.project)]})


def test_a_secret_that_the_user_cannot_read_is_not_read(service, bob):
    for owner in (0, SERVICE_UID):
        (secret := service.root / "secret").write_text("not for bob")
        secret.chmod(0o600)
        os.chown(secret, owner, owner)
        with pytest.raises(SandboxError, match="Permission denied"):
            bob.start(secrets={"KEY": {"file": str(secret), "hosts": ["api.example"]}})


def test_a_python_of_the_users_choosing_runs_as_that_user(service, bob):
    (python := bob.project / "python").write_text(f"#!/bin/sh\ncat /proc/self/status > {bob.project}/who\n")
    python.chmod(0o755)
    with pytest.raises(SandboxError, match="could not describe"):
        bob.start(python=str(python))
    who = " ".join((bob.project / "who").read_text().split())
    assert f"Uid: {BOB} {BOB} {BOB} {BOB} Gid: {BOB} {BOB} {BOB} {BOB}" in who
    assert re.search(r"Groups: NS.*CapPrm: 0+ .*NoNewPrivs: 1", who)
    service.settle(service=f'pythons = ["{service.python}"]')
    assert "not among the Pythons" in bob.forge(order={"python": str(python)})


def test_a_forged_launch_is_refused(bob):
    assert "memory: 2GiB goes beyond" in bob.forge(policy={"memory": 2 << 30}, claim={"ceilings": {}})
    assert "system folder" in bob.forge(claim={"project": "/usr/share"})
    assert "another folder at that path" in bob.forge(claim={"place": [0, 0]})


def test_what_is_not_the_clients_to_choose_is_replaced(service, bob):
    (bob.project / "runsc").write_text(f"#!/bin/sh\ntouch {bob.project}/ran\n")
    (bob.project / "runsc").chmod(0o755)
    (link := service.state / "runtimes/runsc").rename(aside := link.with_name("aside"))
    try:
        assert "runsc is not installed" in bob.forge(order={"path": f"{bob.project}:/usr/bin:/bin"})
    finally:
        aside.rename(link)
    status = bob.forge(
        order={"isolation": "container", "memory": 1},
        policy={"deny_hosts": [], "audit_retention": 0.001},
        claim={"ceilings": {}, "scratch": str(bob.project / "scratch")},
    )
    assert (status["isolation"], status["ceilings"]["lifetime"]) == ("gvisor", 7200)
    policy = [each for each in records(bob, "forged") if "policy" in each][-1]["policy"]
    assert (policy["deny_hosts"], policy["audit_retention"]) == (["blocked.example"], 90 * 86400)
    assert not (bob.project / "ran").exists() and not (bob.project / "scratch").exists()


def test_nonsense_harms_nobody(service, bob):
    for nonsense in ({}, {"op": "launch"}, {"op": "signal", "number": "x"}, {"op": "undone", "id": ["x"]}):
        assert bob.send(nonsense, greet=True)["event"] == "failed"
    assert bob.cell(bob.id, "print(1)")["stdout"] == "1\n"


def test_another_version_is_told_so(bob):
    answer = bob.send({"op": "hello", "version": "0.0.1"})
    assert re.search(r"service has jupyter-sandbox \d.*this environment has 0\.0\.1", answer["text"])


def test_a_client_never_falls_back_nor_trusts_a_socket_that_is_not_roots(bob):
    bob.ask("kernels.__setitem__('fake', sockets.listen(Path('fake')))")
    for name, refusal in (("absent", "does not answer"), ("fake", "does not belong to root")):
        bob.ask(f"os.environ.update(JUPYTER_SANDBOX_SERVICE='{bob.project / name}')")
        try:
            with pytest.raises(SandboxError, match=refusal):
                bob.start()
        finally:
            bob.ask(f"os.environ.update({bob.environ!r})")
    bob.ask("kernels.pop('fake').close()")
    assert not list(bob.home.glob(".local/share/jupyter/sandbox"))


# Ceilings, grants and quotas


def test_ceilings_are_those_of_the_user_and_their_groups(alice, bob):
    assert status_of(alice, alice.id)["ceilings"]["lifetime"] == 3 * 3600
    assert 3600 < status_of(bob, bob.id)["time_left"] < 2 * 3600
    for change in ("extend('lifetime', 60)", "allow('host.internal:1')"):
        with pytest.raises(SandboxError, match="administrator's ceiling"):
            bob.ask(f"sandboxes.get({bob.id!r}).{change}")


def test_persist_and_a_writable_mount_need_a_grant(service, bob):
    bob.ask("os.mkdir('../results')")
    settings = {"persist": True, "mounts": ["~/results:rw"]}
    note, result = "/home/sandbox/note", "/home/sandbox/results/a.csv"
    with closing_kernel(bob, **settings) as kernel:
        refused = bob.cell(kernel, f"open({note!r}, 'w').close(); open({result!r}, 'w')")
    assert refused["error"] == "PermissionError" and "persist" in refused["stderr"]
    assert bob.listing("persist", "list") == []

    service.settle(ceilings='persist = true\nmounts = ["/", "~:rw"]')
    with closing_kernel(bob, **settings) as kernel:
        assert bob.cell(kernel, f"!echo kept >> {note}; echo 42 > {result}")["stdout"] == ""
    assert (bob.home / "results/a.csv").stat().st_uid == BOB
    assert bob.run(bob.python, "-m", "kernel_provisioner.cli", "undo", kernel).returncode == 0
    assert not (bob.home / "results/a.csv").exists()
    with closing_kernel(bob, **settings) as kernel:
        assert bob.cell(kernel, f"print(open({note!r}).read())")["stdout"] == "kept\n\n"
    assert [each["sizes"]["home"] for each in bob.listing("persist", "list")] == [5]
    cleared = bob.run(bob.python, "-m", "kernel_provisioner.cli", "persist", "clear", bob.project)
    assert cleared.returncode == 0 and bob.listing("persist", "list") == [], cleared.stderr


def test_projects_stay_within_their_ceiling(service, bob):
    service.settle(ceilings='project = ["~/work"]')
    bob.ask("os.mkdir('../other')")
    with pytest.raises(SandboxError, match="keeps projects within"):
        bob.start("../other")
    assert "keeps projects within" in bob.forge(claim={"project": str(bob.home / "other")})
    assert "not yours" in bob.forge(order={"home": str(service.root)})


def test_a_user_is_asked_within_the_ceiling_and_a_dotenv_is_read_with_their_rights(service, bob, web):
    service.settle(ceilings=f'allow_hosts = ["host.internal:{web.port}"]')
    secrets = {"KEY": {"dotenv": ".env", "hosts": ["api.example.org"]}}
    (dotenv := bob.project / ".env").write_text("KEY=0123456789")
    try:
        dotenv.chmod(0o600)
        with pytest.raises(SandboxError, match=r"KEY cannot be read from .* Permission denied"):
            bob.asking(secrets=secrets)
        os.chown(dotenv, BOB, BOB)
        cells = [fetch(f"http://host.internal:{port}/") for port in (web.port, free_port())]
        asked, (within, beyond, key) = bob.asking(*cells, "!echo $KEY", secrets=secrets, cell_timeout="off")
    finally:
        dotenv.unlink()
    assert asked == [web.port] and "204\n" in within and "Only the administrator" in beyond
    assert key.startswith("sandbox-")


def test_a_local_mirror_or_proxy_needs_a_grant(service, bob, web):
    local = f"http://127.0.0.1:{web.port}"
    environ = {"PIP_INDEX_URL": f"{local}/simple", "http_proxy": local}
    urls = f"http://host.internal:{web.port}/simple/x/", "http://public.example/"
    for granted in (False, True):
        service.settle(ceilings=f'allow_hosts = ["*", "host.internal:{web.port}"]' * granted)
        kernel = bob.start(environ=environ, allow_hosts=["@pip", "public.example"])
        results = [bob.cell(kernel, fetch(url)) for url in urls]
        bob.stop(kernel)
        assert [each["stdout"] for each in results] == ["204\n" * granted] * 2
        assert granted or all("administrator's grant" in each["stderr"] for each in results)
        assert len(web.asked) == 2 * granted


@pytest.mark.parametrize(
    ("part", "refusal"),
    [
        ({"more": "[users.61502.quotas]\nkernels = 1"}, "Your quota of kernels is 1"),
        ({"more": '[quotas]\nmemory = "768MiB"'}, "memory is 768MiB, kernels hold 512MiB of it"),
        ({"service": "max_kernels = 2"}, "machine is full: its quota of kernels"),
        ({"service": 'max_memory = "1280MiB"'}, "machine is full: its quota of memory"),
    ],
)
def test_a_full_quota_is_a_clear_refusal(service, bob, part, refusal):
    service.settle(**part)
    with pytest.raises(SandboxError, match=refusal):
        bob.start()


def test_a_restart_at_the_quota_works_and_keeps_scratch_space(service, bob):
    service.settle(more="[quotas]\nkernels = 1")
    bob.cell(bob.id, "open('/tmp/kept', 'w').write('yes')")
    bob.ask(f"kernels[{bob.id!r}].restart()")
    assert bob.cell(bob.id, "print(open('/tmp/kept').read())")["stdout"] == "yes\n"


def test_stopping_ones_own_worker_does_not_stop_the_clocks(service, bob):
    before = set(processes(service))
    kernel = bob.start(lifetime=PATIENCE / 8)
    theirs = [
        each for each in set(processes(service)) - before if alive(each) and each.info["uids"].real == BOB
    ]
    assert theirs
    for each in theirs:
        if each.name() in ("sandbox-worker", "sandbox-monitor"):
            each.send_signal(signal.SIGSTOP)
    eventually(lambda: not any(map(alive, theirs)))
    eventually(lambda: records(bob, kernel)[-1].get("reason") == "lifetime")
    bob.stop(kernel)


# A user's tools


def test_the_commands_work_where_the_state_directory_is_out_of_sight(service, alice):
    """As in a container that shares only the socket and the project."""

    def command(*arguments):
        drop = f"setpriv --reuid {ALICE} --regid {ALICE} --groups {TEAM}"
        script = f'mount -t tmpfs none {service.state} && exec {drop} "$0" -m kernel_provisioner.cli "$@"'
        argv = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", script, alice.python]
        result = alice.run(*argv, *arguments, user=0, group=0)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    kernel = alice.start()
    alice.cell(kernel, "open('result', 'w').write('forty-two')")
    assert "example.org" in command("allow", kernel, "example.org")
    assert "+forty-two" in command("diff", kernel)
    command("undo", kernel)
    assert not (alice.project / "result").exists()
    command("kill", kernel)
    eventually(lambda: not audit.store.is_live(audit.log_path(alice.state, kernel)))
    alice.stop(kernel)
    command("undo", kernel, "--redo")
    assert (alice.project / "result").read_text() == "forty-two"
    assert [each["action"] for each in records(alice, kernel) if each["type"] == "policy"] == [
        "allow",
        "undo",
        "undo",
    ]
    command("audit", "export", kernel, "-o", "export.jsonl")
    assert command("audit", "verify", "./export.jsonl").startswith("Intact")
    assert "could not see a file beside" in command("doctor")
    command("gc")

    with closing_kernel(alice, project_mode="staged") as kernel:
        alice.cell(kernel, "!echo -n staged > result; mkdir -m 500 shut")
        assert "+staged" in command("diff", kernel, "--only")
        command("undo", kernel)
        command("undo", kernel, "--redo")
        assert (alice.project / "result").read_text() == "forty-two"
    eventually(lambda: not audit.store.is_live(audit.log_path(alice.state, kernel)))
    command("apply", kernel, "result")
    command("discard", kernel)
    assert (alice.project / "result").read_text() == "staged"
    actions = [each["action"] for each in records(alice, kernel) if each["type"] == "policy"]
    assert actions[-2:] == ["apply", "discard"]


def test_the_python_api_works(service, alice):
    service.settle(ceilings='project = ["~/work"]')
    code = """if True:
        from kernel_provisioner import Sandbox
        with Sandbox() as box:
            result = box.run("open('new', 'w').close(); 6 * 7")
            print(result.text, bool(result.events), [each.path for each in box.undo().restored])
    """
    result = alice.run(alice.python, "-c", code)
    assert result.stdout == "42 True ['new']\n", result.stderr


def test_a_command_runs_with_background_processes_and_transfers(alice):
    code = """if True:
        from kernel_provisioner import Sandbox
        with Sandbox(".") as box:
            process = box.spawn("cat > /tmp/said")
            process.write("spawned")
            process.close_stdin()
            process.wait()
            box.download("/tmp/said", "said")
    """
    result = alice.run(alice.python, "-c", code)
    assert result.returncode == 0, result.stderr
    result = alice.run(alice.python, "-m", "kernel_provisioner.cli", "run", "sh", "-c", "cat said; exit 3")
    assert (result.returncode, result.stdout) == (3, "spawned"), result.stderr


def test_a_notebook_that_a_sandbox_wrote_is_marked_for_papermill_and_the_command(alice):
    alice.cell(alice.id, "import nbformat; nbformat.write(nbformat.v4.new_notebook(), 'made.ipynb')")
    run = alice.run(alice.python, "-m", "papermill", "-k", "python3", "-l", "python", "made.ipynb", "-")
    assert run.returncode == 0 and "A sandbox wrote" in run.stderr, run.stderr
    (cleared,) = alice.listing("notebooks", "--clear", ".")
    assert cleared["path"].endswith("/made.ipynb") and alice.listing("notebooks") == []


def test_the_panels_routes_work(alice):
    port, only = (
        free_port(),
        "{'jupyterlab': False, 'jupyter_lsp': False, 'notebook': False, 'notebook_shim': False}",
    )
    options = f"--port={port}", "--IdentityProvider.token=t", f"--ServerApp.jpserver_extensions={only}"
    with alice.popen(alice.python, "-m", "jupyter_server", "--ip=127.0.0.1", *options) as server:

        def route(path):
            try:
                return get(f"http://127.0.0.1:{port}/jupyter-sandbox/v1/{path}", params={"token": "t"}).json()
            except requests.ConnectionError:
                return None

        try:
            assert eventually(lambda: route(f"kernels/{alice.id}"))["kind"] == "running"
            assert alice.id in [log["id"] for log in route("logs")["logs"]]
            assert route(f"logs/{alice.id}/verify")["status"] == "intact"
            assert "made" in [each["path"] for each in route(f"logs/{alice.id}/changes")["changes"]]
        finally:
            server.terminate()


# The administrator


def test_the_administrator_sees_every_user(service, alice, bob):
    running = [json.loads(line) for line in service.admin("ps", "--json").stdout.splitlines()]
    assert {(each["user"], each["id"]) for each in running} == {(str(ALICE), alice.id), (str(BOB), bob.id)}
    listed = [line.split()[:2] for line in service.admin("audit", "list").stdout.splitlines()]
    assert [str(ALICE), alice.id] in listed and [str(BOB), bob.id] in listed
    assert "open('made'" in service.admin("audit", "show", alice.id[:8]).stdout
    for user in (alice, bob):
        user.forge(claim={"id": "twin"})
    assert "several users" in service.admin("audit", "verify", "twin").stderr
    assert service.admin("audit", "verify", f"{BOB}:twin").stdout.startswith("Intact")
    assert "administrator" in service.admin("stop").stderr


def test_metrics_count_and_name_nobody(service, alice, bob):
    assert "goes beyond" in bob.forge(policy={"lifetime": None})

    def scrape():
        text = get(f"http://127.0.0.1:{service.port}/metrics").text
        return 'refusals_total{reason="settings"}' in text and 'state="idle"} 2.0' in text and text

    text = eventually(scrape)
    assert "jupyter_sandbox_users 2.0" in text
    assert 'jupyter_sandbox_start_seconds_count{isolation="gvisor"}' in text
    assert alice.id not in text and not re.search(rf'"{ALICE}"', text)


def test_a_service_that_is_killed_leaves_no_sandbox_and_starts_again(service, alice, bob):
    left = processes(service)
    service.process.kill()
    service.process.wait()
    eventually(lambda: not any(map(alive, left)))
    assert audit.verify(bob.state, bob.id).status == "intact"
    service.start()
    alice.ask(f"kernels[{alice.id!r}].restart(now=True)")
    assert alice.cell(alice.id, "print(1)")["stdout"] == "1\n"


def test_sigterm_ends_each_sandbox_closes_its_log_and_forwards_every_record(service, alice):
    cell = alice.ask(f"kernels[{alice.id!r}].begin('import time; time.sleep(1000) #' + 'long' * 5000)")
    left = processes(service)
    assert service.stop() == 0
    assert alice.ask(f"kernels[{alice.id!r}].result({cell!r}).error") == "SandboxLost"
    assert not any(map(alive, left)) and not service.socket.exists()
    assert not [each for each in all_cgroups() if each.match(f"jupyter-sandbox-user-{ALICE}-*")]
    assert [each.name for each in alice.state.glob("run/*/")] == ["carried"]  # It is for their restarts.
    assert not list(alice.state.glob("work/*"))
    assert {log["state"] for log in audit.summaries(alice.state)} == {"closed"}

    head = f"<86>jupyter-sandbox: user={ALICE} uid={ALICE} kernel={alice.id} "
    wanted = [each["hash"] for each in records(alice, alice.id)]

    def hashes():
        own = [each for each in service.forwarded if each.startswith(head)]
        return list(dict.fromkeys(re.findall(r'"hash":"(\w+)"', each)[-1] for each in own))

    eventually(lambda: hashes() == wanted)
    assert max(map(len, service.forwarded)) == 8000
