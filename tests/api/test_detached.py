"""Sandboxes that outlive their caller, and are found and used again."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernel_provisioner import AsyncSandbox, Sandbox, SandboxError, audit
from kernel_provisioner.control import maintenance, sandboxes
from kernel_provisioner.errors import Code
from kernel_provisioner.policy import places
from tests.kernels import PATIENCE, eventually
from tests.leftovers import Footprint

pytestmark = pytest.mark.usefixtures("sandbox_home")

UNTIL_GO = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n"
WORKER = f"""
import os, sys, kernel_provisioner as k
box = k.Sandbox(labels={{"job": sys.argv[1], "team": "a"}}, cell_timeout="5m")
box.detach()
box.shell("echo earlier; exit 3")
code = "print('before', flush=True)\\n" + {UNTIL_GO!r} + "print('after'); open('made', 'w'); x = 42; x"
box.run(code, on_stdout=lambda _: os.kill(os.getpid(), 9))
"""


def command(*arguments):
    argv = [sys.executable, "-m", "kernel_provisioner.cli", *arguments]
    return subprocess.check_output(argv, text=True, timeout=PATIENCE)


def events(state, kernel_id):
    records = audit.LogReader(audit.log_path(state, kernel_id)).records(where=audit.Filter(("sandbox",)))
    return [each["event"] for each in records]


def leftovers(state, box_id, project):
    """What a kernel has on disk, apart from its log and its undo store."""
    places = "kernels/{}", "checkpoints/{}", "run/carried/{}.json", "run/paused/{}.json"
    return [each for each in (*(state / place.format(box_id) for place in places), project) if each.exists()]


def test_a_worker_that_is_killed_in_a_cell_comes_back_for_the_result(sandbox_home):
    job = uuid.uuid4().hex
    assert subprocess.run([sys.executable, "-c", WORKER, job], timeout=PATIENCE).returncode == -signal.SIGKILL
    assert Sandbox.list(labels={"job": job, "team": "b"}) == []
    (found,) = Sandbox.list(labels={"job": job})
    assert (found.state, found.labels, found.detached) == ("busy", {"job": job, "team": "a"}, True)
    (shown,) = [
        each for each in map(json.loads, command("ps", "--json").splitlines()) if each["id"] == found.id
    ]
    assert shown["detached"] and shown["labels"] == found.labels

    box, footprint = Sandbox.connect(found.id), Footprint.of(found.id, sandbox_home)
    assert (box.project, box.labels) == (found.project, found.labels)
    result = box.result(on_stdout=lambda _: (box.project / "go").touch())
    assert (result.stdout, result.text, result.error, result.cell) == ("before\nafter\n", "42", None, 2)
    assert "made" in [each["path"] for each in result.events if each["type"] == "file"]
    assert box.result().stdout == result.stdout
    earlier = box.result(1)
    assert (earlier.stdout, earlier.exit_code, earlier.cell) == ("earlier\n", 3, 1)
    with pytest.raises(SandboxError, match="No result of cell 9"):
        box.result(9)
    assert box.run("x").text == "42"

    del box, result  # Letting go of a handle ends nothing.
    gc.collect()
    with Sandbox.connect(found.id) as box:
        assert box.run("x").text == "42"
    assert leftovers(sandbox_home, found.id, found.project) == []
    footprint.wait_gone()
    assert events(sandbox_home, found.id) == ["start", "detach", "connect", "connect", "end"]
    with pytest.raises(SandboxError, match="The sandbox was closed") as refusal:
        Sandbox.connect(found.id)
    assert refusal.value.code is Code.NOT_FOUND and Sandbox.list(labels={"job": job}) == []


def test_two_callers_take_turns_and_either_can_interrupt_restart_and_close(sandbox_home):
    with Sandbox(cell_timeout="5m", max_output="off") as first:
        first.detach()
        assert first.result() is None
    second = Sandbox.connect(first.id)
    first.run("import time; n = 0; open('/tmp/kept', 'w').close()")

    def count(box):
        return [box.run(f"m = n; time.sleep(0.01); n = m + 1; print({id(box)})") for _ in range(10)]

    with ThreadPoolExecutor() as threads:
        for box, results in zip((first, second), threads.map(count, (first, second)), strict=True):
            assert {each.stdout for each in results} == {f"{id(box)}\n"}
            assert all({event["cell"] for event in each.events} == {each.cell} for each in results)
        assert second.run("n").text == "20"

        running = threads.submit(first.run, UNTIL_GO)
        eventually(lambda: sandboxes.get(first.id).status.state == "busy")
        waiting = threads.submit(second.run, "n = -1")
        sandboxes.get(first.id).interrupt(eventually(lambda: second._box._kernel._cell).id)
        third = Sandbox.connect(first.id)
        third.interrupt()  # It has no call of its own, so it stops the one that runs.
        assert running.result().error.name == "KeyboardInterrupt"
        assert waiting.result().error.name == "KeyboardInterrupt" and waiting.result().cell is None
    assert third.run("n").text == "20"

    long = first.run("for _ in range(20): print('x' * 2**20, flush=True)\n'end'")
    kept = second.result()
    assert len(long.stdout) > 20 << 20 and 8 << 20 < len(kept.stdout) <= 16 << 20
    assert kept.ok and "Only the first 16 MiB" in kept.stderr

    assert second.run("import os; os._exit(1)").error.name == "SandboxLost"
    second.restart()
    result = first.run("import os; os.path.exists('/tmp/kept'), 'n' in dir()")
    assert result.text == "(True, False)" and "Another caller has restarted" in result.stderr
    assert sandboxes.get(first.id).status.detached

    second.close()
    assert leftovers(sandbox_home, first.id, first.project) == []
    assert first.run("1").error.name == "SandboxLost"
    with pytest.raises(SandboxError, match="has ended"):
        first.restart()


def test_a_sandbox_that_is_not_detached_dies_with_its_owner_whoever_is_connected(sandbox_home):
    program = "import kernel_provisioner as k; box = k.Sandbox(); print(box.id, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as owner:
        box = Sandbox.connect(owner.stdout.readline().strip())
        footprint = Footprint.of(box.id, sandbox_home)
        assert box.run("1").ok
        owner.kill()
    footprint.wait_gone()
    eventually(lambda: not leftovers(sandbox_home, box.id, box.project))


@pytest.mark.parametrize("ending", ["lifetime", "timeout", "kill", "warden", "supervisor", "everything"])
def test_each_ending_removes_all_of_a_detached_sandbox(sandbox_home, ending):
    async def main():
        box = await AsyncSandbox(lifetime="10m").start()
        await box.detach()
        found = box.id, box.project, Footprint.of(box.id, sandbox_home)
        if ending == "timeout":
            code = "import signal; signal.signal(2, signal.SIG_IGN); print(flush=True)\nwhile True: pass"
            began = asyncio.Event()
            running = asyncio.create_task(box.run(code, timeout=2, on_stdout=lambda _: began.set()))
            await began.wait()
            await box._kernel.close(for_good=False)  # As if its process had died.
            await running
        else:
            await box.__aexit__()
        return found

    if ending == "lifetime":  # A handle that is still open does not keep it.
        box = Sandbox(lifetime=3)
        box.detach()
        box_id, project, footprint = box.id, box.project, Footprint.of(box.id, sandbox_home)
    else:
        box_id, project, footprint = asyncio.run(main())
    if ending == "kill":
        command("kill", box_id)
    elif ending in ("warden", "supervisor"):
        getattr(footprint, ending).kill()
    elif ending == "everything":
        for each in (footprint.supervisor, footprint.warden):
            each.suspend()
        for each in (footprint.warden, footprint.supervisor):
            each.kill()
        assert leftovers(sandbox_home, box_id, project)
        eventually(lambda: maintenance.collect_garbage(False) is None or not project.exists())
        (sandbox_home / f"run/carried/{box_id}.json").unlink(missing_ok=True)  # It expires with the log.
    footprint.wait_gone()
    if ending == "supervisor":
        eventually(
            lambda: leftovers(sandbox_home, box_id, project) == [sandbox_home / f"run/carried/{box_id}.json"]
        )
        return
    eventually(lambda: not leftovers(sandbox_home, box_id, project))
    with pytest.raises(
        SandboxError, match={"lifetime": "lifetime of 3s", "timeout": "limit of 2s"}.get(ending, "ended")
    ):
        Sandbox.connect(box_id)


def test_a_dropped_async_handle_closes_its_connections(box):
    async def main():
        async def use():
            assert (await (await AsyncSandbox.connect(box.id)).run("1")).ok
            gc.collect()
            await asyncio.sleep(0.05)
            gc.collect()
            return len(os.listdir("/proc/self/fd"))

        first = await use()
        assert [await use() for _ in range(4)][-1] <= first
        assert box.id in [each.id for each in await AsyncSandbox.list()]

    asyncio.run(main())


def test_the_record_is_private_and_holds_neither_the_environment_nor_a_secret(sandbox_home, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-secret-value")
    monkeypatch.setenv("UNRELATED", "another-value")
    secrets = {"TOKEN": {"env": "TOKEN", "hosts": ["a.example"]}}
    with Sandbox(secrets=secrets, allow_hosts=["a.example"], env=["UNRELATED"]) as box:
        folder = sandbox_home / "kernels" / box.id
        text = (folder / "record.json").read_text()
        assert folder.stat().st_mode & 0o777 == 0o700 and "-value" not in text and "a.example" in text
        (folder / "record.json").write_text(json.dumps(json.loads(text) | {"format": 2}))
        with pytest.raises(SandboxError, match="Another release"):
            Sandbox.connect(box.id)


def test_ceilings_grant_no_detaching_unless_they_say_so(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "ADMIN_FILE", admin := tmp_path / "admin.toml")
    admin.write_text('[ceilings]\nlifetime = "2h"')
    with Sandbox() as box:
        with pytest.raises(SandboxError, match="detach = true"):
            box.detach()
        assert box.run("1").ok and not sandboxes.get(box.id).status.detached
        admin.write_text("[ceilings]\ndetach = true")
        box.restart()
        box.detach()
        admin.write_text("[ceilings]\ndetach = false")
        with pytest.raises(SandboxError, match="detach = true"):
            box.restart()
        assert box.run("1").ok
        box.close()
    admin.write_text('[ceilings]\ndetach = "no"')
    with pytest.raises(SandboxError, match="detach: write true or false"):
        Sandbox()


def test_a_notebooks_kernel_is_listed_and_cannot_be_connected_to(start, sandbox_home):
    kernel = start()
    assert kernel.id in [each.id for each in Sandbox.list()]
    with pytest.raises(SandboxError, match="kernel of a notebook"):
        Sandbox.connect(kernel.id)
    assert kernel.value("1 + 1") == 2
    kernel.stop()
    eventually(lambda: not (sandbox_home / "kernels" / kernel.id).exists())


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: Sandbox(labels=["a"]), TypeError, "labels"),
        (lambda: Sandbox(labels={"job": 7}), TypeError, "labels"),
        (lambda: Sandbox(labels={"job": "x" * 257}), ValueError, "labels"),
        (lambda: Sandbox.list(labels={"job": 7}), TypeError, "labels"),
        (lambda: Sandbox.connect(Path("a")), TypeError, "id"),
        (lambda: Sandbox.connect("../a"), SandboxError, "not a usable id"),
        (lambda: Sandbox.connect("unknown"), SandboxError, "There is no sandbox"),
    ],
)
def test_wrong_arguments_raise(call, error, text):
    with pytest.raises(error, match=text):
        call()
