"""From a machine that restricts user namespaces to a limited kernel, with one command of root's."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.systemd import machine
from tests.systemd.machine import eventually, printed_command, run

LAUNCHER = Path("/usr/local/lib/jupyter-sandbox-userns-1000")
PROFILE = Path("/etc/apparmor.d", LAUNCHER.name)
UNSHARE = "unshare --map-root-user --mount true"

LIMITED = """
from pathlib import Path
from kernel_provisioner import Sandbox

box = Sandbox(project=".", cell_timeout=300)
box.run("open('made', 'w').write('inside')")
assert Path("made").read_text() == "inside"
box.checkpoint()  # Its job makes a user namespace of its own.

scope = "/sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/*/*.scope"
(group,) = [each.parent for each in Path("/").glob(f"{scope[1:]}/jupyter-sandbox-*/memory.max")]
assert (group / "memory.max").read_text() == f"{300 << 20}\\n"
assert (group / "cpu.max").read_text() == "100000 100000\\n"
assert 0 < int((group / "pids.current").read_text()) < int((group / "pids.max").read_text())

result = box.run("hoard = [bytearray(b'x') * 2**24 for _ in range(64)]")
assert result.error.name == "SandboxOutOfMemory", result
box.restart()  # systemd has not stopped the scope over that.
box.detach()
print(box.id)
"""


@pytest.fixture(scope="module")
def alice():
    machine.restrict_users()
    Path("/etc/sudoers.d/alice").write_text("alice ALL=(ALL) NOPASSWD: ALL\n")
    return machine.User("alice", 1000)


@pytest.fixture(scope="module")
def terminal(alice):
    """A login that stays open, and so keeps her systemd and her supervisor."""
    with subprocess.Popen(alice.login("echo; cat"), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as login:
        assert login.stdout.readline()
        yield login


def test_doctor_and_a_kernel_fail_with_one_command_that_mends_them(alice, terminal):
    command = printed_command(alice.ssh("COLUMNS=60 jupyter-sandbox doctor", status=1))
    # This leaves a supervisor that has no profile, which must not get the later kernels.
    assert printed_command(alice.ssh("jupyter-sandbox run -- true", status=125)) == command
    alice.ssh(f"umask 077; {command}")
    alice.ssh(f"{LAUNCHER} {UNSHARE}")


def test_nothing_is_allowed_to_other_users_or_without_the_launcher(alice):
    alice.job(UNSHARE, status=1)
    assert "Permission denied" in machine.User("mallory", 1001).job(f"{LAUNCHER} true", status=126)


def test_a_boot_loads_the_profile_again(alice):
    run("apparmor_parser", "--remove", PROFILE)
    alice.job(f"{LAUNCHER} {UNSHARE}", status=1)
    run("systemctl", "restart", "apparmor")
    alice.job(f"{LAUNCHER} {UNSHARE}")


def test_setup_and_doctor_then_work(alice):
    assert "runs with gvisor isolation" in alice.ssh("jupyter-sandbox setup --no-microvm")
    found = {
        each["check"]: each
        for each in map(json.loads, alice.ssh("jupyter-sandbox doctor --json").splitlines())
    }
    assert [found[name]["status"] for name in ("machine", "limits", "sandbox")] == ["ok"] * 3
    assert "in a delegated systemd scope" in found["limits"]["text"]


def test_limits_are_enforced_and_the_last_logout_closes_the_log(alice, terminal):
    kernel = alice.ssh("python -", input=LIMITED).strip()
    terminal.communicate()
    eventually(lambda: not alice.processes())
    (log,) = alice.home.glob(f".local/share/jupyter/sandbox/logs/{kernel}*.jsonl")
    last = json.loads(log.read_text().splitlines()[-1])
    assert last["event"] == "end" and not last.get("recovered")


def test_a_job_with_no_login_gets_limits_after_the_advice_which_needs_no_root(alice):
    report = "python -c 'from kernel_provisioner.backends import cgroups; print(*cgroups.report())'"
    assert "`loginctl enable-linger`" in alice.job(report)
    run("systemctl", "start", "polkit")  # On a loaded machine it takes longer to start than logind waits.
    alice.ssh("loginctl enable-linger")
    assert alice.job(report).strip() == "cgroup v2, in a delegated systemd scope {}"
    run("loginctl", "disable-linger", alice.name)
