"""`make test-arm64` runs this under a real Linux with 16 KiB pages."""

import json

import pytest

from kernel_provisioner.errors import SandboxError
from tests.kernels import command

SAYS = "has 16 KiB pages"


def test_setup_doctor_and_a_launch_refuse(start, project):
    done = command("setup", cwd=project)
    assert done.returncode == 1 and SAYS in done.stderr and not done.stdout
    rows = map(json.loads, command("doctor", "--json", cwd=project).stdout.splitlines())
    (failure,) = (row["text"] for row in rows if row["status"] == "fail")
    assert SAYS in failure
    with pytest.raises(SandboxError, match=SAYS):
        start()


def test_the_container_tier_works(start, project):
    kernel = start(isolation="container")
    kernel.value("import os; open('large', 'wb').write(bytes(range(256)) * 9000); os.system('echo > small')")
    assert (project / "large").read_bytes() == bytes(range(256)) * 9000
    assert kernel.value("open('large', 'rb').read() == bytes(range(256)) * 9000")
    assert ["sh", "-c", "echo > small"] in [each["argv"] for each in kernel.records("exec")]
