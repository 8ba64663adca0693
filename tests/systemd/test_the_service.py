"""The shipped unit and settings, installed as docs/service.md says."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.systemd import machine
from tests.systemd.machine import CHECKOUT, eventually, printed_command, run

UNIT = "jupyter-sandbox.service"
CGROUP = Path("/sys/fs/cgroup/system.slice", UNIT)
STATE = Path("/var/lib/jupyter-sandbox")

# It runs a cell each time that the service is up, until the service is taken from under it.
CALLER = """
import sys
from kernel_provisioner import Sandbox

while sys.stdin.readline():
    box = Sandbox(project=".", cell_timeout=300)
    code = "import time; open('made', 'w').close(); print('running', flush=True); time.sleep(300)"
    result = box.run(code, on_stdout=lambda text: text.strip() and print(box.id, flush=True))
    print(result.error.name, flush=True)
"""


@pytest.fixture(scope="module")
def bob():
    run("useradd", "--system", "--no-create-home", "jupyter-sandbox")
    run("install", "-D", "-m", "644", CHECKOUT / "deploy/sandbox.toml", "/etc/jupyter/sandbox.toml")
    os.symlink(sys.prefix, "/opt/jupyterhub")
    shutil.copy(CHECKOUT / "deploy" / UNIT, "/etc/systemd/system")
    return machine.User("bob", 1002)


def test_the_administrator_and_a_user_are_told_the_services_own_command(bob):
    machine.restrict_the_service()
    setup = "/opt/jupyterhub/bin/jupyter-sandbox", "setup", "--no-microvm"
    command = printed_command(run(*machine.RESTRICTED, *setup, status=1))
    restriction = Path(f"/run/systemd/system/{UNIT}.d/restricted.conf")
    restriction.parent.mkdir()
    restriction.write_text(machine.RESTRICTED_UNIT)
    run("systemctl", "enable", "--now", UNIT)
    assert printed_command(bob.job("jupyter-sandbox run -- true", status=125)) == command
    run("sh", "-c", command)
    run(*machine.RESTRICTED, *setup)
    # NoNewPrivileges would keep the service in that profile. On Ubuntu it starts with none, as it now does.
    restriction.unlink()
    run("systemctl", "daemon-reload")
    run("systemctl", "restart", UNIT)


def test_restart_and_stop_end_a_users_kernel_close_its_log_and_leave_nothing(bob):
    (bob.home / "caller.py").write_text(CALLER)
    login = bob.login("python ../caller.py")
    with subprocess.Popen(login, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
        for verb in ("restart", "stop"):
            print(file=caller.stdin, flush=True)
            kernel = caller.stdout.readline().strip()
            assert (bob.home / "project/made").stat().st_uid == bob.uid
            (group,) = [each.parent for each in CGROUP.glob("*/jupyter-sandbox-*/memory.max")]
            assert (group / "memory.max").read_text() == f"{300 << 20}\n"
            members = (group / "cgroup.procs").read_text().split()
            profiles = {Path("/proc", pid, "attr/apparmor/current").read_text() for pid in members}
            assert profiles == {"jupyter-sandbox-userns-0 (unconfined)\n"}

            run("systemctl", verb, UNIT)
            assert caller.stdout.readline() == "SandboxLost\n"
            assert not group.exists() and not any(Path("/proc", pid).exists() for pid in members)
            (log,) = STATE.glob(f"users/{bob.uid}/logs/{kernel}*.jsonl")
            last = json.loads(log.read_text().splitlines()[-1])
            assert last["event"] == "end" and not last.get("recovered")
            eventually(lambda last=last: last["hash"] in run("journalctl", "--identifier=jupyter-sandbox"))
    assert run("systemctl", "show", "--property=Result", "--value", UNIT) == "success\n"
    assert "Killing process" not in run("journalctl", "--unit", UNIT)
    assert not CGROUP.exists() and not os.listdir("/run/jupyter-sandbox")
    assert not [*STATE.glob("users/*/run/*/sandboxes/*"), *STATE.glob("users/*/work/*/*/*")]
    assert "jupyter-sandbox" not in Path("/proc/1/mounts").read_text()
