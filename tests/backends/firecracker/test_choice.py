"""The choice of isolation where no microVM boots. tests/microvm has the other half."""

import os
import shutil
import sys

import pytest

from kernel_provisioner.backends import choice, snapshots
from kernel_provisioner.backends.base import Shape
from kernel_provisioner.backends.firecracker import known_obstacle, run_trial, trial
from kernel_provisioner.cli import microvm
from kernel_provisioner.client.launch import describe
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.images import host
from kernel_provisioner.policy import remedies
from kernel_provisioner.runtimes.firecracker import find_runtime, install_runtime
from kernel_provisioner.warden.limits import with_lower_memory
from kernel_provisioner.warden.worker import plan
from tests.runtimes.test_firecracker import PINNED, write

SHAPE = Shape(1, 1 << 30)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    return host.load(sys.executable, str(folder), folder)


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A machine whose /dev/kvm opens, and whose Firecracker exits at once."""
    state, broken = tmp_path / "state", shutil.which("false")
    (tmp_path / "kvm").touch()
    monkeypatch.setattr(trial, "_KVM", str(tmp_path / "kvm"))
    files = {name: tmp_path / name for name in ("firecracker", "jailer", "kernel")}
    write(files, PINNED)
    install_runtime(state, **files)
    shutil.copy(broken, state / "runtimes/runsc")
    return state


@pytest.fixture
def boots(monkeypatch):
    counted, boot = [], trial._boot
    monkeypatch.setattr(trial, "_boot", lambda *arguments: counted.append(1) or boot(*arguments))
    return counted


def chosen(isolation, state, image):
    backend, note, provisional = choice.choose(isolation, state, image, SHAPE)
    return backend.name, "provisional" if provisional else note


def test_auto_never_waits_for_the_trial_and_is_silent_once_it_has_failed(state, image, boots):
    assert chosen("auto", state, image) == ("gvisor", "provisional")
    assert not boots
    choice.prepare_microvm(state, image, SHAPE)
    assert chosen("auto", state, image) == ("gvisor", None)
    assert len(boots) == 1


def test_microvm_refuses_with_the_reason_and_remembers_it(state, image, boots):
    for _ in range(2):
        with pytest.raises(SandboxError, match=r"ask for a microVM.*did not boot.*Firecracker has exited"):
            chosen("microvm", state, image)
    assert len(boots) == 1
    assert not list(state.glob("runtimes/trial-*"))


def test_a_verdict_ends_with_a_new_runtime_a_reboot_or_a_damaged_file(state, tmp_path, monkeypatch):
    def replace_kernel():
        (tmp_path / "newer").write_text("kernel")
        install_runtime(state, kernel=tmp_path / "newer")

    for change in (
        replace_kernel,
        lambda: monkeypatch.setattr(trial, "_boot_id", lambda: "another"),
        lambda: (state / "runtimes/trial.json").write_text("[]"),
    ):
        obstacle = run_trial(state)
        assert obstacle and known_obstacle(state) == (True, obstacle)
        change()
        assert known_obstacle(state) == (False, None)


def test_with_no_kvm_or_no_runtime_nothing_is_booted(state, image, tmp_path, boots):
    (state / "runtimes/firecracker/kernel").unlink()
    assert chosen("auto", state, image) == ("gvisor", None)
    with pytest.raises(SandboxError, match="guest kernel is not installed"):
        chosen("microvm", state, image)
    (tmp_path / "kvm").unlink()
    with pytest.raises(SandboxError, match=r"This machine has no .*kvm"):
        chosen("microvm", state, image)
    assert not boots


def test_a_failed_build_is_told_and_not_repeated_at_each_start(state, image, monkeypatch):
    monkeypatch.setattr(trial, "_boot", lambda *arguments: (None, True))
    too_small = Shape(1, 100 << 20)
    choice.prepare_microvm(state, image, too_small)
    backend, note, _ = choice.choose("auto", state, image, too_small)
    assert backend.name == "gvisor"
    assert "could not be built" in note and "Raise `memory`" in note


def test_a_bad_firecracker_is_refused_though_its_trial_passed(state, image, monkeypatch):
    monkeypatch.setattr(trial, "_boot", lambda *arguments: (None, True))
    write(find_runtime(state)._asdict(), "1.14.1")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("kernel_provisioner.runtimes.firecracker.check", lambda _: None)
        assert run_trial(state) is None
    name, note = chosen("auto", state, image)
    assert name == "gvisor" and "not by a microVM. Firecracker 1.14.1 corrupts" in note and "setup" in note
    with pytest.raises(SandboxError, match=r"ask for a microVM.*1\.14\.1 corrupts"):
        chosen("microvm", state, image)


@pytest.mark.parametrize(
    ("balloon", "says"), [(True, "by free-page reporting"), (False, "cannot give freed")]
)
def test_doctor_says_whether_memory_comes_back(state, monkeypatch, balloon, says):
    monkeypatch.setattr(trial, "_boot", lambda *arguments: (None, balloon))
    fine, text = microvm.examine(state)
    assert fine == balloon and says in text


def test_on_a_large_host_only_a_microvms_default_is_lowered_and_that_is_told(state, project, monkeypatch):
    sysconf, pages = os.sysconf, (512 << 30) // os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))
    monkeypatch.setattr(trial, "_boot", lambda *arguments: (None, True))
    monkeypatch.setattr(remedies, "_in_use", remedies.Remedies())
    environ = {"HOME": str(state.parent / "home"), "JUPYTER_SANDBOX_HOME": str(state)}

    def launch(**settings):
        signing = {"key": b"", "signature_scheme": "hmac-sha256"}
        _, order, claim = describe("id", project, environ, kernelspec=settings, **signing)
        image, shape, (backend, *_) = plan(order, state)
        claim = with_lower_memory(claim, backend.lower_memory(shape))
        return claim.policy.memory >> 30, claim.notes, snapshots.checkpoint_key(backend, image, shape)

    memory, (note,), key = launch(isolation="microvm")
    assert memory == 16 and "has 16GiB" in note and '`memory = "256GiB"`' in note
    *chosen, other_key = launch(isolation="microvm", memory="256GiB")
    assert chosen == [256, []] and other_key != key
    (state / "runtimes/runsc").write_text("#!/bin/sh\necho runsc version release-20260101.0")
    assert launch(isolation="gvisor")[:2] == (256, [])


def test_the_hostile_profile_does_not_start_on_gvisor(start):
    with pytest.raises(SandboxError, match="ask for a microVM, and none can run here"):
        start(profile="hostile", isolation="microvm")
