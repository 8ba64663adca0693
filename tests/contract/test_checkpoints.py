"""Checkpoints on every backend: all of a sandbox comes back together, or the backend says that it cannot."""

import pytest

from kernel_provisioner import SandboxError
from kernel_provisioner.control import checkpoints
from tests.kernels import ISOLATION

BEFORE = """
import mmap, os, queue, random, sqlite3, subprocess, threading
table = list(range(1000))
open("kept.txt", "w").write("kept")
open("/tmp/note", "w").write("first")
log = open("log.txt", "w", buffering=1); log.write("one\\n")
with open("/tmp/mapped", "w+b") as file:
    file.truncate(4096); mapped = mmap.mmap(file.fileno(), 0)
mapped[0] = 1
database = sqlite3.connect("data.db", isolation_level=None)
database.execute("create table t (a)"); database.execute("insert into t values (1)")
counter = subprocess.Popen(
    ["sh", "-c", "i=0; while read line; do i=$((i + 1)); echo $i; done"], stdin=-1, stdout=-1, bufsize=0
)
asked, answers = queue.Queue(), queue.Queue()
count = lambda: [answers.put(n) for n, _ in enumerate(iter(asked.get, None))]
threading.Thread(target=count, daemon=True).start()
def step():
    counter.stdin.write(b"\\n"); asked.put(1); mapped[0] += 1; log.write("more\\n")
    database.execute("insert into t values (1)")
    rows = database.execute("select count(*) from t").fetchone()[0]
    counted = int(counter.stdout.readline()), answers.get()
    return *counted, mapped[0], open("log.txt").read(), rows, random.random()
"""
DAMAGE = "table = None; os.remove('kept.txt'); open('/tmp/note', 'w').write('second'); os.mkdir('made')"
STATE = "table and len(table), sorted(os.listdir()), open('/tmp/note').read()"


def test_variables_processes_and_files_come_back_together(start, project):
    kernel = start(checkpoints="manual")
    kernel.value(BEFORE)
    if ISOLATION == "container":
        with pytest.raises(SandboxError, match=r"No checkpoint was taken\. .* cannot be saved"):
            checkpoints.take(kernel.sandbox())
        assert "cannot be saved" in kernel.status()["checkpoints_note"]
        assert kernel.value("len(table)") == 1000
        return
    point = checkpoints.take(kernel.sandbox(), "loaded")
    assert (point.cell, point.label) == (1, "loaded")
    first = kernel.value("step()")
    assert first[:5] == (1, 0, 2, "one\nmore\n", 2)
    kernel.value(DAMAGE)

    rewound = checkpoints.rewind(kernel.sandbox(), 2)
    assert {each["path"] for each in rewound.files.restored} == {"kept.txt", "log.txt", "data.db", "made"}
    assert (project / "kept.txt").read_text() == "kept"
    result = kernel.run(STATE)
    assert eval(result.text) == (1000, ["data.db", "kept.txt", "log.txt"], "first")
    assert result.reply["execution_count"] == 4
    assert kernel.value("step()") == first

    checkpoints.rewind(kernel.sandbox(), rewound.previous.id)
    assert kernel.value(STATE) == (None, ["data.db", "log.txt", "made"], "second")

    checkpoints.pause(kernel.sandbox())
    assert kernel.status()["state"] == "paused"
    assert kernel.value("step()")[:5] == (2, 1, 3, "one\nmore\nmore\n", 3)
    events = [each["event"] for each in kernel.records("sandbox") if each["event"] != "checkpoint"]
    assert events == ["start", "rewind", "rewind", "pause", "resume"]
