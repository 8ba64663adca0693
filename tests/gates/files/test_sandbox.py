"""The files gate as a user meets it, in a real kernel."""

import sqlite3
from contextlib import closing

import nbformat

from kernel_provisioner.storage.quota import BLOCK
from tests.kernels import command, eventually

from .gate import plant, snapshot

GIT = "git -c user.name=Ada -c user.email=ada@example.org"


def test_the_log_shows_no_change_that_was_only_the_sandboxs_start(kernel):
    assert [each for each in kernel.records("file") if str(kernel.project).startswith(each["path"])] == []


def test_a_refusal_is_an_error_a_note_and_a_record(kernel):
    plant(kernel.project, {".vscode/tasks.json": "{}", ".env": "KEY=1"})
    result = kernel.run("open('.vscode/tasks.json', 'w')")
    assert result.error == "PermissionError" and "rule '.vscode'" in result.stderr
    result = kernel.run("import os; os.path.isfile('.env'), '.env' in os.listdir()")
    assert result.text == "(False, False)" and "'.env' is hidden" in result.stderr
    denied = [(each["op"], each["rule"]) for each in kernel.records("file") if each["verdict"] == "denied"]
    assert denied == [("write", ".vscode"), ("lookup", ".env")]


def test_host_edits_show_within_a_running_cell_and_in_the_next(kernel):
    plant(kernel.project, {"live/data": "1"})
    assert kernel.value("import os, time; open('live/data').read()") == "1"
    running = kernel.begin("while not os.path.exists('live/go'): time.sleep(0.01)\nopen('live/data').read()")
    plant(kernel.project, {"live/data": "longer", "live/go": ""})
    assert kernel.result(running).text == "'longer'"
    (kernel.project / "live").rename(kernel.project / "gone")
    (kernel.project / "live").write_text("a file")
    assert kernel.value("open('live').read(), os.path.getsize('gone/data')") == ("a file", 6)


def test_a_protected_notebook_that_the_host_has_saved_is_no_longer_the_sandboxs(start):
    kernel = start(protect="*.ipynb")
    for _ in range(2):
        assert kernel.value("with open('made.ipynb', 'a') as file: file.write('{}')") is None
    (kernel.project / "made.ipynb").write_text("saved")
    assert kernel.run("with open('made.ipynb', 'a') as file: file.write('{}')").error == "PermissionError"


def test_papermill_in_the_sandbox_replaces_an_earlier_output(kernel):
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("6 * 7")]), kernel.project / "in.ipynb"
    )
    plant(kernel.project, {"out.ipynb": "from an earlier kernel"})
    result = kernel.run("!python -m papermill -k python3 -l python in.ipynb out.ipynb")
    assert '"42"' in (kernel.project / "out.ipynb").read_text(), result.stdout + result.stderr


def test_git_and_sqlite_work(kernel):
    script = (
        f"git init -q one && cd one && date > f && git add f && {GIT} commit -qm x && git clone -q . ../two"
    )
    result = kernel.run(
        f"!{script} && cd ../two && git status --short && git diff && rm -rf ../one && echo done"
    )
    assert (result.stdout.split(), result.stderr) == (["done"], "")
    statements = "pragma journal_mode=wal; create table t(x); insert into t values (1)"
    kernel.value(f"import sqlite3; d = sqlite3.connect('wal.db'); d.executescript({statements!r}); d.close()")
    with closing(sqlite3.connect(kernel.project / "wal.db")) as database:
        assert database.execute("select x from t").fetchall() == [(1,)]


def test_a_second_kernel_writes_to_a_database_only_after_the_first_has_closed_it(kernel, start):
    second = start(kernel.project)
    connect = "import sqlite3; d = sqlite3.connect('shared.db', isolation_level=None)\n"
    kernel.value(connect + "d.execute('create table t(x)');")
    result = second.run(connect + "try: d.execute('insert into t values (1)')\nfinally: d.close()")
    assert result.error == "OperationalError" and "another sandbox" in result.stderr
    kernel.value("d.close()")
    kernel.restart()
    eventually(lambda: not second.run(connect + "d.execute('insert into t values (1)');").error)


def test_the_disk_limit_and_undo_of_removing_everything(start, project):
    plant(project, {"a": "one", "d/e/b": "two"})
    (project / "link").symlink_to("a")
    before, kernel = snapshot(project), start(disk=1000 * BLOCK)
    result = kernel.run("with open('/tmp/big', 'wb') as file: file.write(bytes(5_000_000))")
    assert result.reply["evalue"].startswith("[Errno 28]") and "`disk = " in result.stderr
    kernel.value("!rm -rf /tmp/big ./*; echo new > a")
    assert list(snapshot(project)) == ["a"]
    assert command("undo", kernel.id).returncode == 0
    assert snapshot(project) == before and kernel.value("open('a').read()") == "one"
