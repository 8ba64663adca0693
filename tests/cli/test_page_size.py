"""A machine whose pages gVisor and Firecracker do not support. `make test-arm64` boots a real one."""

import json
import mmap
import os
import sys

import pytest

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.policy import Policy
from kernel_provisioner.protocol.launch import Order
from kernel_provisioner.runtimes import runsc
from kernel_provisioner.warden.worker import plan


@pytest.fixture(params=[16, 64])
def says(request, monkeypatch):
    monkeypatch.setattr(mmap, "PAGESIZE", request.param << 10)
    monkeypatch.setattr(runsc, "_get", lambda *_: pytest.fail("a runsc was looked for"))
    return f"has {request.param} KiB pages"


def test_setup_and_doctor_refuse(command, says, tmp_path):
    result = command("setup", "--runtimes-only")
    assert result.exit_code == 1 and says in result.stderr and not (tmp_path / "state/runtimes").exists()
    result = command("doctor", "--json")
    found = {row["check"]: row for row in map(json.loads, result.stdout.splitlines())}
    assert found["gvisor"]["status"] == "fail" and says in found["gvisor"]["text"]
    assert found["microvm"]["status"] == "warn" and "KiB pages" in found["microvm"]["text"]


def test_setup_for_a_container_gets_no_gvisor(command, says, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/sandbox.toml").write_text('isolation = "container"')
    result = command("setup", "--runtimes-only")
    assert result.exit_code == 0 and says in result.stdout


@pytest.mark.parametrize("isolation", ["auto", "gvisor", "microvm"])
def test_a_launch_is_refused_before_its_image_is_fetched(says, isolation, tmp_path):
    order = Order.of(
        Policy(isolation=isolation, image=str(tmp_path / "none.tar")), sys.executable, os.environ
    )
    with pytest.raises(SandboxError, match=says):
        plan(order, tmp_path)
