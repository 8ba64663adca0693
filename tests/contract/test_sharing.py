"""A sandbox that shares files with the host or another sandbox loses no work, on every backend."""

import signal
import sqlite3
import threading
import time
from contextlib import closing, contextmanager

import pytest

from tests.kernels import ISOLATION, command, eventually

ROUNDS = 60 if ISOLATION == "microvm" else 300  # An emulated machine is slow.
LINE = "f'{who} {number} '.ljust(700, '.') + '\\n'"  # One line in six crosses the end of a page.
APPEND = f"""
with open(name, mode) as file:
    for number in range({ROUNDS}):
        file.write({LINE})
        file.flush()
"""


@contextmanager
def meanwhile(step):
    """Call ``step(0)``, ``step(1)`` and so on in a thread. Yields the numbers that are done."""
    done, stop = [], threading.Event()

    def repeat():
        while not stop.is_set():
            step(len(done))
            done.append(len(done))
            time.sleep(0.0005 if ISOLATION != "microvm" else 0.01)

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield done
    finally:
        stop.set()
        thread.join()


def line(who, number):
    return eval(LINE, {"who": who, "number": number})


def assert_whole_and_in_order(path, **counts):
    lines = path.read_text().splitlines(keepends=True)
    assert len(lines) == sum(counts.values())
    for who, count in counts.items():
        assert [each for each in lines if each.startswith(who)] == [line(who, n) for n in range(count)]


@pytest.mark.parametrize("mode", ["a", "a+"])
def test_the_host_and_a_cell_append_whole_lines(kernel, mode):
    path = kernel.project / f"log-{mode}"
    with (
        path.open("ab", buffering=0) as log,
        meanwhile(lambda n: log.write(line("host", n).encode())) as done,
    ):
        kernel.value(f"name, mode, who = {path.name!r}, {mode!r}, 'cell'{APPEND}")
    assert_whole_and_in_order(path, host=len(done), cell=ROUNDS)


def test_two_sandboxes_append_whole_lines(kernel, start):
    second, path = start(kernel.project), kernel.project / "log-of-two"
    wait = "import os\nwhile not os.path.exists('log-of-two'): pass\n"
    running = [
        (each, each.begin(f"{wait}name, mode, who = 'log-of-two', {mode!r}, {who!r}{APPEND}"))
        for each, mode, who in ((kernel, "a", "one"), (second, "a+", "two"))
    ]
    path.touch()
    assert [each.result(cell).error for each, cell in running] == [None, None]
    assert_whole_and_in_order(path, one=ROUNDS, two=ROUNDS)


def test_a_write_that_is_no_append_stays_where_it_was_aimed(kernel):
    kernel.value("aimed = open('aimed', 'wb', buffering=0)")
    with (kernel.project / "aimed").open("ab") as file:
        file.write(b"host")
    kernel.value("with aimed: aimed.write(b'C')")
    assert (kernel.project / "aimed").read_bytes() == b"Cost"


def test_a_file_that_the_host_keeps_replacing_is_always_one_whole_version(kernel):
    def replace(number):
        size = 10 + number * 1237 % 9000
        (kernel.project / "draft").write_text(f"{size} ".ljust(size, "x"))
        (kernel.project / "draft").rename(kernel.project / "state")
        (kernel.project / "draft").symlink_to("state")
        (kernel.project / "draft").rename(kernel.project / "current")

    replace(0)
    kernel.value("import os; held = open('state')")
    with meanwhile(replace):
        faults = kernel.value(
            f"""
faults = []
for name in ['state', 'current'] * {ROUNDS // 3}:
    try:
        assert os.stat(name).st_size and os.access(name, os.R_OK)
        with open(name) as file:
            text = file.read()
            assert int(text.split()[0]) == len(text) == os.fstat(file.fileno()).st_size
    except Exception as error:
        faults.append((name, repr(error), error.__traceback__.tb_lineno))
faults
"""
        )
    assert faults == []
    assert kernel.value("with held: text = held.read()\ntext") == "10 xxxxxxx"


def on_the_host(path, statement):
    """The rows of a statement, or "busy"."""
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
        try:
            return database.execute(statement).fetchall()
        except sqlite3.OperationalError as error:
            assert error.sqlite_errorcode == sqlite3.SQLITE_BUSY, error
            return "busy"


def connect(name, journal):
    return (
        f"import sqlite3; d = sqlite3.connect({name!r}, isolation_level=None)\n"
        f"d.executescript('pragma journal_mode={journal}; create table if not exists t(x)');"
    )


def insert(count):
    return f"for _ in range({count}): d.execute('insert into t values (1)')"


COUNT, INSERT = "select count(*) from t", "insert into t values (0)"


def test_no_committed_row_is_lost_to_a_reader_on_the_host(start, project):
    kernel = start()
    kernel.value(f"{connect('db', 'wal')}\n{insert(5)}")
    assert on_the_host(project / "db", COUNT) in ("busy", [(5,)])
    kernel.value(insert(10))
    kernel.manager.signal_kernel(signal.SIGKILL)
    assert eventually(lambda: (rows := on_the_host(project / "db", COUNT)) != "busy" and rows) == [(15,)]


@pytest.mark.parametrize("journal", ["delete", "truncate", "persist", "off", "wal"])
def test_the_host_writes_to_a_database_only_while_no_cell_has_it_open(kernel, journal):
    path = kernel.project / f"{journal}.db"
    for turn in range(2):  # The second time, gVisor opens it with the descriptor that it has kept.
        kernel.value(f"{connect(path.name, journal)}\n{insert(1)}")
        assert on_the_host(path, INSERT) == "busy"
        assert on_the_host(path, COUNT) == ("busy" if journal == "wal" else [(turn * 2 + 1,)])
        kernel.value("d.close()")
        eventually(lambda: on_the_host(path, INSERT) != "busy")
    assert on_the_host(path, COUNT) == [(4,)]


def test_the_host_reads_no_half_of_a_transaction(kernel):
    spill = "d.executescript('pragma cache_size=1; begin; update t set x = zeroblob(20000)');"
    kernel.value(f"{connect('spilled.db', 'delete')}\n{insert(20)}\n{spill}")
    assert on_the_host(kernel.project / "spilled.db", COUNT) == "busy"
    kernel.value("d.execute('commit'); d.close()")
    rows = eventually(
        lambda: (n := on_the_host(kernel.project / "spilled.db", "select * from t")) != "busy" and n
    )
    assert rows == [(bytes(20000),)] * 20


def outcome(kernel):
    return [each["outcome"] for each in kernel.records("cell") if each["event"] == "end"][-1]


MAP = "import mmap; file = open({!r}, 'r+b'); memory = mmap.mmap(file.fileno(), 0)\n"


def test_a_refused_change_raises_or_fails_its_cell(start, project):
    for name in ("plain", ".envrc"):
        (project / name).write_text("kept")
    with (project / "sparse").open("wb") as file:
        file.truncate(1 << 26)
    kernel = start(disk="32MiB")
    kernel.value("%xmode Minimal\nimport os; file = open('plain', 'r+b')")
    for code, reason in (
        ("file.truncate(1 << 30)", "`disk = "),
        ("os.truncate('plain', 1 << 30)", "`disk = "),
        ("os.posix_fallocate(file.fileno(), 0, 1 << 30)", "`disk = "),
        ("os.chmod('plain', 0o4755)", "setuid"),
        ("os.chmod('.envrc', 0o755)", "rule '.envrc'"),
        ("os.utime('.envrc', (1, 1))", "rule '.envrc'"),
    ):
        result = kernel.run(code)
        assert result.error in ("OSError", "PermissionError", "FileChangeRefused"), code
        assert reason in result.stderr and len(result.of("error")) == 1 and outcome(kernel) != "ok"
        assert result.error != "FileChangeRefused" or reason in result.reply["evalue"]
        assert kernel.value("1") == 1
    assert (project / "plain").read_text() == "kept"

    # The code has seen these errors, so the cells succeed.
    assert kernel.raises("os.posix_fallocate(file.fileno(), 0, 1 << 30)") == "OSError"
    assert kernel.raises("os.pwrite(file.fileno(), b'x', 1 << 30)") == "OSError"
    assert kernel.raises("os.truncate('.envrc', 0)") == "PermissionError"
    if ISOLATION != "gvisor":
        assert kernel.raises("os.chmod('plain', 0o4755)") == "PermissionError"

    fill = "file.truncate(os.statvfs('.').f_bavail * 4096 - (1 << 16))\n"
    result = kernel.run(f"{fill}{MAP.format('sparse')}memory[: 1 << 21] = b'x' * (1 << 21)")
    assert result.error == outcome(kernel) == "FileChangeRefused"
    assert "'sparse'" in result.reply["evalue"] and "`disk = " in result.reply["evalue"]


@pytest.mark.parametrize("then", ["a cell", "a restart"])
def test_a_refusal_between_cells_is_not_lost(kernel, start, then):
    """The file gets a protected name while it is mapped, and is written back after the cell has ended."""
    kernel = kernel if then == "a cell" else start()
    (kernel.project / "late").mkdir()
    (kernel.project / "late/mapped").write_bytes(bytes(100))
    late = (
        "def late():\n"
        "    while not os.path.exists('late/go'): time.sleep(0.01)\n"
        "    memory[:1] = b'x'; memory.close(); os.mkdir('late/done')\n"
    )
    kernel.value(
        f"import os, threading, time\n{MAP.format('late/mapped')}{late}threading.Thread(target=late).start()"
    )
    (kernel.project / "late/mapped").rename(kernel.project / "late/.envrc")
    (kernel.project / "late/go").touch()
    eventually((kernel.project / "late/done").exists)
    if then == "a restart":
        kernel.restart()
        assert "was not saved" in kernel.run("ran = True").stderr
    else:
        result = kernel.run("ran = True")
        assert result.error == "FileChangeRefused" and "rule '.envrc'" in result.reply["evalue"]
    assert kernel.value("ran") and (kernel.project / "late/.envrc").read_bytes() == bytes(100)


def test_writes_through_a_mapping_belong_to_their_cell(kernel):
    path = kernel.project / "mapped here"
    path.write_bytes(b"..")
    kernel.value(MAP.format(path.name) + "file.close()")
    for place, text in enumerate((b"a.", b"ab")):
        kernel.value(f"memory[{place}] = {text[place]}")
        assert path.read_bytes() == text
    last = kernel.records("cell")[-1]["cell"]
    written = [each["cell"] for each in kernel.records("file") if each["path"] == path.name]
    assert written == [last - 1, last]
    assert command("undo", kernel.id, "--cell", last).returncode == 0
    assert path.read_bytes() == b"a."
    kernel.value("memory.close()")
