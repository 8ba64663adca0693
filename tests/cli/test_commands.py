"""The commands ``setup`` and ``doctor``."""

import json
from datetime import date

import pytest

from kernel_provisioner.backends import obstacles
from tests import kernels


def findings(output):
    return {row["check"]: (row["status"], row["text"]) for row in map(json.loads, output.splitlines())}


def test_after_setup_the_doctors_kernel_runs_with_nothing_to_build(sandbox_home, project):
    done = kernels.command("setup", cwd=project)
    assert done.returncode == 0 and f"with {kernels.ISOLATION} isolation" in done.stdout, done.stderr
    built = set(sandbox_home.glob("snapshots/*"))
    done = kernels.command("doctor", "--json", cwd=project)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    status, text = findings(done.stdout)["sandbox"]
    assert status == "ok" and kernels.ISOLATION in text
    assert built and set(sandbox_home.glob("snapshots/*")) == built


@pytest.fixture
def runsc(tmp_path, monkeypatch):
    """``runsc(version)`` puts a program on PATH that says it is that version and can do nothing else."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (tmp_path / "bin").mkdir()

    def write(version):
        (tmp_path / "bin/runsc").write_text(f"#!/bin/sh\necho 'runsc version {version}'\n")
        (tmp_path / "bin/runsc").chmod(0o755)
        if not version.endswith("alone"):
            (tmp_path / "bin/gvisor-bin").mkdir()
            (tmp_path / "bin/gvisor-bin/gvisor_sentry").touch(0o755)

    return write


@pytest.mark.parametrize(
    ("version", "status", "says"),
    [
        (None, "fail", "jupyter sandbox setup"),
        ("0.0~20221219.0", "fail", "oldest that works"),
        ("0.0~20240729.0", "warn", "is old"),
        ("release-20261102.0 alone", "fail", "needs the gvisor-bin folder"),
        (f"release-{date.today():%Y%m%d}.0", "ok", "bin/runsc"),
    ],
    ids=["none", "too old", "old", "copied alone", "new"],
)
def test_doctor_judges_runsc_and_goes_on_after_a_failure(command, runsc, tmp_path, version, status, says):
    if version:
        runsc(version)
    (tmp_path / "home/work/jupyter-sandbox.toml").write_text("memmory = 1")
    result = command("doctor", "--json")
    found = findings(result.stdout)
    assert result.exit_code == 1 and "sandbox" not in found
    assert found["policy"][0] == "fail" and "Did you mean 'memory'" in found["policy"][1]
    assert found["gvisor"][0] == status and says in found["gvisor"][1]


def test_setup_says_what_is_in_the_way(command, runsc, monkeypatch, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/sandbox.toml").write_text('isolation = "gvisor"')
    assert "no runsc on PATH" in command("setup", "--runsc-source", "path").stderr
    runsc("release-20260101.0")
    monkeypatch.setattr(obstacles, "explain", lambda: ["No FUSE."])
    assert command("setup", "--runtimes-only").exit_code == 0
    result = command("setup")
    assert result.exit_code == 1 and "No FUSE." in result.stderr
