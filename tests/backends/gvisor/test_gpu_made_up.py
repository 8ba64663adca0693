"""All of a GPU kernel that can be tried without a GPU."""

import os
import subprocess
import sys

import pytest

from kernel_provisioner.backends import choice
from kernel_provisioner.backends.gvisor import GpuGvisor, drivers, nvidia
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.policy import PolicyError, gpus, resolve
from kernel_provisioner.protocol.launch import Order
from tests.backends.gvisor import machine
from tests.backends.gvisor.machine import LIBRARIES, UUIDS
from tests.conftest import RUNTIMES
from tests.kernels import ROOT
from tests.runtimes.stand_ins import program


@pytest.fixture(scope="module")
def version():
    return machine.a_supported_version()


@pytest.fixture
def root(tmp_path, version):
    return machine.write(tmp_path, version)


def test_kernels_on_real_runsc(tmp_path):
    tests = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "tests/backends/gvisor/on_a_made_up_machine.py",
    ]
    environ = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", machine.__name__, tmp_path, sys.executable, *tests]
    done = subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("written", "minors"),
    [
        (1, [2]),
        ("2", [2, 0]),
        ("ALL", [2, 0, 1]),
        ([1], [0]),
        ("device=2,0", [2, 1]),
        (UUIDS[1].upper(), [0]),
        ([UUIDS[2], 2], [1]),
    ],
)
def test_a_setting_picks_gpus_as_nvidia_smi_counts_them(root, written, minors):
    parsed = gpus.parse(written)
    assert [gpu.minor for gpu in nvidia.find_driver(root).pick(parsed)] == minors
    assert gpus.parse(gpus.show(parsed)) == parsed


@pytest.mark.parametrize("written", [-1, 1.5, True, "some", "", ["../0"], [None], "MIG-1", {"0": 1}, "²"])
def test_what_names_no_gpu_is_refused(written):
    with pytest.raises(PolicyError):
        gpus.parse(written)


@pytest.mark.parametrize(
    ("ceiling", "asked", "given"),
    [
        ("2", "all", 2),
        ("2", [3], ("3",)),
        ("[1]", "all", ("1",)),
        ('"all"', 4, 4),
        ("[1]", 0, 0),
        *((ceiling, asked, None) for ceiling, asked in [("0", "all"), ("1", 2), ("1", [0, 1]), ("[1]", [0])]),
        ("[1]", 1, None),
    ],
)
def test_a_ceiling_refuses_and_never_leaves_fewer_gpus_than_were_named(tmp_path, ceiling, asked, given):
    (tmp_path / "admin.toml").write_text(f"[ceilings]\ngpus = {ceiling}")
    (tmp_path / "work").mkdir()

    def policy():
        layers = {"kernelspec": {"gpus": asked}, "admin_file": tmp_path / "admin.toml"}
        return resolve(tmp_path / "work", environ={"HOME": str(tmp_path)}, **layers).policy

    if given is None:
        with pytest.raises(PolicyError, match="administrator's ceiling"):
            policy()
    else:
        assert policy().gpus == given


@pytest.mark.parametrize(
    ("banner", "found"),
    [
        (
            "NVIDIA UNIX Open Kernel Module for x86_64  570.86.15  Release Build  (dvs-builder@U16)",
            "570.86.15",
        ),
        ("NVIDIA UNIX aarch64 Kernel Module  550.78  Sun Apr 14 06:35:45 UTC 2024", "550.78"),
    ],
)
def test_the_version_of_each_kind_of_driver(root, banner, found):
    (root / "proc/driver/nvidia/version").write_text(f"NVRM version: {banner}\nGCC version:  gcc 120.2.0\n")
    assert nvidia.find_driver(root).version == found


def test_inside_a_container_only_the_gpus_that_it_was_given_count(root):
    (root / "dev/nvidia2").unlink()
    assert [str(gpu) for gpu in nvidia.find_driver(root).pick("all")] == [
        "GPU 0 (Tesla T1)",
        "GPU 1 (Tesla T2)",
    ]


def test_only_the_drivers_compute_files_are_given(root, version):
    (root / LIBRARIES / "libcuda.so.1").symlink_to("libcudart.so.12")  # As after a half-done upgrade.
    files = nvidia.find_driver(root).files()
    assert {name.partition(".")[0] for name in files} == {
        *("bin/nvidia-smi", "lib/libcuda", "lib/libnvidia-ml", "lib/libnvidia-ptxjitcompiler")
    }
    for name in ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler"):
        assert files[f"lib/{name}.so.1"] == f"{root}/{LIBRARIES}/{name}.so.{version}"


@pytest.mark.parametrize(
    ("lost", "wanted", "says"),
    [
        ("proc/driver/nvidia/version", 1, "No NVIDIA GPU"),
        ("proc/driver/nvidia/gpus/*/information", "all", "No NVIDIA GPU"),
        ("dev/nvidia-uvm", 1, "nvidia-modprobe"),
        ("dev/nvidia?", 1, "/dev/nvidia2 is missing"),
        (f"{LIBRARIES}/libcuda.*", 1, "restart the machine"),
        ("nothing", 4, "more than there are. This machine has GPU 0 \\(Tesla T0\\)"),
        ("nothing", ["3"], "there is no GPU 3"),
    ],
)
def test_each_lack_is_refused_with_its_reason(root, monkeypatch, lost, wanted, says):
    monkeypatch.setattr(nvidia.shutil, "which", lambda name: None if "nvidia" in name else name)
    for path in list(root.glob(lost)):
        path.unlink()
    with pytest.raises(SandboxError, match=says):
        GpuGvisor(RUNTIMES, wanted, root)


def test_a_driver_that_runsc_does_not_list_is_refused(tmp_path, version):
    with pytest.raises(SandboxError, match=f"driver is 470.1.02, .* supports only these: .*{version}"):
        GpuGvisor(RUNTIMES, 1, machine.write(tmp_path, "470.1.02"))


@pytest.mark.parametrize(
    ("driver", "versions"),
    [
        ("580.82.07", ("580.82.07", "580.65.06")),
        ("580.200", ("580.200", "580.105.08")),
        ("580.1.01", ("580.1.01", "580.65.06")),
        ("575.51.02", ("575.51.02",)),
    ],
)
def test_an_unlisted_driver_runs_only_as_itself_or_as_one_of_its_series(
    tmp_path, monkeypatch, driver, versions
):
    monkeypatch.setenv("PATH", "")
    listed, flags = ["580.105.08", "570.124.06", "580.65.06", "590.48.01"], [drivers.UNLISTED_FLAG[2:]]
    program(tmp_path / "runtimes/runsc", "release-20250101.0", ["580.82.01"])
    with pytest.raises(
        SandboxError, match=f"too old .* has no {drivers.UNLISTED_FLAG}.*--runsc-source release"
    ):
        drivers.match(tmp_path, driver, allow_unlisted=True)
    newer = program(tmp_path / "runtimes/runsc-release-0/runsc", "release-20261102.0", listed, flags)
    with pytest.raises(SandboxError, match='or set unlisted_gpu_driver = "allow"'):
        drivers.match(tmp_path, driver, allow_unlisted=False)
    match = drivers.match(tmp_path, driver, allow_unlisted=True)
    assert match[:2] == (newer, versions) and driver in match.caveat


@pytest.mark.parametrize(
    ("admin", "project", "allowed"),
    [
        ("", "", True),
        ("", 'unlisted_gpu_driver = "deny"', False),
        ('ceilings.gpus = "all"', "", False),
        ('ceilings.unlisted_gpu_driver = "allow"', "", True),
    ],
)
def test_who_may_allow_an_unlisted_driver(tmp_path, admin, project, allowed):
    (tmp_path / "admin.toml").write_text(admin)
    (tmp_path / "work").mkdir()
    (tmp_path / "work/jupyter-sandbox.toml").write_text(project)
    layers = {
        "kernelspec": {"gpus": 1, "unlisted_gpu_driver": "allow"},
        "admin_file": tmp_path / "admin.toml",
    }
    policy = resolve(tmp_path / "work", environ={"HOME": str(tmp_path)}, **layers).policy
    assert Order.of(policy, sys.executable, {}).unlisted_driver == allowed


def test_under_wsl_the_refusal_does_not_blame_the_driver(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    with pytest.raises(SandboxError, match=r"Under WSL .* no sandbox can have a GPU here"):
        GpuGvisor(RUNTIMES, 1, tmp_path)


@pytest.mark.parametrize(("isolation", "says"), [("microvm", "Firecracker"), ("container", "a container")])
def test_only_gvisor_takes_a_gpu(isolation, says):
    with pytest.raises(SandboxError, match=says):
        choice.choose(isolation, RUNTIMES, None, None, gpus=1)


@pytest.mark.parametrize("isolation", ["auto", "gvisor"])
def test_a_kernel_never_runs_without_the_gpus_that_it_asked_for(start, isolation):
    with pytest.raises(SandboxError, match=r"No NVIDIA GPU|more than there are"):
        start(gpus=255, isolation=isolation)
