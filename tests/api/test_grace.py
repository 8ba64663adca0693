"""What follows a timeout when the guest gets no CPU, and when the cell ignores it."""

import threading

from kernel_provisioner import Sandbox
from kernel_provisioner.warden.clocks import GRACE
from tests.leftovers import Footprint


def test_a_guest_that_could_not_run_keeps_its_variables_and_one_that_would_not_stop_is_lost(sandbox_home):
    with Sandbox() as box:
        box.run("import signal, time; x = 1")
        guest = [
            each
            for each in Footprint.of(box.id, sandbox_home).processes
            if "runsc-sandbox" in each.cmdline()[:1]
        ]
        assert guest
        later = threading.Timer(2 + GRACE + 1, lambda: [each.resume() for each in guest])

        def starve(_):
            for each in guest:
                each.suspend()
            later.start()

        result = box.run("print(end='.', flush=True); time.sleep(600)", timeout=2, on_stdout=starve)
        later.join()
        assert result.error.name == "CellTimeout" and box.run("x").text == "1"

        result = box.run("signal.signal(2, signal.SIG_IGN)\nwhile True: pass", timeout=1)
        assert result.error.name == "CellTimeout" and "variables are lost" in result.error.value
        assert box.run("x").error.name == "SandboxLost"
