"""On every backend a detached sandbox is resumed by a new warden and forked, or says that it cannot be."""

import pytest

from kernel_provisioner import Sandbox, SandboxError
from tests.kernels import ISOLATION, PATIENCE

BEFORE = """
import random, subprocess
child = subprocess.Popen(["cat"], stdin=-1, stdout=-1, bufsize=0)
log = open("log.txt", "w", buffering=1)
open("/tmp/note", "w").write("kept")
def step(word):
    child.stdin.write(b"x"); log.write(word)
    return child.stdout.read(1), open("/tmp/note").read(), open("log.txt").read()
"""


def test_a_resume_and_a_fork_have_the_processes_and_open_files(sandbox_home, project):
    with Sandbox(project, profile="notebook", checkpoints="manual", cell_timeout=PATIENCE) as box:
        box.detach()
        assert box.run(BEFORE).ok
    with Sandbox.connect(box.id) as box:
        if ISOLATION == "container":
            for refused in (box.pause, box.fork):
                with pytest.raises(SandboxError, match="cannot be saved"):
                    refused()
            assert box.run("step('a')").ok
            return
        box.pause()
        assert box.run("step('a\\n')").text == r"(b'x', 'kept', 'a\n')"
        with box.fork() as fork:
            assert fork.run("step('b\\n')").text == r"(b'x', 'kept', 'a\nb\n')"
            assert fork.run("random.random()").text != box.run("random.random()").text
            assert (project / "log.txt").read_text() == "a\n" and "+b" in fork.patch()
