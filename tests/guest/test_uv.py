"""uv in a project whose .venv is the kernel's environment, with uv itself in the user's ~/.local/bin."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.environments import make_environment, make_wheel
from tests.gates.files.gate import plant
from tests.kernels import Kernel, manager_for

pytestmark = pytest.mark.slow

UV = Path(sys.executable).with_name("uv")
PROJECT = """
[project]
name = "p"
version = "1"
requires-python = ">=3.9"
[tool.uv]
no-index = true
find-links = ["wheels"]
"""
SITE = "/opt/sandbox-env/lib/python*/site-packages"


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def kernel(sandbox_home, tmp_path_factory):
    project, programs = tmp_path_factory.mktemp("project"), Path.home() / ".local/bin"
    programs.mkdir(parents=True, exist_ok=True)
    shutil.copy(UV, programs)
    python, _ = make_environment(project / ".venv")
    plant(project, {"pyproject.toml": PROJECT, "wheels/README": ""})
    for name, version in (("base", 1), ("base", 2), ("one", 1), ("two", 1), ("three", 1), ("four", 1)):
        text = f"version = {version}\ndef main():\n    import one; print('ran')\n"
        make_wheel(project / "wheels", name, version, {f"{name}.py": text}, f"{name} = {name}:main")
    environ = {"HOME": str(project.parent), "PATH": os.defpath}
    subprocess.run([UV, "add", "-q", "base==1"], cwd=project, env=environ, check=True)
    plant(project, {".python-version": "3.7\n"})
    before = listing(project / ".venv")
    path = ":".join(each for each in os.environ["PATH"].split(":") if not Path(each, "uv").exists())
    kernel = Kernel(manager_for({"python": str(python)}), project, env=os.environ | {"PATH": path})
    kernel.value("import glob, importlib, subprocess")
    yield kernel
    kernel.stop()
    (programs / "uv").unlink()
    assert listing(project / ".venv") == before


def uv(kernel, arguments, succeeds=True):
    status, output = kernel.value(f"subprocess.getstatusoutput({'NO_COLOR=1 uv ' + arguments!r})")
    assert (status == 0) == succeeds and "warning" not in output, output
    assert kernel.value(f"len(glob.glob('{SITE}/~host.pth')), glob.glob('{SITE}/*/SANDBOX_STUB')") == (1, [])
    return output


def place(kernel, name):
    found = f"importlib.invalidate_caches(); getattr(importlib.util.find_spec('{name}'), 'origin', '')"
    return kernel.value(found).partition("/lib/")[0]


def test_the_hosts_packages_count_as_installed_and_that_gets_no_note(kernel):
    result = kernel.run("!uv pip list")
    assert "ipykernel" in result.stdout and result.stderr == ""


def test_add_installs_for_the_kernel_only_what_the_host_lacks(kernel):
    uv(kernel, "add one")
    assert '"one>=1"' in (kernel.project / "pyproject.toml").read_text()
    assert (place(kernel, "one"), place(kernel, "base")) == ("/opt/sandbox-env", f"{kernel.project}/.venv")


def test_run_sees_both_and_returns_the_commands_status(kernel):
    assert uv(kernel, "run base") == uv(kernel, "-q run one") == "ran"
    assert kernel.value("subprocess.call(['uv', 'run', 'sh', '-c', 'exit 7'])") == 7


def test_sync_keeps_what_pip_installed_and_remove_takes_its_package(kernel):
    uv(kernel, "pip install --system two")
    assert "Uninstalled" not in uv(kernel, "sync")
    assert place(kernel, "two") == "/opt/sandbox-env"
    uv(kernel, "add three")
    assert "ipykernel" not in uv(kernel, "remove three") and not place(kernel, "three")


def test_an_upgrade_shadows_the_hosts_copy(kernel):
    uv(kernel, "add base==2")
    assert kernel.value("import base, importlib.metadata as m; base.version, m.version('base')") == (2, "2")


def test_nothing_replaces_the_kernels_environment(kernel):
    assert "is ready" in uv(kernel, "venv")
    uv(kernel, "venv --clear /run/sandbox-tools/environment", succeeds=False)
    assert "keeps the kernel's Python" in uv(kernel, "sync --python /usr/bin/no-such-python", succeeds=False)
    kernel.restart()
    assert kernel.value("import glob, importlib, subprocess, one; one.version") == 1


def test_a_killed_runs_stub_goes_once_the_host_has_dropped_its_package(kernel):
    kernel.run(f"!cd {SITE} && mkdir x-1.dist-info && touch x-1.dist-info/SANDBOX_STUB")
    kernel.restart()
    assert kernel.value(f"import glob; glob.glob('{SITE}/x-1*')") == []
