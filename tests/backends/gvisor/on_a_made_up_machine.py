"""Real runsc with nvproxy, over devices that compute nothing. test_gpu_made_up.py runs this among them."""

import json
from pathlib import Path

import pytest
from jupyter_client.kernelspec import get_kernel_spec

from kernel_provisioner.backends.gvisor import drivers, releases
from kernel_provisioner.cli import gpu
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.runtimes.runsc import find_runsc
from tests.backends.gvisor.machine import MODULES, a_supported_version, change_driver
from tests.kernels import command

DEVICES = "import glob, os; sorted(glob.glob('/dev/nvidia*'))"
OPENS = "os.close(os.open({!r}, os.O_RDWR))"


def test_setup_installs_a_kernel_that_restores_from_a_snapshot(sandbox_home, start, capsys):
    gpu.set_up(sandbox_home)
    assert "restored from a snapshot taken before CUDA starts" in capsys.readouterr().out
    spec = get_kernel_spec("sandboxed-python-gpu")
    assert spec.display_name == "Sandboxed Python (GPU)"
    assert gpu.examine(sandbox_home)[0]

    kernel = start(**spec.metadata["kernel_provisioner"]["config"])
    assert (kernel.status()["boot"], len(kernel.records("sandbox")[0]["gpus"])) == ("snapshot", 3)
    for device in kernel.value(DEVICES):
        kernel.value(OPENS.format(device))
    assert kernel.value("os.popen('nvidia-smi').read()") == "made up\n"
    assert "nvidia-smi" in json.dumps(kernel.records("exec"))
    library = "os.environ['LD_LIBRARY_PATH'] + '/libcuda.so.1'"
    assert kernel.value(f"open({library}).read()") == "libcuda"
    assert kernel.run(f"open({library}, 'a')").error == "OSError"


def test_where_runsc_cannot_save_the_start_is_cold_and_says_so(start):
    Path(MODULES, "eager.py").write_text("import os; held = os.open('/dev/nvidiactl', os.O_RDWR)")
    kernel = start(gpus=[0], preload=["eager"], env={"PYTHONPATH": MODULES, "LD_LIBRARY_PATH": "/mine"})
    first = kernel.run(DEVICES)
    assert "starts cold" in first.stderr and "`preload`" in first.stderr
    assert eval(first.text) == ["/dev/nvidia-uvm", "/dev/nvidia2", "/dev/nvidiactl"]
    kernel.value(OPENS.format("/dev/nvidia2"))
    assert "/dev/nvidiactl" in kernel.value(
        "[os.path.realpath(each) for each in glob.glob('/proc/self/fd/*')]"
    )
    assert kernel.value("os.environ['LD_LIBRARY_PATH']") == "/.sandbox/gpu/lib:/mine"
    record = kernel.records("sandbox")[0]
    assert (record["isolation"], record["boot"], record["gpus"]) == ("gvisor", "cold", ["GPU 0 (Tesla T0)"])
    assert "gVisor, with GPU 0 (Tesla T0)" in kernel.reply(kernel.client.kernel_info())["banner"]
    kernel.value("_ = os.system('/bin/true seen > out.txt')")
    assert ["/bin/true", "seen"] in [each["argv"] for each in kernel.records("exec")]
    assert (kernel.project / "out.txt").exists()


# Debian's runsc lacks the flag. With this around it, it is as one that defines no unlisted driver.
WITH_THE_FLAG = """#!/bin/sh
[ $1 != flags ] || echo '  {flag}'
for word; do shift; [ "$word" = {flag} ] || set -- "$@" "$word"; done
exec {runsc} "$@"
"""


def test_an_unlisted_driver_needs_the_setting_and_shows_as_weaker(sandbox_home, start, project):
    version = a_supported_version().rpartition(".")[0] + ".99"
    change_driver(version)
    settings = {"gpus": 1, "preload": "off", "pool_size": 0}
    if not releases.known_flags(runsc := str(find_runsc(sandbox_home)), ["flags"], drivers.UNLISTED_FLAG):
        (newer := sandbox_home / "runtimes/runsc-newer/runsc").parent.mkdir()
        newer.write_text(WITH_THE_FLAG.format(flag=drivers.UNLISTED_FLAG, runsc=runsc))
        newer.chmod(0o755)

    kernel = start(**settings, unlisted_gpu_driver="allow")
    kernel.value(f"import os; {OPENS.format('/dev/nvidiactl')}")
    record, status = kernel.records("sandbox")[0], kernel.status()
    assert status["unlisted_driver"] and status["boot"] == "snapshot"
    assert record["weaker"] == status["weaker"] and f"driver {version}" in status["weaker"][0]
    assert record["policy"]["unlisted_gpu_driver"] == "allow"
    assert "unlisted driver (weaker)" in kernel.reply(kernel.client.kernel_info())["banner"]
    assert "gvisor, unlisted driver (weaker)" in command("ps").stdout
    with pytest.raises(SandboxError, match=f"driver is {version}"):  # Though there is a snapshot now.
        start(**settings)

    options = ["--gpus=1", "--preload=off", "--pool-size=0", "--unlisted-gpu-driver=allow"]
    assert command("install", "--name=unlisted", *options).returncode == 0
    rows = map(json.loads, command("doctor", "--json", "--kernel=unlisted", cwd=project).stdout.splitlines())
    weaker = {row["check"]: row["status"] for row in rows if "(weaker)" in row["text"]}
    assert weaker == {"gpu": "warn", "sandbox": "warn"}

    change_driver("470.1.02")
    with pytest.raises(SandboxError, match="lists none of the 470 series"):
        start(**settings, unlisted_gpu_driver="allow")
