"""Background processes, transfers and a command's terminal work on every backend."""

import io
import os
import sys

import pexpect

from kernel_provisioner import Sandbox
from tests.contract.test_limits import PLAIN
from tests.kernels import PATIENCE


def test_a_process_outlasts_a_timeout_and_a_folder_comes_out(sandbox_home, tmp_path):
    data = os.urandom(1 << 20)
    with Sandbox(cell_timeout=PATIENCE) as box:
        box.upload(io.BytesIO(data), "/tmp/work/data")
        process = box.spawn(
            "read name; cp data $name; echo $WORD; exit 3", cwd="/tmp/work", env={"WORD": "ok"}
        )
        box.run(PLAIN)
        assert box.shell("sleep 6000", timeout=PATIENCE / 60).error.name == "CellTimeout"
        process.write("copy\n")
        assert (process.wait(PATIENCE), box.processes()[0].read()) == (3, "ok\n")
        assert box.download("/tmp/work", tmp_path / "out").files == 2
    assert (tmp_path / "out/copy").read_bytes() == data


def test_a_command_gets_a_terminal_of_its_own_and_ctrl_c(sandbox_home, project):
    script = "stty size; read word < /dev/tty; echo got $word; exec sleep 6000"
    # The profile is the other test's, which saves building a snapshot.
    argv = ["-m", "kernel_provisioner.cli", "run", "--profile", "agent", "--", "sh", "-c", script]
    with pexpect.spawn(sys.executable, argv, cwd=project, timeout=PATIENCE * 2, dimensions=(31, 97)) as child:
        child.expect("31 97")
        child.send("it\r")
        child.expect("got it")
        child.sendintr()
        child.expect(pexpect.EOF)
    assert child.exitstatus == 130
