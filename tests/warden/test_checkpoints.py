"""Checkpoints of real gVisor sandboxes. tests/contract has what holds on every backend."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest
import trustme

from kernel_provisioner import Sandbox, SandboxError
from kernel_provisioner.checkpoints import store_folder
from kernel_provisioner.control import checkpoints, sandboxes
from tests.environments import make_environment, rewrite
from tests.gates.network.servers import Server, Site, echo
from tests.kernels import command, eventually

LIGHT = {"preload": "off", "pool_size": 0}


def value(box, code):
    result = box.run(code)
    assert result.ok, result.error
    return eval(result.text or "None")


@pytest.fixture(scope="module")
def box(sandbox_home):
    with Sandbox(**LIGHT) as box:
        box.run("import os, socket, threading, time")
        yield box


def test_an_edit_of_ones_own_stops_a_rewind_before_anything_changes(box):
    value(box, "x = 1; open('shared.txt', 'w').write('one')")
    point = box.checkpoint()
    value(box, "x = 2; open('shared.txt', 'w').write('two')")
    (box.project / "shared.txt").write_text("mine")
    (box.project / "notes.txt").write_text("no cell touched this")
    before = box.checkpoints()
    with pytest.raises(SandboxError, match=r"Nothing was touched, because of:\s+'shared.txt'"):
        box.rewind(point)
    assert (value(box, "x, open('shared.txt').read()"), box.checkpoints()) == ((2, "mine"), before)
    assert [each.path for each in box.rewind(point, force=True).restored] == ["shared.txt"]
    assert value(box, "x, open('shared.txt').read(), os.path.exists('notes.txt')") == (1, "one", True)
    box.rewind("before the rewind")
    assert value(box, "x, open('shared.txt').read()") == (2, "mine")


def test_a_restore_that_fails_leaves_files_and_variables_as_they_were(box):
    (box.project / "input.txt").write_text("data")
    value(box, "x = 'early'; file = open('input.txt')")
    point = box.checkpoint()
    value(box, "x = 'late'; file.close(); open('late.txt', 'w').close(); open('/tmp/late', 'w').close()")
    (box.project / "input.txt").unlink()
    with pytest.raises(SandboxError, match=r"(?s)The rewind did not happen.*input\.txt"):
        box.rewind(point)
    assert value(box, "x, os.path.exists('late.txt'), os.path.exists('/tmp/late')") == ("late", True, True)


def test_a_damaged_checkpoint_is_refused_and_the_kernel_goes_on(box, sandbox_home):
    value(box, "x = os.urandom(1 << 20)")
    point = box.checkpoint()
    value(box, "x = 'later'")
    packs = [each for each in store_folder(sandbox_home, box.id).glob("packs/*") if each.suffix == ""]
    pack = max(packs, key=lambda each: int(each.name))
    data = pack.read_bytes()
    pack.write_bytes(bytes([data[0] ^ 1]) + data[1:])
    with pytest.raises(SandboxError, match="It is damaged"):
        box.rewind(point)
    assert value(box, "x") == "later"
    pack.write_bytes(data)
    assert all(each.stat().st_mode & 0o077 == 0 for each in (pack.parent, pack.parent.parent))


def test_a_forked_child_and_a_deleted_file(box):
    value(box, "import multiprocessing, tempfile; pool = multiprocessing.Pool(1)")
    box.rewind(box.checkpoint())
    assert value(box, "pool.map(abs, [-1])") == [1]
    value(box, "pool.terminate(); file = tempfile.TemporaryFile(prefix='unnamed'); file.write(b'kept')")
    try:
        box.rewind(box.checkpoint())
    except SandboxError as error:  # Only releases of gVisor after 2024 can save it.
        assert "deleted but still open: '/tmp/unnamed" in str(error)
    assert value(box, "file.seek(0); text = file.read(); file.close(); text") == b"kept"


def test_a_kernel_that_is_busy_in_the_background_is_left_alone(box):
    hog = "def hog():\n    while not os.path.exists('stop'): time.sleep(0.05)\n"
    value(box, f"{hog}import asyncio; _ = asyncio.get_running_loop().call_later(0.2, hog); x = 7")
    time.sleep(1)
    with pytest.raises(SandboxError, match="keeps the kernel busy"):
        box.checkpoint()
    (box.project / "stop").touch()
    assert value(box, "x") == 7
    box.rewind(box.checkpoint())


def test_a_kernel_that_gets_busy_during_a_save_lives_on(box):
    hog = "ctypes.PyDLL(None).system, b'until [ -e go ]; do sleep 0.2; done'"  # It keeps the GIL.
    value(box, "import asyncio, ctypes, signal; loop = asyncio.get_running_loop(); x = 8")
    value(box, f"loop.add_signal_handler(signal.SIGCONT, {hog})")
    box.checkpoint()
    (box.project / "go").touch()
    assert value(box, "loop.remove_signal_handler(signal.SIGCONT); x") == 8


def test_nothing_runs_between_a_pause_and_its_resume_and_a_rewind_from_it_is_taken_back(box):
    point = box.checkpoint()
    count = "n=0; until [ -e enough ]; do n=$((n+1)); echo $n >> counted; sleep 0.02; done"
    value(box, f"import subprocess; counter = subprocess.Popen({count!r}, shell=True); x = 'paused'")
    box.pause()
    value(box, "time.sleep(0.2); open('enough', 'w').close(); counter.wait()")
    counted = [*map(int, (box.project / "counted").read_text().split())]
    assert counted == [*range(1, len(counted) + 1)]
    box.pause()
    box.rewind(point)
    box.rewind("before the rewind")
    assert value(box, "x") == "paused"


def test_the_use_of_the_disk_goes_back_with_the_files(sandbox_home):
    with Sandbox(disk="4MiB", **LIGHT) as box:
        fill, empty = "import pathlib; pathlib.Path('{}').write_bytes(b'x' * (3 << 20))", box.checkpoint()
        value(box, fill.format("a"))
        box.rewind(empty)
        value(box, fill.format("b"))
        full = box.checkpoint()
        value(box, "pathlib.Path('b').unlink()")
        box.rewind(full)
        assert not box.run(fill.format("c")).ok


def test_a_socket_that_could_not_be_restored_is_named(box):
    port = value(box, "server = socket.create_server(('198.18.0.1', 0)); server.getsockname()[1]")
    with pytest.raises(SandboxError, match=rf"TCP socket \(port {port}\)"):
        box.checkpoint()
    value(box, "server.close()")
    box.remove_checkpoint(box.checkpoint("brief"))
    assert "brief" not in [each.label for each in box.checkpoints()]


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda box: box.rewind(None), "`to` must be"),
        (lambda box: box.rewind(True), "`to` must be"),
        (lambda box: box.rewind("nothing"), "no checkpoint 'nothing'"),
        (lambda box: box.rewind(9999), "no checkpoint from just before cell 9999"),
        (lambda box: box.checkpoint("two\nlines"), "`label` must be"),
    ],
)
def test_wrong_arguments(box, call, text):
    with pytest.raises(SandboxError, match=text):
        call(box)


def test_connections_are_cut_secrets_still_work_and_a_revoked_host_stays_revoked(
    sandbox_home, tmp_path, monkeypatch
):
    (authority := trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("REAL", secret := os.urandom(16).hex())
    site, plain = Site(certificate=authority.issue_cert("localhost")), Server(echo)
    api, other = (f"host.internal:{each.port}" for each in (site, plain))
    secrets = {"KEY": {"env": "REAL", "hosts": [api]}}
    with Sandbox(allow_hosts=[api, other], secrets=secrets, **LIGHT) as box:
        box.run(f"""
import os, socket, ssl, urllib.request
key, trusted, address = os.environ["KEY"], ssl.create_default_context(), socket.gethostbyname("host.internal")
def fetch():
    request = urllib.request.Request("https://{api}/", headers={{"X-Key": key}})
    return urllib.request.urlopen(request, context=trusted).status
def connect():
    (stream := socket.create_connection((address, {plain.port}))).sendall(b"."); stream.recv(1)
    return stream
for _ in range(5):  # Each leaves sockets behind that linger.
    fetch(); connect().close()
stream = connect()
""")
        point = box.checkpoint()
        result = box.run("stream.recv(1)")
        assert result.error.name == "ConnectionResetError"
        assert "1 open network connection was closed" in result.stderr
        value(box, "connect().close()")
        box.revoke(other)
        box.rewind(point)
        assert value(box, "fetch()") == 200 and site.requests[-1].headers["X-Key"] == secret
        assert box.run("connect()").error.name == "ConnectionRefusedError"
        stored = store_folder(sandbox_home, box.id)
        assert subprocess.run(["grep", "-rqF", secret, stored]).returncode == 1
    for each in (site, plain):
        each.close()


@pytest.fixture
def own_disk(sandbox_home):
    (folder := sandbox_home / "checkpoints").mkdir(mode=0o700, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2g,mode=700", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_what_does_not_fit_is_refused_and_earlier_checkpoints_stay(own_disk):
    with Sandbox(checkpoint_max_size="150MiB", **LIGHT) as box:
        value(box, "import os; x = 1")
        point = box.checkpoint()
        value(box, "x = 2; open('/tmp/large', 'wb').write(os.urandom(120 << 20))")
        with pytest.raises(SandboxError, match=r"checkpoint_max_size \(150MiB\)"):
            box.checkpoint()
        with pytest.raises(SandboxError, match="could not be taken back"):
            box.rewind(point)
        value(box, "os.remove('/tmp/large')")
        subprocess.run(["mount", "-o", "remount,size=400m", own_disk], check=True)
        with pytest.raises(SandboxError, match="too full"):
            box.checkpoint()
        assert box.checkpoints() == [point] and value(box, "x") == 2
        assert "could not be taken back" in box.rewind(point, force=True).warnings[0]
        assert value(box, "x") == 1


def test_a_checkpoint_is_refused_once_a_library_that_it_has_loaded_has_changed(sandbox_home, tmp_path):
    python, site = make_environment(tmp_path / "env")
    (site / "data").mkdir()
    (library := site / "data/weights.bin").write_bytes(b"old")
    with Sandbox(python=python, **LIGHT) as box:
        value(box, f"import mmap; file = open('{library}'); view = mmap.mmap(file.fileno(), 0, prot=1)")
        point = box.checkpoint()
        rewrite(library, "new")
        with pytest.raises(SandboxError, match=f"environment has changed since it was taken: {library}"):
            box.rewind(point)
        assert value(box, "1 + 1") == 2


def kill_during_save(box, state, victim):
    """Kill a process as soon as the runtime has begun to write."""
    warden = psutil.Process(sandboxes.get(box.id).status.pid)
    over = threading.Event()

    def watch():
        while not over.is_set() and not any(store_folder(state, box.id).glob("draft/*/*")):
            time.sleep(0.001)
        jobs = [each for each in warden.children() if each.name() == "checkpoint"]
        for process in [warden] if victim == "warden" else jobs:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)

    (watcher := threading.Thread(target=watch)).start()
    try:
        with pytest.raises(SandboxError):
            box.checkpoint()
    finally:
        over.set()
        watcher.join()


def test_a_kill_during_a_save_or_a_lack_of_memory_loses_no_checkpoint(sandbox_home):
    with Sandbox(memory="512MiB", **LIGHT) as box:
        value(box, "x = 1; open('/tmp/a', 'w').write('1'); open('a', 'w').write('1')")
        point, state = box.checkpoint(), "x, open('/tmp/a').read(), open('a').read()"
        change = "x = 2; open('/tmp/a', 'w').write('2'); open('a', 'w').write('2')"
        value(box, change)
        kill_during_save(box, sandbox_home, "job")
        assert value(box, state) == (2, "2", "2")
        box.checkpoint()
        error = box.run("hog = b'x' * (1 << 30)").error
        assert error.name == "SandboxOutOfMemory" and f"--to {box.checkpoints()[-1].id}" in error.value
        box.rewind(point)
        assert value(box, state) == (1, "1", "1")
        value(box, change)
        kill_during_save(box, sandbox_home, "warden")
        box.restart()
        assert value(box, "open('/tmp/a').read(), open('a').read()") == ("2", "2")
        box.rewind(point)
        assert value(box, state) == (1, "1", "1")
    eventually(lambda: not store_folder(sandbox_home, box.id).exists())


def test_a_checkpoint_outlasts_a_restart_with_more_memory(start, project):
    (settings := project / "jupyter-sandbox.toml").write_text('memory = "512MiB"')
    kernel = start(checkpoints="manual", **LIGHT)
    kernel.value("x = 1")
    point = checkpoints.take(kernel.sandbox())
    settings.write_text('memory = "2GiB"')
    kernel.restart()
    checkpoints.rewind(kernel.sandbox(), point.id)
    assert (kernel.value("x"), kernel.status()["memory_limit"]) == (1, 2 << 30)
    with pytest.raises(SandboxError) as missing:
        checkpoints.rewind(kernel.sandbox(), "nothing")
    assert missing.value.code == "not_found"


def test_a_staged_project_goes_back_with_the_variables(sandbox_home, project):
    (project / "a").write_text("0")
    with Sandbox(project, project_mode="staged", **LIGHT) as box:
        value(box, "import os; x = 1; open('a', 'w').write('1')")
        point = box.checkpoint()
        value(box, "x = 2; os.remove('a'); open('b', 'w').write('2')")
        box.rewind(point)
        assert value(box, "x, os.listdir(), open('a').read()") == (1, ["a"], "1")
        assert [each.path for each in box.diff()] == ["a"] and (project / "a").read_text() == "0"
        box.apply()
        with pytest.raises(SandboxError, match="would stay applied"):
            box.rewind(point)


def test_automatic_checkpoints_and_the_command(start, sandbox_home, project):
    def listed():
        return checkpoints.index(sandbox_home, kernel.id)

    def saved_after(code):
        """A busy machine may be too slow for one, and it is then tried again after a later cell."""
        while True:
            kernel.value(code)
            cell = kernel.records("cell")[-1]["cell"]
            eventually(lambda: cell + 1 in listed().before or f"cell {cell}." in str(kernel.status()))  # noqa: B023
            if cell + 1 in listed().before:
                return cell

    server = Server(echo)
    kernel = start(allow_hosts=[f"host.internal:{server.port}"], **LIGHT)
    for sent in [kernel.client.execute("x = 0") for _ in range(10)]:
        kernel.reply(sent)
    assert all(each.cell == 10 for each in listed().checkpoints)
    cell = saved_after("import socket; x = 1; open('a', 'w').write('1')")
    kernel.value(
        f"x = 2; open('a', 'w').write('2'); s = socket.create_connection(('host.internal', {server.port}))"
    )
    eventually(lambda: "would have cut an open connection" in str(kernel.status()["checkpoints_note"]))
    assert kernel.value("s.sendall(b'.'); s.recv(1)") == b"."

    said = command("rewind", kernel.id[:8], "--cell", cell + 1)
    assert said.returncode == 0 and "restored a\n" in said.stdout, said.stderr
    assert listed().taken_back == [(cell + 1, cell + 2)]
    assert (kernel.value("x"), (project / "a").read_text()) == (1, "1")
    id = command("checkpoint", kernel.id, "--label", "by hand").stdout.strip()
    rows = [json.loads(line) for line in command("checkpoints", kernel.id, "--json").stdout.splitlines()]
    assert {"id": id, "cell": cell + 3, "label": "by hand"}.items() <= next(
        row for row in rows if not row["automatic"]
    ).items()
    assert "by hand" in command("checkpoints", kernel.id).stdout
    server.close()


def test_a_save_does_not_take_a_sandbox_past_its_memory_or_its_task(start):
    kernel = start(memory="300MiB", **LIGHT)
    kernel.value("import os; x = os.urandom(130 << 20)")
    eventually(lambda: "too close to its memory limit" in str(kernel.status()["checkpoints_note"]))
    with Sandbox(task_timeout=0.5, **LIGHT) as box:
        assert box.run("import time; time.sleep(20)").error.name == "TaskTimeout"
        with pytest.raises(SandboxError, match="used up `task_timeout`"):
            box.pause()


def test_no_output_or_request_is_lost_and_widgets_follow(start):
    kernel = start(checkpoints="manual", **LIGHT)
    kernel.value("import ipywidgets, sys, threading, time; early = ipywidgets.IntSlider(3)")
    point = checkpoints.take(kernel.sandbox())
    count = "for n in range(10**9):\n    if done: break\n    print(n, flush=True); time.sleep(0.001)"
    started = kernel.client.execute(
        f"done = False; (printer := threading.Thread(target=exec, args=({count!r}, globals()))).start()"
    )
    kernel.result(started)
    saving = threading.Thread(target=checkpoints.take, args=(kernel.sandbox(),))
    saving.start()
    eventually(
        lambda: not saving.is_alive() or any(each.name() == "checkpoint" for each in _children(kernel))
    )
    last = kernel.client.execute("done = True; printer.join(); print(end='', flush=True); n")
    total = int(kernel.result(last).text)
    saving.join()
    texts = [m["content"]["text"] for m in kernel.published_so_far() if m["msg_type"] == "stream"]
    assert sorted(map(int, "".join(texts).split())) == list(range(total))

    early, late = kernel.value(
        "early.value = 9; late = ipywidgets.IntSlider(); early.model_id, late.model_id"
    )
    checkpoints.rewind(kernel.sandbox(), point.id)
    assert kernel.value("early.value") == 3
    comms = [(m["msg_type"], m["content"]) for m in kernel.published_so_far() if "comm" in m["msg_type"]]
    assert ("comm_close", late) in [(kind, content["comm_id"]) for kind, content in comms]
    assert any(c["comm_id"] == early and c["data"].get("state", {}).get("value") == 3 for _, c in comms[4:])

    running = kernel.begin("time.sleep(60)")
    with pytest.raises(SandboxError, match="A cell is running"):
        checkpoints.take(kernel.sandbox())
    kernel.manager.interrupt_kernel()
    kernel.result(running)


def _children(kernel):
    return psutil.Process(kernel.sandbox().status.pid).children()
