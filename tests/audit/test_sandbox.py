"""The log of a real sandbox, read the way that a user reads it."""

import json
import os

from kernel_provisioner import audit
from tests.kernels import command, eventually

CELL = r"""
import ctypes, os, subprocess
subprocess.run(["sh", "-c", "echo a > made.txt; mv made.txt kept.txt; chmod 600 kept.txt"])
ctypes.CDLL(None).mkdir(b"\x1b[2J", 0o755)
open("/tmp/scratch.txt", "w").close()
try:
    open(".envrc", "w")
except PermissionError:
    pass
"""


def closed(state, kernel):
    return any(log["id"] == kernel.id and log["state"] == "closed" for log in audit.summaries(state))


def test_a_run_can_be_read_verified_and_exported(start, sandbox_home, tmp_path):
    kernel = start()
    assert kernel.run(CELL).error is None
    assert command("audit", "verify", kernel.id).stdout.startswith("Intact")
    kernel.restart()
    assert kernel.value("6 * 7") == 42
    kernel.stop()
    eventually(lambda: closed(sandbox_home, kernel))

    first, _, second = command("audit", "show", kernel.id[:13]).stdout.partition("\nCell 2 ")
    for expected in (
        "| import ctypes, os, subprocess",
        "mv made.txt kept.txt pid=",
        "rename made.txt",
        "chmod kept.txt",
        r"mkdir \x1b[2J",
        "scratch.txt",
        "DENIED create .envrc",
        "end ok",
    ):
        assert expected in first.partition("\nCell 1 ")[2]
    assert "| 6 * 7" in second and "\x1b" not in first

    key = audit.public_key(sandbox_home)
    assert command("audit", "export", kernel.id, "-o", tmp_path / "run.jsonl").returncode == 0
    elsewhere = {**os.environ, "JUPYTER_SANDBOX_HOME": str(tmp_path / "elsewhere")}
    verdict = json.loads(
        command("audit", "verify", tmp_path / "run.jsonl", "--key", key, "--json", env=elsewhere).stdout
    )
    assert (verdict["status"], verdict["records"], verdict["notes"]) == ("intact", len(kernel.records()), [])


def test_the_sandbox_reaches_neither_key_nor_log_and_stops_without_its_log(start, sandbox_home):
    kernel = start()
    log = audit.log_path(sandbox_home, kernel.id)
    for path in (log, sandbox_home / "keys/audit.key"):
        assert path.exists() and not kernel.value(f"import os; os.path.exists({str(path)!r})")
    running = kernel.begin(
        "import time\nwhile True:\n    open('f', 'w').close(); os.remove('f'); time.sleep(0.1)"
    )
    log.unlink()
    reply = kernel.reply(running)
    assert reply["ename"] == "SandboxLost" and "audit log" in reply["evalue"]
    assert audit.verify(sandbox_home, kernel.id).status == "tampered"


def test_a_log_at_its_size_limit_stops_the_sandbox_and_says_why(start, sandbox_home):
    kernel = start(audit_max_size="64KiB")
    result = kernel.run("for n in range(400): open(f'{n:0200}', 'w').close()")
    assert result.error == "SandboxLost" and "audit_max_size" in result.reply["evalue"]
    eventually(lambda: closed(sandbox_home, kernel))
    assert audit.verify(sandbox_home, kernel.id).status == "intact"
    assert "audit_max_size" in kernel.records("sandbox")[-1]["detail"]
    assert audit.log_path(sandbox_home, kernel.id).stat().st_size <= 64 << 10
