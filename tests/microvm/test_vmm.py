"""On the host: the trial, clones, jails, the pool, the cgroup, and a VMM that hangs."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from kernel_provisioner.backends.firecracker import Firecracker, has_balloon, known_obstacle, run_trial
from kernel_provisioner.system import linux
from tests.kernels import PATIENCE, eventually
from tests.leftovers import Footprint, alive
from tests.wire import RawLink

NOBODY = 65534
PR_SET_DUMPABLE = 4
BOOT_ID = "open('/proc/sys/kernel/random/boot_id').read()"


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def assert_jailed(pid, names):
    status = status_of(pid)
    assert int(status["CapEff"][0], 16) == int(status["CapPrm"][0], 16) == 0
    assert (status["Seccomp"], status["NoNewPrivs"]) == (["2"], ["1"])
    for kind in ("mnt", "net", "pid", "ipc"):
        assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
    root = Path(f"/proc/{pid}/root")
    inside = {name for name in os.listdir(root) if not name.startswith("layer-")}
    assert inside - {"run", "firecracker.pid"} == {"dev", "firecracker", "ports", *names}
    for name in (*names, "layer-00"):
        assert os.statvfs(root / name).f_flag & os.ST_RDONLY


def vmm_of(kernel):
    family = psutil.Process(kernel.status()["pid"]).children(recursive=True)
    return next(each for each in family if each.name() == "firecracker")


def test_the_trial_boots_and_restores(sandbox_home, tmp_path):
    shutil.copytree(sandbox_home / "runtimes/firecracker", tmp_path / "runtimes/firecracker")
    assert known_obstacle(tmp_path) == (False, None)
    assert run_trial(tmp_path, patience=PATIENCE) is None
    assert known_obstacle(tmp_path) == (True, None) and has_balloon(tmp_path)


def test_clones_share_one_memory_file_and_nothing_that_they_write(clones):
    one, other = clones
    one.value("x = 1; _ = open('/tmp/mine', 'w').write('x')")
    assert other.value("import os; 'x' in globals(), os.path.exists('/tmp/mine')") == (False, False)
    assert one.value(BOOT_ID) != other.value(BOOT_ID)
    vmms = [vmm_of(one).pid, vmm_of(other).pid]
    mappings = {
        tuple(line.split()[1:5])
        for pid in vmms
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
        if line.endswith("/memory")
    }
    assert len(mappings) == 1 and mappings.pop()[0] == "rw-p"

    for pid in vmms:
        assert_jailed(pid, {"state", "memory"})
    if os.geteuid() == 0:
        users = {status_of(pid)["Uid"][0] for pid in vmms}
        assert len(users) == 2 and "0" not in users
        assert status_of(vmms[0])["Groups"] == []


def test_one_cgroup_holds_the_vmm_and_the_gates(clones, sandbox_home):
    kernel = clones[0]
    _, *parts = Footprint.of(kernel.id, sandbox_home).processes
    assert vmm_of(kernel) in parts and {"files-gate", "network-gate"} <= {each.name() for each in parts}
    (place,) = {Path(f"/proc/{each.pid}/cgroup").read_text() for each in parts}
    assert "/jupyter-sandbox-" in place and kernel.records("sandbox")[0]["weaker"] == []
    if place.startswith("0::"):  # A machine with KVM may still have v1, which tests/cgroups covers.
        folder = Path("/sys/fs/cgroup" + place[3:].strip())
        limits = [(folder / name).read_text().split()[0] for name in ("memory.max", "cpu.max", "pids.max")]
        assert limits[:2] == [str(512 << 20), "100000"] and limits[2] != "max"


def test_memory_that_a_cell_frees_goes_back_to_the_host_and_is_still_the_guests(clones):
    kernel, vmm = clones[0], vmm_of(clones[0])
    free = "os.sysconf('SC_AVPHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') >> 20"
    before = kernel.value(f"import os; kept = bytes(range(256)) * 4096; {free}")
    kernel.value("block = b'x' * (80 << 20)")
    held = int(status_of(vmm.pid)["RssAnon"][0])
    kernel.value("del block")
    eventually(lambda: int(status_of(vmm.pid)["RssAnon"][0]) < held - (40 << 10))
    eventually(lambda: kernel.value(free) > before - 24)
    assert kernel.value("(b'y' * (8 << 20)).count(b'y') >> 20, kept == bytes(range(256)) * 4096") == (8, True)


def test_a_vmm_that_hangs_loses_the_sandbox_and_leaves_nothing(clones, sandbox_home):
    kernel = clones[1]  # The last use of it, and the newest sandbox, as Footprint needs.
    footprint = Footprint.of(kernel.id, sandbox_home)
    cell = kernel.begin("import time; time.sleep(3600)")
    vmm_of(kernel).send_signal(signal.SIGSTOP)
    assert kernel.result(cell).error == "SandboxLost"
    kernel.stop()
    footprint.wait_gone()


def become_ordinary(folder, snapshot):
    """As root: show the snapshot in a folder that nobody's user can reach, and become that user."""
    linux.enter_namespaces()
    for path in snapshot.iterdir():
        (folder / "snapshot" / path.name).touch()
        linux.mount(path, folder / "snapshot" / path.name, flags=linux.MS_BIND)
    for path in (folder, *(folder / "state").rglob("*"), folder / "state"):
        os.chown(path, NOBODY, NOBODY)
    os.setgroups([os.stat("/dev/kvm").st_gid])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    linux.libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # As it would be after a login.
    return folder / "snapshot"


@pytest.mark.usefixtures("clones")
def test_an_ordinary_user_restores_inside_namespaces_of_ours(sandbox_home):
    snapshot = min(sandbox_home.glob("snapshots/microvm-*/*/manifest")).parent
    ours, theirs = RawLink.pair()

    def restore():
        source = snapshot if os.geteuid() else become_ordinary(folder, snapshot)
        for name in ("ports", "scratch"):
            (folder / name).mkdir()
        machine = Firecracker(folder / "state").restore(None, None, source, folder, lambda: None)
        agent = RawLink(machine.connect())
        machine.attach_scratch(folder / "scratch", 16 << 20, ())
        agent.send({"op": "mark"})
        theirs.send(agent.receive(PATIENCE))
        theirs.receive()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "snapshot").mkdir()
        shutil.copytree(sandbox_home / "runtimes", folder / "state/runtimes")
        user = psutil.Process(linux.fork("user", restore, [theirs.fileno()]))
        theirs.close()
        try:
            assert ours.receive(PATIENCE) == {"event": "done"}
            family = user.children(recursive=True)
            (vmm,) = [each for each in family if each.name() == "firecracker"]
            assert vmm.uids().real != 0
            assert_jailed(vmm.pid, {"state", "memory"})
        finally:
            user.kill()
            user.wait()
        eventually(lambda: not any(map(alive, family)))
