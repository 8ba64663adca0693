"""The essentials of ``doctor --report`` on a microVM. tests/cli has the rest of the report."""

import sys

import pytest

from kernel_provisioner.cli.report import essentials
from tests.kernels import PATIENCE


@pytest.mark.slow
def test_each_of_the_essentials_holds(sandbox_home, tmp_path, monkeypatch):
    monkeypatch.setenv(essentials.VARIABLE, "a marker of the host's")
    for name in ("_PATIENCE", "_GIVING_BACK"):
        monkeypatch.setattr(essentials, name, PATIENCE)
    steps = []
    for step in essentials.run("microvm", sys.executable, tmp_path):
        print(step, flush=True)
        steps.append(step)
    assert [each for each in steps if each.status != "ok"] == [] and steps[-1].check == "audit log"
