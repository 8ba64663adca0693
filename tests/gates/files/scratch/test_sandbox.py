"""Scratch space in a real gVisor sandbox."""

import subprocess
import sys

import pytest

from benchmarks.harness import new_state
from kernel_provisioner.control import sandboxes
from tests.kernels import PATIENCE, eventually

MIB = 1 << 20
WRITE = "with open({!r}, 'wb') as file: file.write(bytes({}))"


@pytest.fixture
def small(start):
    return start(disk=20 * MIB)


def test_scratch_space_is_not_served_by_the_gate(kernel):
    devices = kernel.value("import os; [os.stat(path).st_dev for path in ('/tmp', '/home/sandbox', '.')]")
    assert devices[0] == devices[1] != devices[2]


def test_the_folder_of_the_ports_is_read_only(kernel):
    assert kernel.value("[line.split()[3][:2] for line in open('/proc/mounts') if '/ports ' in line]") == [
        "ro"
    ]


def test_the_limit_is_shared_with_the_project_and_shown(small):
    small.value(WRITE.format("/tmp/a", 12 * MIB))
    total, _, free = small.value("import os, shutil; tuple(shutil.disk_usage('/tmp'))")
    assert total == 20 * MIB and 7 * MIB < free < 8 * MIB
    for path in ("b", "/home/sandbox/b"):
        result = small.run(WRITE.format(path, 12 * MIB))
        assert result.reply["evalue"].startswith("[Errno 28]") and "`disk = " in result.stderr
    small.value("os.remove('/tmp/a')\n" + WRITE.format("b", 12 * MIB))


def test_space_comes_back_at_once(small):
    small.value(
        f"import os, tempfile\nfor _ in range(50):\n  {WRITE.format('/tmp/a', 12 * MIB)}\n"
        f"  {WRITE.format('/tmp/a', 12 * MIB)}\n  os.remove('/tmp/a')\n"
        f"  with tempfile.TemporaryFile() as file: file.write(bytes({12 * MIB}))"
    )


def test_a_mapping_keeps_a_deleted_file_charged(small):
    small.value(
        f"import ctypes, os\nfd = os.open('/tmp/a', os.O_CREAT | os.O_RDWR); os.ftruncate(fd, {12 * MIB})\n"
        "assert ctypes.CDLL(None).mmap(None, 4096, 3, 1, fd, 0) != -1; os.close(fd); os.remove('/tmp/a')"
    )
    assert small.raises(WRITE.format("/tmp/b", 12 * MIB)) == "OSError"


def test_a_refused_truncate_fails_the_cell(small):
    result = small.run(f"with open('/tmp/a', 'wb') as file: file.truncate({30 * MIB})")
    assert result.error == "FileChangeRefused" and "`disk = " in result.reply["evalue"]


def test_files_and_their_charge_survive_a_crash(small):
    small.value(f"import os\n{WRITE.format('/tmp/a', 12 * MIB)}\nos.chmod('/tmp', 0o500)")
    small.client.execute("os.kill(os.getpid(), 9)")
    eventually(lambda: not small.manager.is_alive())
    for _ in range(2):
        small.restart(now=True)
        assert small.value("import os; os.path.getsize('/tmp/a')") == 12 * MIB
    assert small.raises(WRITE.format("/tmp/b", 12 * MIB)) == "OSError"


def test_under_an_outer_listener_the_gate_serves_scratch_space(sandbox_home, project, tmp_path):
    """WSL 2 runs every process under a filter with a listener, and Linux allows only one."""
    program = f"""
import os
from kernel_provisioner import Sandbox
from kernel_provisioner.system import linux, seccomp
linux.libc.prctl(38, 1, 0, 0, 0)
listener = seccomp.install([seccomp.Rule(9999, seccomp.NOTIFY)], seccomp.NEW_LISTENER)
os.environ["JUPYTER_SANDBOX_HOME"] = {str(state := new_state(tmp_path / "state"))!r}
with Sandbox({str(project)!r}, disk={MIB}, preload="off", pool_size=0) as box:
    print(box.run("import os; os.stat('/tmp').st_dev == os.stat('.').st_dev").text)
    print(box.run({WRITE.format("/tmp/a", 2 * MIB)!r}).error)
"""
    try:
        said = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE
        )
    finally:
        sandboxes.stop_all(state)
    assert said.stdout.startswith("True\n") and "No space left" in said.stdout, said
