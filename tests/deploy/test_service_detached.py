"""Detached, paused and forked sandboxes under the machine's service."""

import json
import subprocess

import pytest

from kernel_provisioner import audit
from tests.deploy.served import ALICE, BOB, TEAM
from tests.deploy.service import Service
from tests.kernels import PATIENCE, eventually

pytestmark = pytest.mark.timeout(PATIENCE * 10)

CONFIG = """
[service]
[defaults]
isolation = "gvisor"
preload = "off"
pool_size = 0
[quotas]
kernels = 2
"""
GRANT = f"{CONFIG}[ceilings]\ndetach = true\n"


def python(user, code):
    """What a new process of the user's prints, or the last line of its error."""
    done = user.run(user.python, "-c", f"from kernel_provisioner import Sandbox\n{code}")
    return (done.stderr.splitlines() or [""])[-1] if done.returncode else done.stdout.strip()


def test_a_sandbox_is_its_users_alone_and_lasts_across_processes_and_a_restart_of_the_service():
    with Service(CONFIG) as service:
        alice, bob = service.user(ALICE), service.user(BOB)
        assert "detach = true" in python(alice, "Sandbox().detach()")
        service.configure(GRANT)
        made = "b = Sandbox(labels={'a': 'b'}); b.detach(); print(b.id, flush=True); import os\n"
        dies = "b.run('x = 42; print(flush=True)\\n!sleep 1\\nx', on_stdout=lambda _: os._exit(0))"
        box_id = python(alice, made + dies)
        connect = f"b = Sandbox.connect({box_id!r}); "

        in_other_groups = service.user(ALICE, [TEAM])
        assert python(in_other_groups, f"{connect}print(b.result().text)") == "42"
        assert "groups of another process" in python(in_other_groups, f"{connect}b.restart()")
        assert python(alice, f"{connect}print(b.run('x').text, len(Sandbox.list({{'a': 'b'}})))") == "42 1"
        assert python(bob, "print(Sandbox.list())") == "[]"
        assert "There is no sandbox" in python(bob, connect)
        for path in (alice.state / "kernels" / box_id / "shell", next(alice.state.glob("run/*/socket"))):
            assert "PermissionError" in python(bob, f"import os; os.stat({str(path)!r})")

        closed = "import os; os.mkdir('/tmp/d'); open('/tmp/d/f', 'w').close(); os.chmod('/tmp/d', 0)"
        spoil = "x = 0; os.chmod('/tmp/d', 0o700); os.remove('/tmp/d/f'); open('made', 'w').close()"
        look = "os.chmod('/tmp/d', 0o700); x, os.listdir('/tmp/d'), os.listdir()"
        rewinds = f"b.run({closed!r}); p = b.checkpoint(); b.run({spoil!r}); b.rewind(p)"
        assert python(alice, f"{connect}{rewinds}; print(b.run({look!r}).text)") == "(42, ['f'], [])"

        forks = f"{connect}f = b.fork(); print(f.run('x').text, flush=True)\n"
        assert python(alice, f"{forks}f.close()") == "42"
        assert "quota of kernels is 2" in python(alice, f"{forks}b.fork()")

        assert alice.command("pause", box_id).returncode == 0
        mark = alice.state / f"run/paused/{box_id}.json"
        assert "PermissionError" in python(alice, f"open({str(mark)!r}, 'w')")
        service.stop()
        service.start()
        assert [each["state"] for each in alice.listing("ps")] == ["paused"]
        environ = {"JUPYTER_SANDBOX_SERVICE": str(service.socket), "HOME": str(service.root)}
        as_root = [service.python, "-m", "kernel_provisioner.cli", "ps", "--json"]
        assert json.loads(subprocess.check_output(as_root, env=environ, cwd="/"))["id"] == box_id
        assert python(alice, f"{connect}print(b.run('x').text); b.restart(); b.pause()") == "42"

        project = alice.listing("ps")[0]["project"]
        assert alice.command("kill", box_id).returncode == 0
        left = [alice.state / name for name in ("kernels", "checkpoints", "run/paused")]
        eventually(lambda: not [each for folder in left for each in folder.iterdir()])
        assert "FileNotFoundError" in python(alice, f"import os; os.stat({project!r})")
        assert audit.verify(alice.state, box_id).status == "intact"
