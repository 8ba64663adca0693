"""How sandboxes start and end, and what a caller can and cannot do to their limits."""

import asyncio
import gc
import inspect
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_provisioner import AsyncSandbox, Sandbox, SandboxError, audit
from kernel_provisioner.api.settings import Launch
from kernel_provisioner.control import sandboxes
from kernel_provisioner.ipc import sockets
from kernel_provisioner.policy import places
from kernel_provisioner.records import Record
from tests.gates.network.servers import Server, echo
from tests.kernels import ROOT, eventually
from tests.leftovers import Footprint

pytestmark = pytest.mark.usefixtures("sandbox_home")

FOREVER = "import time; print('began', flush=True)\nwhile True: time.sleep(0.01)"
PAGES = "".join(
    (ROOT / "docs" / name).read_text() for name in ("python.md", "processes.md", "detached.md", "agents.md")
)
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES, re.S)


def running():
    return {each.status.id for each in sandboxes.running()}


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manuals_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example, {})


def test_both_classes_have_the_same_methods_and_the_manual_names_them():
    names = [name for name in vars(Sandbox) if name[0] != "_"]
    assert {*names, "start"} == {name for name in vars(AsyncSandbox) if name[0] != "_"}
    for name in filter(lambda name: callable(getattr(Sandbox, name)), names):
        ours, theirs = (str(inspect.signature(getattr(each, name))) for each in (Sandbox, AsyncSandbox))
        assert ours == theirs.replace("AsyncProcess", "Process")
        assert f"`{name}(" in PAGES


def test_an_exception_destroys_the_sandbox_and_its_project_but_not_its_log(sandbox_home):
    with pytest.raises(ZeroDivisionError), Sandbox() as box:
        assert sandboxes.find(box.id).status.profile == "agent"
        assert box.shell("mkdir -p a/b; touch a/b/c; chmod 500 a/b").ok
        footprint = Footprint.of(box.id, sandbox_home)
        raise ZeroDivisionError
    assert not box.project.exists() and box.id not in running()
    assert audit.verify(sandbox_home, box.id).status == "intact"
    footprint.wait_gone()
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        box.run("1")


def test_a_sandbox_that_is_let_go_ends():
    box = Sandbox()
    kernel_id, project = box.id, box.project
    del box
    gc.collect()
    eventually(lambda: kernel_id not in running() and not project.exists())


def test_an_async_sandbox_that_is_let_go_ends():
    async def main():
        box = await AsyncSandbox().start()
        kernel_id, project = box.id, box.project
        del box
        gc.collect()
        await asyncio.to_thread(eventually, lambda: kernel_id not in running() and not project.exists())

    asyncio.run(main())


def test_a_stalled_warden_is_not_asked_about_another_sandbox(monkeypatch):
    with Sandbox() as stalled, Sandbox() as box:
        pid, asked, connect = sandboxes.get(stalled.id).status.pid, set(), sockets.connect
        monkeypatch.setattr(sockets, "connect", lambda path: asked.add(path) or connect(path))
        os.kill(pid, signal.SIGSTOP)
        try:
            assert box.run("1", timeout=20).text == "1"
            assert {sandboxes.find(box.id[:8]).address} == asked
        finally:
            os.kill(pid, signal.SIGCONT)
        assert sandboxes.find("last").id == box.id


def test_the_callers_death_destroys_the_sandbox_and_its_project(sandbox_home):
    program = (
        "from kernel_provisioner import Sandbox\nbox = Sandbox()\n"
        f"box.run({FOREVER!r}, on_stdout=lambda _: print(box.id, box.project, flush=True))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as caller:
        try:
            kernel_id, project = caller.stdout.readline().split()
            footprint = Footprint.of(kernel_id, sandbox_home)
        finally:
            caller.kill()
    footprint.wait_gone()
    eventually(lambda: not Path(project).exists())


def test_it_can_be_used_and_closed_as_python_exits():
    program = (
        "import atexit, os\nfrom kernel_provisioner import Sandbox\nbox = Sandbox()\n"
        "atexit.register(lambda: print(box.run('1').text, box.close(), box.project.exists()))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 None False\n", "")


def test_cancelling_a_call_stops_its_cell_and_cancelling_the_block_destroys_the_sandbox():
    async def main():
        began, box = asyncio.Event(), AsyncSandbox()

        async def on_stdout(_):
            with pytest.raises(SandboxError, match="A callback cannot wait"):
                await box.run("1")
            began.set()

        async def cancel(work):
            began.clear()
            task = asyncio.create_task(work)
            await began.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

        async def block():
            async with box:
                await box.run(FOREVER, on_stdout=on_stdout)

        with pytest.raises(SandboxError, match="not been started"):
            await box.run("1")
        await box.start()
        await cancel(box.run(f"kept = 1\n{FOREVER}", on_stdout=on_stdout))
        assert (await box.run("kept", timeout=10)).text == "1"
        await cancel(block())
        assert box.id not in running() and not box.project.exists()

    asyncio.run(main())


def test_a_start_that_fails_or_is_cancelled_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(SandboxError, match=r"Sandbox: unknown key .*Did you mean 'cell_timeout'"):
        Sandbox(cell_timout=5)
    with pytest.raises(SandboxError, match="no such folder"):
        Sandbox(tmp_path / "absent")
    with pytest.raises(SandboxError, match="no such folder"):
        Sandbox(mounts=[tmp_path / "absent"])

    async def main():
        box = AsyncSandbox()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.start(), 0.02)
        return box.id

    kernel_id = asyncio.run(main())
    assert list(tmp_path.iterdir()) == []
    eventually(lambda: kernel_id not in running())


def test_the_default_profile_does_not_weaken_a_hostile_one(tmp_path, project, monkeypatch):
    (tmp_path / "policy.toml").write_text('profile = "hostile"')
    monkeypatch.setenv("JUPYTER_SANDBOX_POLICY", str(tmp_path / "policy.toml"))
    assert Launch("id", Record(str(project), {})).order.isolation == "microvm"


def test_a_longer_timeout_stays_under_the_projects_file(project):
    (project / "jupyter-sandbox.toml").write_text('cell_timeout = 1\ntask_gap = "2m"')
    with Sandbox(project, cell_timeout=1) as box:  # The file changes nothing here, and still binds.
        result = box.run("import time; time.sleep(20)", timeout=60)
        assert result.error.name == "CellTimeout" and "jupyter-sandbox.toml" in result.stderr
        with pytest.raises(SandboxError, match="task_gap is set by the project"):
            box.new_task()


def test_the_warden_holds_a_caller_to_the_administrators_ceilings(tmp_path, project, monkeypatch):
    admin = tmp_path / "admin.toml"
    ceilings = f'cell_timeout = 20\ntask_gap = 60\nallow_hosts = ["example.test"]\nproject = "{project}"'
    admin.write_text(f"[ceilings]\n{ceilings}")
    monkeypatch.setattr(places, "ADMIN_FILE", admin)
    with Sandbox(cell_timeout=0.3) as box:
        assert box.project.parent == project
        assert box.run("import time; time.sleep(0.6)").error.name == "CellTimeout"
        result = box.run("import time; time.sleep(0.6)", timeout="1h")
        assert result.ok and "cell_timeout of 20s" in result.stderr
        sandbox = sandboxes.get(box.id)
        for request in (lambda: sandbox.set_timeout("x", 21), sandbox.new_task):
            with pytest.raises(SandboxError, match="administrator's ceiling"):
                request()
        with pytest.raises(SandboxError, match="administrator's ceiling"):
            box.allow("other.test")


def test_only_a_new_task_or_a_plain_restart_renews_the_task():
    def use_up():
        assert box.run("import time; time.sleep(30)").error.name == "TaskTimeout"

    with Sandbox(task_timeout=1) as box:
        use_up()
        refused = box.run("1")
        assert (refused.error.name, refused.cell) == ("TaskTimeout", None)
        assert [each["action"] for each in refused.events] == ["refused"]
        box.new_task()
        assert box.run("1").cell  # It was let in, however long it then took.
        use_up()
        box.restart(keep_clocks=True)
        with pytest.raises(SandboxError, match="TaskTimeout"):
            box.list_files()
        box.restart()
        assert box.run("1").cell  # It was let in, however long it then took.


def test_a_kept_lifetime_ends_for_good():
    with Sandbox(lifetime=2) as box:
        assert box.run("import time; time.sleep(30)").error.name == "SandboxExpired"
        assert box.run("1", timeout=5).error.name == "SandboxExpired"
        for _ in range(2):
            with pytest.raises(SandboxError, match="reached its `lifetime`"):
                box.restart(keep_clocks=True)
        assert box.run("1").error.name == "SandboxExpired"


def test_allow_and_revoke_outlast_a_restart():
    server = Server(echo)
    host, dial = f"host.internal:{server.port}", f"socket.create_connection(('host.internal', {server.port}))"
    with Sandbox() as box:
        assert not box.run(f"import socket; {dial}").ok
        box.allow(host)
        box.restart()
        assert box.run(f"import socket; {dial}").ok
        box.revoke(host)
        result = box.run(dial)
        assert not result.ok and "denied" in [each.get("verdict") for each in result.events]
    server.close()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_twenty_run_side_by_side():
    async def one(number, all_there):
        async with AsyncSandbox(cell_timeout="2m") as box:
            await box.write_file("number", str(number))
            await all_there.wait()
            result = await box.run("int(open('number').read()) * 2", timeout=60)
            await all_there.wait()
            return box.id, result.text

    async def main():
        all_there = asyncio.Barrier(20)
        return await asyncio.gather(*(one(number, all_there) for number in range(20)))

    ids, texts = zip(*asyncio.run(main()), strict=True)
    assert texts == tuple(str(2 * number) for number in range(20))
    assert not running() & set(ids)
