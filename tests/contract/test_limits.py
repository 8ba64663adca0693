"""Limits hold, and a sandbox leaves nothing behind, on every backend."""

import signal

from tests.kernels import PATIENCE, eventually
from tests.leftovers import Footprint

BRIEF = PATIENCE / 30  # A time limit that ordinary cells stay under, on an emulated machine too.
PLAIN = "%xmode Minimal"  # An emulated machine takes seconds to draw a traceback.
DEAF = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass"


def assert_stopped(result, name, *words):
    """The documented shape: one error output, an error reply, and idle last."""
    (output,) = result.of("error")
    assert (output["ename"], result.error, result.reply["status"]) == (name, name, "error")
    assert result.messages[-1]["content"] == {"execution_state": "idle"}
    for word in words:
        assert word in output["evalue"]


def tripped(kernel):
    return [(each["limit"], each["action"]) for each in kernel.records("limit")]


def test_an_interrupt_keeps_the_variables(kernel):
    kernel.value("x = 5")
    cell = kernel.begin(f"{PLAIN}\nimport time; time.sleep(600)")
    kernel.manager.interrupt_kernel()
    assert kernel.result(cell).error == "KeyboardInterrupt"
    assert kernel.value("x") == 5


def test_a_cell_is_interrupted_at_its_limit_and_destroyed_if_it_will_not_stop(start, sandbox_home):
    kernel = start(cell_timeout=BRIEF)
    footprint = Footprint.of(kernel.id, sandbox_home)
    assert_stopped(
        kernel.run(f"{PLAIN}\nx = 5\nwhile True: pass"), "CellTimeout", "survived", "`cell_timeout = "
    )
    assert kernel.value("x") == 5
    assert_stopped(kernel.run(DEAF), "CellTimeout", "lost")
    eventually(lambda: not kernel.manager.is_alive())
    assert tripped(kernel) == [("cell_timeout", "interrupted")] * 2 + [("cell_timeout", "destroyed")]
    kernel.stop()
    footprint.wait_gone()


def test_processes_disk_cpus_and_memory_are_bounded(start):
    kernel = start(processes=64, disk="32MiB", cpus=1, memory="512MiB")
    assert kernel.value("import os; os.cpu_count(), len(os.sched_getaffinity(0))") == (1, 1)
    storm = kernel.run(
        f"{PLAIN}\nimport subprocess; children = []\n"
        "try:\n"
        "    for _ in range(100): children.append(subprocess.Popen(['sleep', '600']))\n"
        "finally:\n"
        "    for child in children: child.kill(); child.wait()"
    )
    assert storm.error == "BlockingIOError"
    full = kernel.run("with open('/tmp/big', 'wb') as f:\n    for _ in range(64): f.write(b'x' * 2**20)")
    assert "No space left" in full.reply["evalue"]
    # Deleting makes room again, for the project too.
    kernel.value("os.sync(); os.remove('/tmp/big')")
    kernel.value("with open('big', 'wb') as f: f.truncate(24 * 2**20)")
    hog = kernel.run("hoard = [bytearray(b'x') * 2**24 for _ in range(128)]")
    assert_stopped(hog, "SandboxOutOfMemory", "512MiB", "`memory = ", "lost")
    assert {("processes", "refused"), ("memory", "destroyed")} <= set(tripped(kernel))


def test_a_runtime_that_dies_loses_the_cell_and_leaves_nothing(start, sandbox_home):
    kernel = start()
    footprint = Footprint.of(kernel.id, sandbox_home)
    cell = kernel.begin("import time; time.sleep(600)")
    max(footprint.processes[1:], key=lambda each: each.num_threads()).send_signal(signal.SIGKILL)
    assert_stopped(kernel.result(cell), "SandboxLost")
    eventually(lambda: not kernel.manager.is_alive())
    kernel.restart(now=True)
    assert kernel.value("1 + 1") == 2
    kernel.stop()
    footprint.wait_gone()
