"""Whatever dies or misbehaves, nothing is left, the log is closed, and the next start works."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from kernel_provisioner import audit
from kernel_provisioner.backends import snapshots
from kernel_provisioner.client.endpoints import PORT_NAMES, Endpoints
from kernel_provisioner.client.launch import describe
from kernel_provisioner.client.lease import Lease
from kernel_provisioner.client.state import state_home
from kernel_provisioner.control import sandboxes
from kernel_provisioner.errors import SandboxError
from tests.contract.test_limits import assert_stopped
from tests.kernels import ROOT, command, eventually
from tests.leftovers import Footprint, alive, own_processes

JUPYTER = """
import os, sys, time
from tests.kernels import Kernel, eventually, manager_for
kernel = Kernel(manager_for({}), sys.argv[1])
kernel.begin("while True: pass")
if not os.fork():  # A fork keeps the lease's socket open.
    sys.stdin.read()
    os._exit(0)
print(kernel.id, flush=True)
time.sleep(600)
"""


def assert_closed(kernel_id):
    path = audit.log_path(state_home(), kernel_id)
    eventually(lambda: b'"reason"' in path.read_bytes().splitlines()[-1])
    eventually(lambda: '"intact"' in command("audit", "verify", kernel_id, "--json").stdout)


def test_the_death_of_jupyter_ends_its_sandbox(sandbox_home, project):
    argv = [sys.executable, "-c", JUPYTER, project]
    with subprocess.Popen(
        argv, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as jupyter:
        try:
            kernel_id = jupyter.stdout.readline().strip()
            footprint = Footprint.of(kernel_id, sandbox_home)
        finally:
            jupyter.kill()
        footprint.wait_gone()
    assert_closed(kernel_id)


@pytest.mark.parametrize("victim", ["warden", "supervisor", "files-gate", "network-gate", "sandbox-monitor"])
def test_the_death_of_any_part_ends_the_sandbox(start, sandbox_home, victim):
    kernel = start()
    kernel.value("import pathlib; _ = pathlib.Path('whole').write_text('whole')")
    footprint = Footprint.of(kernel.id, sandbox_home)
    cell = kernel.begin("while True: pass")
    (getattr(footprint, victim, None) or footprint.named(victim)).kill()
    if victim != "warden":
        assert_stopped(kernel.result(cell), "SandboxLost")
    eventually(lambda: not kernel.manager.is_alive())
    eventually(lambda: not any(map(alive, footprint.processes)))
    assert_closed(kernel.id)
    kernel.restart(now=True)
    assert kernel.value("open('whole').read()") == "whole"
    kernel.stop()
    footprint.wait_gone()


def test_a_stalled_gate_does_not_stop_the_clock(start, sandbox_home):
    kernel = start(cell_timeout=2)
    footprint = Footprint.of(kernel.id, sandbox_home)
    cell = kernel.begin("import os\nwhile True: os.listdir('.')")
    footprint.named("files-gate").send_signal(signal.SIGSTOP)
    assert_stopped(kernel.result(cell), "CellTimeout", "lost")
    kernel.stop()
    footprint.wait_gone()


def test_a_log_that_is_full_stops_the_sandbox(start):
    kernel = start(audit_max_size="64KiB")
    result = kernel.run("import os\nfor n in range(100_000): os.mkdir(f'/tmp/{n}')")
    assert_stopped(result, "SandboxLost", "`audit_max_size = ")
    eventually(lambda: "reason" in kernel.records()[-1])  # The cell is answered before the log is closed.
    assert kernel.records()[-1]["reason"] == "audit"


FULL_DISK = """
import os, sys, pytest
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.control import sandboxes
from tests.kernels import Kernel, eventually, manager_for
state, project = sys.argv[1:]
try:
    kernel = Kernel(manager_for({}), project)
    os.system(f"cat /dev/zero > {state}/filler 2> /dev/null")
    result = kernel.run("import os\\nfor n in range(100_000): os.system('/bin/true ' + 'x' * 20_000)")
    assert result.error == "SandboxLost" and "No space left" in result.reply["evalue"], result.reply
    eventually(lambda: "reason" in kernel.records()[-1])
    assert kernel.records()[-1]["reason"] == "audit"
    kernel.stop()
    os.system(f"cat /dev/zero >> {state}/filler 2> /dev/null")
    with pytest.raises(SandboxError, match="No space left"):
        Kernel(manager_for({}), project)
    os.unlink(f"{state}/filler")
    kernel = Kernel(manager_for({}), project)
    assert kernel.value("1") == 1
    kernel.stop()
finally:
    sandboxes.stop_all()
"""


def test_a_full_state_disk_stops_the_sandbox_and_says_so(sandbox_home, project, tmp_path):
    state = tmp_path / "state"
    state.mkdir()
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    mount = ["sh", "-c", 'mount -t tmpfs -o size=300m none "$0" && exec "$@"', state]
    argv = [*unshare, *mount, sys.executable, "-c", FULL_DISK, state, project]
    environ = os.environ | {"JUPYTER_SANDBOX_HOME": str(state)}
    result = subprocess.run(argv, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("victim", ["jupyter", "warden", "supervisor"])
def test_a_kill_in_the_middle_of_a_start_leaves_nothing(start, sandbox_home, project, victim):
    start().stop()  # So that no snapshot is being built.
    sandboxes.stop_all()
    argv = [sys.executable, "-c", JUPYTER, project]
    with subprocess.Popen(argv, cwd=ROOT, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as jupyter:
        try:
            monitor = eventually(lambda: own_processes(sandbox_home, "sandbox-monitor"))[0]
            warden = monitor.parent()
            started = [warden, *warden.children(recursive=True)]
            {"jupyter": jupyter, "warden": warden, "supervisor": warden.parent()}[victim].kill()
            eventually(lambda: not any(map(alive, started)))
        finally:
            jupyter.kill()
    eventually(lambda: not list(sandbox_home.glob("run/*/s[ac]*/*")))
    assert start().value("1") == 1


def test_starts_that_are_abandoned_disturb_no_other_kernel(start, sandbox_home, project):
    async def abandon(delay):
        state, order, claim = describe(
            "abandoned", project, os.environ, key=b"", signature_scheme="", kernelspec={"pool_size": 0}
        )
        endpoints = Endpoints("tcp", "127.0.0.1", dict.fromkeys(PORT_NAMES, 0))
        with closing(endpoints), closing(Lease(state)) as lease, suppress(TimeoutError):
            await asyncio.wait_for(lease.launch(order, claim, endpoints.listeners), delay)

    sandboxes.stop_all()
    kernel = start(pool_size=0)  # The pool would otherwise fill meanwhile.
    builds = {path: path.stat().st_size for path in sandbox_home.glob("snapshots/*/*/manifest")}
    held = set(sandbox_home.glob("run/*/sandboxes/*"))
    for delay in [1e-4] * 10 + [step / 200 for step in range(1, 20)] + [0.15]:
        asyncio.run(abandon(delay))
        time.sleep(0.05)
    eventually(lambda: set(sandbox_home.glob("run/*/sandboxes/*")) <= held)
    assert kernel.value("1") == 1
    assert builds == {path: path.stat().st_size for path in builds}


def test_a_restore_that_fails_is_tried_again_from_a_new_snapshot(start, sandbox_home):
    start().stop()
    sandboxes.stop_all()  # A sandbox from the pool would need no restore.
    for path in sandbox_home.glob("snapshots/*/*/manifest"):
        with suppress(ValueError):  # Damage that no stamp shows, as from a bad disk.
            manifest = json.loads(path.read_bytes()) | {"own": {}}
            for file in path.parent.glob("memory/*"):
                file.unlink()
                file.write_bytes(b"damaged")
            path.write_text(json.dumps(manifest))
    assert start().value("1") == 1


def test_a_discarded_snapshot_stays_for_the_sandboxes_that_use_it(start, sandbox_home):
    kernel = start()
    for manifest in sandbox_home.glob("snapshots/*/*/manifest"):
        with suppress(ValueError), closing(snapshots.Snapshot(manifest.parent)) as snapshot:
            snapshot.discard()
    snapshots.collect(sandbox_home)
    assert kernel.value("import os, wave; os.path.exists('/etc/passwd') and os.system('ls') == 0")


def test_no_output_is_lost_while_the_gate_lags(start, sandbox_home, project):
    kernel = start()
    warden = Footprint.of(kernel.id, sandbox_home).warden
    cell = kernel.begin(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
        "for n in range(2500): display({'text/plain': 'x' * 4000}, raw=True)\n"
        "get_ipython().kernel.iopub_thread.schedule(lambda: os.mkdir('sent'))"
    )
    warden.suspend()
    try:
        (project / "go").touch()
        eventually((project / "sent").exists)
    finally:
        warden.resume()
    assert len(kernel.result(cell).of("display_data")) == 2500


def test_a_note_on_code_that_runs_as_the_kernel_starts_shows_in_the_first_cell(start, project):
    (project / ".env").write_text("A=1")
    kernel = start()
    code = f"import os; os.path.exists({str(project / '.env')!r})"
    kernel.value(f"import sysconfig; _ = open(sysconfig.get_path('purelib') + '/a.pth', 'w').write({code!r})")
    kernel.restart()
    assert ".env" in kernel.run("1").stderr


@pytest.mark.parametrize("variable", ["JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR"])
def test_tokens_inside_the_environment_stop_the_launch(start, sandbox_home, variable):
    policy = str(Path.home() / ".jupyter/sandbox.toml")
    before = set(sandbox_home.glob("logs/*.jsonl"))
    with pytest.raises(SandboxError, match=f"Set {variable}"):
        start(environ={variable: f"{sys.prefix}/share/jupyter/private", "JUPYTER_SANDBOX_POLICY": policy})
    (log,) = set(sandbox_home.glob("logs/*.jsonl")) - before
    assert [json.loads(line)["event"] for line in log.read_text().splitlines()] == ["start", "end"]


# The kernel's own sockets carry whatever it likes to the gate.
SEND = "get_ipython().kernel.iopub_socket.send_multipart({}); import time; time.sleep(600)"


@pytest.mark.parametrize(
    ("frames", "why"),
    [
        ("[b'no delimiter']", "no delimiter"),
        ("[b'<IDS|MSG>', b'', b'{', b'{}', b'{}', b'{}']", "not JSON"),
        ("[b''] * 5000", "over the limit"),
    ],
)
def test_bad_bytes_from_the_guest_end_that_sandbox_alone(start, kernel, frames, why):
    assert_stopped(start().run(SEND.format(frames)), "SandboxLost", why)
    assert kernel.value("1") == 1


def test_an_enormous_message_is_dropped_in_bounded_memory(start, sandbox_home):
    kernel = start()
    warden = Footprint.of(kernel.id, sandbox_home).warden
    result = kernel.run("display({'text/plain': 'x' * 300_000_000}, raw=True)")
    assert result.error is None and "cut" in result.stderr
    peak = int(Path(f"/proc/{warden.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    assert peak < 150 << 10


def test_a_command_that_gvisor_cannot_describe_is_still_logged(kernel):
    kernel.value("import subprocess; _ = subprocess.call([b'/bin/true', b'\\xff'])")
    kernel.value("_ = subprocess.call(['/bin/true', *['x' * 100_000] * 8])")
    assert [bool(each.get("unreadable") or each["argv"]) for each in kernel.records("exec")[-2:]] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cel_timeout": 1}, "cell_timeout"),
        ({"python": "/no/such/python"}, "jupyter sandbox install"),
        ({"preload": ["no_such_module"]}, "no_such_module"),
        ({"secrets": {"TOKEN": {"env": "NOT_SET_ANYWHERE", "hosts": ["example.org"]}}}, "NOT_SET_ANYWHERE"),
    ],
)
def test_a_failed_launch_says_why_and_leaves_nothing(start, sandbox_home, settings, words):
    def held():
        return {*sandbox_home.glob("run/*/sandboxes/*"), *sandbox_home.glob("run/*/scratch/*")}

    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    sandboxes.stop_all()  # The pool would otherwise fill meanwhile.
    before, ports = held(), listening()
    with pytest.raises(SandboxError, match=words):
        start(**settings)
    eventually(lambda: held() <= before)
    assert listening() <= ports


def test_the_kernelspecs_own_command_runs_no_kernel(project):
    (project / "kernel_provisioner.py").write_text("print('from the project')")
    argv = [sys.executable, "-P", "-m", "kernel_provisioner.cli.launch", os.devnull]
    result = subprocess.run(argv, cwd=project, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "") and "provisioner" in result.stderr


def test_a_restart_takes_scratch_space_that_another_backend_has_used(start, sandbox_home):
    kernel = start()
    kernel.value("open('/tmp/this-one', 'w').close()")
    (scratch,) = [each.parent.parent for each in sandbox_home.glob("run/*/scratch/*/*/tmp/this-one")]
    for folder in list(scratch.iterdir()):
        folder.rename(scratch / f"other-{folder.name}")
    kernel.restart()
    assert kernel.value("import os; 'this-one' in os.listdir('/tmp')") is False
