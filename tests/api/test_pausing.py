"""Pause, resume and fork, across the ends of callers and supervisors."""

import asyncio
import gc
import json
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernel_provisioner import AsyncSandbox, Sandbox, SandboxError, audit
from kernel_provisioner.control import sandboxes
from kernel_provisioner.storage import paused
from tests.api.test_detached import command, events, leftovers
from tests.kernels import PATIENCE, eventually
from tests.leftovers import Footprint, alive

pytestmark = pytest.mark.usefixtures("sandbox_home")

STATE = "x = 41; open('/tmp/scratch', 'w').write('s'); open('file', 'w').write('p')"
CHECK = "x, open('/tmp/scratch').read(), open('file').read()"


def shown(box_id):
    (found,) = [
        each for each in map(json.loads, command("ps", "--json").splitlines()) if each["id"] == box_id
    ]
    return found


def age(state, box_id, seconds):
    """Make a pause older, in place of waiting."""
    path = state / f"run/paused/{box_id}.json"
    mark = json.loads(path.read_text())
    path.write_text(json.dumps(mark | {"time": mark["time"] - seconds}))


def test_a_detached_sandbox_is_paused_into_no_process_and_resumed_by_another_supervisor(sandbox_home):
    labels = {"job": uuid.uuid4().hex}
    box = Sandbox(labels=labels, allow_hosts=["a.example", "b.example"], lifetime=1000)
    box.detach()
    box.run(STATE)
    box.revoke("a.example")
    footprint = Footprint.of(box.id, sandbox_home)
    box.pause()
    box.pause()
    footprint.wait_gone()
    assert [(each.id, each.state, each.project) for each in Sandbox.list(labels)] == [
        (box.id, "paused", box.project)
    ]
    assert (shown(box.id)["state"], shown(box.id)["memory"]) == ("paused", 0)

    sandboxes.stop_all()
    eventually(lambda: not alive(footprint.supervisor))
    command("gc")
    age(sandbox_home, box.id, 400)
    with ThreadPoolExecutor() as threads:
        one, other = threads.map(Sandbox.connect, [box.id] * 2)
    assert one.run("x += 1").ok and other.run(CHECK).text == box.run(CHECK).text == "(42, 's', 'p')"
    status = sandboxes.get(box.id).status
    assert status.allow_hosts == ("b.example",) and status.time_left < 600 and status.detached
    assert events(sandbox_home, box.id).count("resume") == 1

    command("pause", box.id[:8])
    assert other.run("x").text == "42"  # A handle that was open goes on.
    box.pause()
    command("resume", box.id[:8])
    assert shown(box.id)["state"] == "idle"
    box.pause()
    one.close()
    eventually(lambda: not leftovers(sandbox_home, box.id, box.project))
    assert audit.verify(sandbox_home, box.id).status == "intact"
    with pytest.raises(SandboxError, match="closed while it was paused"):
        Sandbox.connect(box.id)


def test_a_paused_sandbox_outlasts_its_owner_and_a_killed_supervisor_but_not_its_lifetime(sandbox_home):
    program = f"import os, kernel_provisioner as k; b = k.Sandbox(); b.run({STATE!r}); b.pause(); "
    program += "print(b.id, flush=True); os.kill(os.getpid(), 9)"
    owner = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    box = Sandbox.connect(owner.stdout.strip())
    assert box.run(CHECK).text == "(41, 's', 'p')" and sandboxes.get(box.id).status.detached

    box.pause()
    age(sandbox_home, box.id, 3600)
    assert box.id not in [each.id for each in Sandbox.list()]
    assert not leftovers(sandbox_home, box.id, box.project)
    assert box.run("1").error.name == "SandboxExpired"

    box = Sandbox()
    box.run(STATE)
    footprint = Footprint.of(box.id, sandbox_home)
    box.pause()
    assert [each for each in footprint.processes if alive(each)] == [footprint.warden]
    assert box.run("x").text == "41" and not paused.exists(sandbox_home, box.id)
    box.pause()
    footprint.supervisor.kill()
    footprint.wait_gone()
    assert box.run(CHECK).text == "(41, 's', 'p')" and not sandboxes.get(box.id).status.detached
    box.pause()
    box_id, project = box.id, box.project
    sandboxes.stop_all()
    other = Sandbox.connect(box_id)
    del box  # It is no longer the owner.
    gc.collect()
    assert other.run("x").text == "41"
    other.pause()
    eventually(lambda: not [each for each in sandboxes.running() if each.id == box_id])
    assert shown(box_id)["state"] == "paused"
    command("kill", box_id)
    assert not leftovers(sandbox_home, box_id, project)


def test_the_supervisor_removes_a_paused_sandbox_at_the_end_of_its_lifetime(sandbox_home):
    box = Sandbox(lifetime=1000)
    box.pause()
    assert paused.read(sandbox_home, box.id).time_left < 1000
    sandboxes.get(box.id).extend("lifetime", 1000)
    assert paused.read(sandbox_home, box.id).time_left > 1000
    age(sandbox_home, box.id, paused.read(sandbox_home, box.id).time_left - 2)
    box.detach()
    eventually(lambda: not leftovers(sandbox_home, box.id, box.project))


def test_a_refused_resume_loses_nothing(sandbox_home, project):
    box = Sandbox(project)
    box.detach()
    box.run("x = 1")
    box.pause()
    (project / "jupyter-sandbox.toml").write_text('project_mode = "none"')
    with pytest.raises(SandboxError, match="another project"):
        Sandbox.connect(box.id)
    (project / "jupyter-sandbox.toml").write_text("cell_timeout = 1")
    assert box.run("x").text == "1"
    assert box.run("import time; time.sleep(20)").error.name == "CellTimeout"  # The policy now in force.
    box.close()


def test_a_fork_gains_no_time_or_host_and_outlives_its_parents_temporary_project(
    sandbox_home, tmp_path, monkeypatch
):
    policy, text = tmp_path / "policy.toml", 'isolation = "gvisor"\nallow_hosts = {}\nlifetime = {}'
    policy.write_text(text.format(["a.example", "b.example"], 1000))
    monkeypatch.setenv("JUPYTER_SANDBOX_POLICY", str(policy))

    async def main():
        box = await AsyncSandbox(labels={"of": "parent"}).start()
        await box.run(f"{STATE}; import random; random.random()")
        point = await box.checkpoint()
        await box.run("x = 0; open('file', 'w').write('later')")
        await box.revoke("a.example")
        await box.allow("added.example")
        policy.write_text(text.format(["a.example", "b.example", "c.example"], 9000))
        before = sandboxes.get(box.id).status
        fork = await box.fork(point, labels={"of": "fork"})
        status = sandboxes.get(fork.id).status
        assert status.allow_hosts == ("b.example", "added.example") and status.time_left < before.time_left
        assert status.task_left <= before.task_left
        assert (status.project_mode, status.labels, status.detached) == ("staged", {"of": "fork"}, False)
        assert (await fork.run(CHECK)).text == "(41, 's', 'p')"
        await fork.write_file("file", "forked")
        assert await box.read_file("file") == b"later"

        await box.pause()
        printed = (await asyncio.to_thread(command, "fork", box.id)).strip()
        assert shown(box.id)["state"] == "paused" and shown(printed)["detached"]
        await box.close()
        assert leftovers(sandbox_home, box.id, box.project) == [box.project]
        async with await AsyncSandbox.connect(printed) as second:
            assert (await second.run(CHECK)).text == "(0, 's', 'later')"
        await fork.pause()
        assert (await fork.run(CHECK)).text == "(41, 's', 'forked')"
        await fork.close()
        assert not leftovers(sandbox_home, fork.id, box.project) and not list(sandbox_home.glob("forks/*.*"))

    asyncio.run(main())


def test_a_fork_never_writes_to_its_parents_mount(project, tmp_path):
    (results := tmp_path / "results").mkdir()
    with Sandbox(project, project_mode="ro", mounts=[f"{results}:rw"], preload="off", pool_size=0) as box:
        with pytest.raises(SandboxError, match=f"would share {results} with its parent"):
            box.fork()
        assert box.run(f"open('{results}/a', 'w').close()").ok


def test_a_notebooks_paused_kernel_outlasts_its_supervisor_and_then_jupyter(start, sandbox_home):
    kernel = start(preload="off")
    kernel.run(STATE)
    supervisor = Footprint.of(kernel.id, sandbox_home).supervisor
    command("pause", kernel.id)
    supervisor.kill()
    eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True)  # As Jupyter does for a kernel that has died.
    assert kernel.value(CHECK) == (41, "s", "p")

    command("pause", kernel.id)
    kernel.stop(now=False)
    with Sandbox.connect(kernel.id) as box:
        assert box.run(CHECK).text == "(41, 's', 'p')" and shown(box.id)["profile"] == "notebook"
