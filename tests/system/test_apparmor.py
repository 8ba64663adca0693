"""The launcher, as far as it shows without AppArmor. tests/systemd has the rest."""

import os
import subprocess
import sys

import pytest

from kernel_provisioner.backends.firecracker import trial
from kernel_provisioner.ipc import addresses
from kernel_provisioner.system import apparmor


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    monkeypatch.setattr(apparmor, "_LAUNCHERS", tmp_path)
    path = tmp_path / f"jupyter-sandbox-userns-{os.geteuid()}"
    path.write_text('#!/bin/sh\necho launched\nexec "$@"\n')
    path.chmod(0o500)
    return path


def test_a_launcher_that_others_could_have_written_is_not_run(launcher, monkeypatch):
    assert apparmor.permitted(["true"]) == [str(launcher), "true"]
    for mode in (0o520, 0o502, 0o400):
        launcher.chmod(mode)
        assert apparmor.permitted(["true"]) == ["true"]
    launcher.chmod(0o555)
    other = os.geteuid() + 1
    launcher.rename(launcher.with_name(f"jupyter-sandbox-userns-{other}"))
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert apparmor.permitted(["true"]) == ["true"]


def test_each_grant_leaves_the_old_supervisor_and_the_microvms_old_verdict_behind(
    launcher, tmp_path, monkeypatch
):
    class Runtime:
        def identity(self):
            return "the same"

    seen = []
    for change in (lambda: None, lambda: os.utime(launcher, (1000, 1000)), launcher.unlink):
        change()
        seen += [addresses.own_supervisor(tmp_path), trial._subject(Runtime())]
    # A worker of the service has no launcher of its own, only the profile of root's.
    monkeypatch.setattr(apparmor, "current_profile", lambda: "jupyter-sandbox-userns-0 (unconfined)")
    assert len({*seen, trial._subject(Runtime())}) == 7


@pytest.mark.parametrize(("command", "launches"), [("doctor", 1), ("setup", 1), ("ps", 0)])
def test_commands_that_make_namespaces_start_again_once(launcher, command, launches):
    program = (
        "import pathlib; from kernel_provisioner.system import apparmor; from kernel_provisioner import cli\n"
        f"apparmor._LAUNCHERS = pathlib.Path({str(launcher.parent)!r}); cli.main()"
    )
    argv = [sys.executable, "-c", program, "--debug", command, "--help"]
    printed = subprocess.check_output(argv, text=True, timeout=60)
    assert (printed.count("launched"), printed.count("Usage:")) == (launches, 1)
