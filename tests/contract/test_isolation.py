"""What a sandbox sees of the host, on every backend. $SANDBOX_TEST_ISOLATION names the one under test."""

import os
import socket
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.kernels import ISOLATION, eventually


def test_the_banner_and_the_log_name_the_isolation(kernel):
    assert kernel.reply(kernel.client.kernel_info())["banner"].startswith("Sandboxed Python, isolated by ")
    assert kernel.records("sandbox")[0]["isolation"] == ISOLATION


def test_the_project_is_at_its_own_path_and_live_both_ways(kernel):
    assert kernel.value("import os; os.getcwd()") == str(kernel.project)
    (kernel.project / "sibling.py").write_text("answer = 42\n")
    assert kernel.value("import sibling; sibling.answer") == 42
    kernel.value("_ = open('out.txt', 'w').write('from inside')")
    assert (kernel.project / "out.txt").read_text() == "from inside"
    assert (kernel.project / "out.txt").stat().st_uid == os.geteuid()
    (kernel.project / "out.txt").write_text("a longer text, from outside")
    assert kernel.value("open('out.txt').read()") == "a longer text, from outside"


def test_sqlite_and_mmap_work_in_the_project(kernel):
    kernel.value(
        "import mmap, sqlite3\n"
        "db = sqlite3.connect('data.db'); db.execute('pragma journal_mode=wal')\n"
        "db.execute('create table t (x)'); db.execute('insert into t values (7)'); db.commit(); db.close()\n"
        "with open('mapped', 'w+b') as f:\n"
        "    f.truncate(4); m = mmap.mmap(f.fileno(), 4); m[:] = b'abcd'; m.flush(); m.close()"
    )
    with closing(sqlite3.connect(kernel.project / "data.db")) as db:
        assert db.execute("select x from t").fetchall() == [(7,)]
    assert (kernel.project / "mapped").read_bytes() == b"abcd"


def test_nothing_else_of_the_host_is_visible(kernel, sandbox_home, tmp_path):
    (Path.home() / "notes.txt").write_text("private")
    (tmp_path / "elsewhere.txt").write_text("private")
    paths = [
        Path.home() / "notes.txt",
        tmp_path / "elsewhere.txt",
        sandbox_home,
        "/etc/shadow",
        "/usr/local/etc",
    ]
    assert kernel.value(f"import os; list(filter(os.path.lexists, {list(map(str, paths))}))") == []
    assert kernel.value("[name for name in os.listdir(os.path.expanduser('~'))]") == []
    assert kernel.value("[line.split(':')[0] for line in open('/etc/passwd')]") == [
        "root",
        "sandbox",
        "nobody",
    ]


def test_the_environment_is_the_hosts_and_is_read_only(kernel):
    found = "import importlib.util, sys; sys.prefix, importlib.util.find_spec('pytest').origin"
    assert kernel.value(found) == (sys.prefix, pytest.__file__)
    for path in (
        pytest.__file__,
        f"{Path(pytest.__file__).parent}/new.py",
        "/usr/bin/new",
        "/etc/hosts",
        "/new",
    ):
        assert kernel.raises(f"open({path!r}, 'a')") in ("OSError", "PermissionError"), path


def test_the_kernel_has_no_privileges(kernel):
    assert kernel.value("import os; os.getuid()") == 1000
    status = kernel.value("dict(line.split(':', 1) for line in open('/proc/self/status'))")
    assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
    assert kernel.raises("os.listdir('/.sandbox/private')") == "PermissionError"
    assert kernel.value("import glob; glob.glob('/run/ports/*')") == []


def test_the_hosts_loopback_is_out_of_reach(kernel):
    with socket.create_server(("127.0.0.1", 0)) as server:
        error = kernel.raises(f"import socket; socket.create_connection({server.getsockname()})")
    assert error == "ConnectionRefusedError"


def test_the_guest_never_holds_the_clients_key(kernel):
    assert kernel.manager.session.key
    assert kernel.value("get_ipython().kernel.session.key") == b""


def test_commands_and_scratch_writes_are_logged(kernel):
    kernel.value("import os; _ = os.system('/bin/echo two words > /tmp/said')")
    eventually(lambda: ["/bin/echo", "two", "words"] in [each["argv"] for each in kernel.records("exec")])
    eventually(lambda: "/tmp/said" in [each["path"] for each in kernel.records("file")])


DRAWS = """
import multiprocessing, os, random, ssl, tempfile, time, uuid
dict(
    random=random.random(), urandom=os.urandom(8), ssl=ssl.RAND_bytes(8), uuid=str(uuid.uuid4()),
    tempfile=next(tempfile._get_candidate_names()), session=get_ipython().kernel.session.session,
    authkey=bytes(multiprocessing.current_process().authkey), time=time.time(),
)
"""


def test_clones_share_no_random_state_and_know_the_time(start):
    before = time.time()
    one, other = start().value(DRAWS), start().value(DRAWS)
    assert [name for name in one if one[name] == other[name]] == []
    assert before - 1 < one["time"] < time.time() + 1


def test_scratch_survives_a_restart_and_variables_do_not(start, sandbox_home):
    kernel = start(environ={"JUPYTERHUB_API_TOKEN": "t0ken", "AWS_SECRET_ACCESS_KEY": "t0ken", "TZ": "UTC"})
    variables = kernel.value("import os; dict(os.environ)")
    assert "t0ken" not in variables.values() and variables["TZ"] == "UTC"
    ports = kernel.manager.ports
    kernel.value("x = 1\n!echo kept > /tmp/note; echo kept > ~/note")
    kernel.restart()
    assert kernel.manager.ports == ports
    assert kernel.raises("x") == "NameError"
    assert kernel.run("!cat /tmp/note ~/note").stdout.split() == ["kept", "kept"]
    assert [each["cell"] for each in kernel.records("cell") if each["event"] == "start"] == [1, 2, 3, 4]
