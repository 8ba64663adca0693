"""Time limits on real sandboxes. test_clocks.py has the rules' finer points."""

import signal
import time

import pytest

from kernel_provisioner.control import sandboxes
from kernel_provisioner.errors import SandboxError
from tests.contract.test_limits import assert_stopped, tripped
from tests.kernels import PATIENCE, eventually
from tests.leftovers import Footprint, alive

SPIN = "while True: pass"


def test_a_swallowed_interrupt_is_still_a_timeout_and_children_go_too(start):
    kernel = start(cell_timeout=3)
    kernel.value(
        "import subprocess, time; older = subprocess.Popen(['sleep', '600'], start_new_session=True)"
    )
    result = kernel.run(
        "child = subprocess.Popen('trap \"\" INT; exec sleep 600', shell=True, start_new_session=True)\n"
        "try: time.sleep(600)\n"
        "except KeyboardInterrupt: print('swallowed')"
    )
    assert_stopped(result, "CellTimeout", "3s", "survived")
    assert kernel.value("child.wait(2), older.poll()") == (-9, None)
    assert kernel.records("cell")[-3]["outcome"] == "CellTimeout"


def test_time_in_the_queue_and_at_input_does_not_count(start):
    kernel = start(cell_timeout=3)
    asking = kernel.client.execute("input()")
    queued = kernel.client.execute("1")
    kernel.client.get_stdin_msg(timeout=PATIENCE)
    time.sleep(3.5)
    kernel.client.input("late")
    assert (kernel.result(asking).text, kernel.result(queued).text) == ("'late'", "1")


def test_every_path_that_runs_code_is_timed(start):
    kernel = start(cell_timeout=2)
    kernel.value(
        f"def spin(*_):\n    {SPIN}\nget_ipython().kernel.comm_manager.register_target('spin', spin)"
    )
    assert kernel.run("", user_expressions={"x": "spin()"}).error == "CellTimeout"
    comm = kernel.client.session.msg("comm_open", {"comm_id": "c", "target_name": "spin", "data": {}})
    kernel.client.shell_channel.send(comm)
    assert "CellTimeout" in [each["content"].get("ename") for each in kernel.published(comm["msg_id"])]
    # A subshell is a thread, which no interrupt reaches.
    kernel.client.control_channel.send(kernel.client.session.msg("create_subshell_request", {}))
    message = kernel.client.session.msg("execute_request", {"code": "spin()"})
    message["header"]["subshell_id"] = kernel.client.get_control_msg(timeout=PATIENCE)["content"][
        "subshell_id"
    ]
    kernel.client.shell_channel.send(message)
    assert_stopped(kernel.result(message["msg_id"]), "CellTimeout", "lost")


def test_code_on_the_control_channel_is_timed(start):
    kernel = start(cell_timeout=1)
    kernel.client.control_channel.send(kernel.client.session.msg("execute_request", {"code": SPIN}))
    assert kernel.client.get_control_msg(timeout=PATIENCE)["content"]["ename"] == "CellTimeout"
    assert kernel.records("cell")[0]["channel"] == "control"


def test_a_task_stops_the_cell_aborts_the_queue_and_ends_after_the_gap(start):
    kernel = start(task_timeout=3, task_gap=3)
    cells = [kernel.client.execute(code, stop_on_error=False) for code in ("x = 1", SPIN, "x = 2")]
    first, second, third = map(kernel.result, cells)
    assert first.error is None and third.reply["status"] == "aborted"
    assert_stopped(second, "TaskTimeout", "3s", "survived", "`task_timeout = ")
    assert_stopped(kernel.run("x = 3"), "TaskTimeout")
    assert kernel.reply(kernel.client.complete("x."))["ename"] == "TaskTimeout"  # It would run code.
    assert kernel.reply(kernel.client.kernel_info())["status"] == "ok"
    assert eventually(lambda: kernel.run("x").text) == "1"


def test_cpu_that_no_cell_accounts_for_is_charged_to_the_task(start):
    kernel = start(task_timeout=1)
    kernel.run(
        "import subprocess; subprocess.Popen('while :; do :; done', shell=True, start_new_session=True)"
    )
    eventually(lambda: not kernel.manager.is_alive())
    assert tripped(kernel)[-1] == ("task_timeout", "destroyed")
    kernel.restart(now=True)
    assert "Code ran on in the background" in kernel.run("1").stderr


def test_an_expired_sandbox_holds_nothing_and_is_revived_only_by_a_restart(start, sandbox_home):
    kernel = start(lifetime=8)
    footprint = Footprint.of(kernel.id, sandbox_home)
    result = kernel.run("import time; time.sleep(600)")
    assert_stopped(result, "SandboxExpired", "8s", "`lifetime = ")
    assert "reaches its lifetime" in result.stderr
    eventually(lambda: not any(map(alive, footprint.processes[1:])))
    eventually(lambda: not any(path.exists() for path in footprint.paths[1:]))
    time.sleep(1.5)
    assert kernel.manager.is_alive(), "Jupyter would restart a dead kernel"
    assert_stopped(kernel.run("1"), "SandboxExpired")
    assert kernel.reply(kernel.client.kernel_info())["status"] == "ok"
    kernel.restart()
    assert kernel.value("1") == 1


def test_a_person_can_give_more_time(start):
    kernel = start(cell_timeout=4)
    with pytest.raises(SandboxError, match="No cell is running"):
        sandboxes.find(kernel.id).extend("cell_timeout", 60)
    cell = kernel.begin("import time; time.sleep(4.5)")
    sandboxes.find(kernel.id).extend("cell_timeout", 60)
    assert kernel.result(cell).error is None
    assert kernel.records("policy")[0]["action"] == "extend"


def test_output_past_the_limit_is_cut_and_the_cell_still_ends(start):
    kernel = start(max_output="100KiB")
    result = kernel.run("for _ in range(30): print('x' * 100_000, flush=True)\n1 / 0")
    assert 50_000 < len(result.stdout) <= 102_500
    assert result.stderr.count("max_output (100KiB)") == 1
    assert result.of("error")[0]["ename"] == "ZeroDivisionError"
    assert kernel.run("print('again')").stdout == "again\n"
    assert tripped(kernel) == [("max_output", "cut")]


def test_comms_from_the_client_do_not_renew_a_running_cells_output(start):
    kernel = start(max_output="100KiB")
    cell = kernel.begin("for _ in range(4): print('x' * 60_000, flush=True); input()", allow_stdin=True)
    for _ in range(4):
        kernel.client.get_stdin_msg(timeout=PATIENCE)
        kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": "c", "data": {}}))
        eventually(lambda: kernel.records("cell")[-1].get("kind") == "comm")
        kernel.client.input("")
    assert len(kernel.result(cell).stdout) <= 102_500


def test_crashing_wins_neither_a_new_lifetime_nor_a_revoked_host(start):
    kernel = start(lifetime=1000, allow_hosts=["data.example", "other.example"])
    sandboxes.find(kernel.id).revoke("data.example")
    left = kernel.status()["time_left"]
    kernel.run("import os; os._exit(0)")
    eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True)
    after_crash = kernel.status()
    assert after_crash["time_left"] < left - 1 and after_crash["allow_hosts"] == ["other.example"]
    began = time.monotonic()
    kernel.restart()
    assert kernel.status()["time_left"] > 1000 - (time.monotonic() - began)


@pytest.mark.parametrize("victim", ["kernel", "files-gate", "warden"])
def test_crashing_wins_no_disk_space(start, sandbox_home, project, victim):
    kernel = start(disk="64MiB")
    footprint = Footprint.of(kernel.id, sandbox_home)
    fill = "import pathlib; pathlib.Path({!r}).write_bytes(bytes(40 << 20))"
    kernel.begin(f"{fill.format('first')}\nimport os, time\nos.mkdir('written')\ntime.sleep(600)")
    eventually((project / "written").exists)
    if victim == "kernel":
        kernel.manager.signal_kernel(signal.SIGSEGV)
    else:
        (footprint.warden if victim == "warden" else footprint.named(victim)).kill()
    eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True)
    assert kernel.raises(fill.format("second")) == "OSError"
