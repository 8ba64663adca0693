"""The host's environment in the sandbox: pip's layer, editable installs, and snapshots that go stale."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernel_provisioner.control import sandboxes
from kernel_provisioner.errors import SandboxError
from tests.environments import make_environment, make_wheel
from tests.kernels import ROOT, command, eventually
from tests.leftovers import own_processes


@pytest.fixture(scope="module")
def outer(tmp_path_factory):
    """A project with its own environment inside it, which has an editable install of each kind."""
    root = tmp_path_factory.mktemp("environment")
    python, site = make_environment(root / "project/.venv")
    (root / "project/.venv/pip.conf").write_text("[global]\nindex-url = https://me:secret@mirror.example/\n")
    for name in ("by_path/on_path.py", "by_hook/hooked/__init__.py", "by_hook/notes.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("value = 1\n")
    (site / "on_path.pth").write_text(f"{root / 'by_path'}\n")
    (site / "hook.pth").write_text("import hook\n")
    (site / "hook.py").write_text(
        "import sys, importlib.machinery as m\n"
        "class Finder:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'hooked':\n"
        f"            return m.PathFinder.find_spec(name, [{str(root / 'by_hook')!r}])\n"
        "sys.meta_path.append(Finder)\n"
    )
    info = site / "hooked-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hooked\nVersion: 1\n")
    origin = {"url": (root / "by_hook").as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    make_wheel(root, "warmed", "1", {"warmed.py": "value = 'first'\n", "warmed.pth": "\n"})
    link_with_uv(root, f"--python={python}")
    return root, site, {"python": str(python), "preload": ["warmed"]}


def link_with_uv(root, *where):
    uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--offline", "--no-config"]
    options = ["--link-mode=hardlink", f"--cache-dir={root}/cache", *where]
    subprocess.run([*uv, *options, *root.glob("*.whl")], check=True)


def test_an_environment_inside_the_project_with_editable_installs(start, outer):
    root, site, settings = outer
    kernel = start(folder=root / "project", **settings)
    assert kernel.value("import sys, on_path, hooked; on_path.value, hooked.value") == (1, 1)
    assert kernel.value("sys.prefix") == str(root / "project/.venv")
    assert kernel.run(f"open({str(root / 'by_hook/notes.txt')!r})").error == "FileNotFoundError"
    for path in (root / "by_path/on_path.py", site / "warmed.py", site / "new.py"):
        assert kernel.run(f"open({str(path)!r}, 'a')").error in ("OSError", "PermissionError"), path
    (root / "by_path/on_path.py").write_text("value = 22\n")
    assert kernel.value("import importlib; importlib.reload(on_path).value") == 22
    assert kernel.run("%pip --version").stdout.startswith("pip ")


def test_the_environments_own_settings_stay_outside(start, outer):
    root, _, settings = outer
    assert (
        start(**settings).run(f"open({str(root / 'project/.venv/pip.conf')!r})").error == "FileNotFoundError"
    )


def test_an_install_during_a_build_does_not_stop_the_start(start, outer, sandbox_home):
    _, site, settings = outer
    (site / "earlier.py").touch()
    builds = set(sandbox_home.glob("snapshots/*/*/"))

    def install():
        eventually(lambda: set(sandbox_home.glob("snapshots/*/*/")) - builds)
        (site / "later.py").write_text("value = 2")

    with ThreadPoolExecutor() as pool:
        installing = pool.submit(install)
        kernel = start(**settings, pool_size=0)
        installing.result()
    assert kernel.value("import later; later.value") == 2


def test_an_install_of_the_same_package_elsewhere_builds_nothing(start, outer, sandbox_home):
    root, site, settings = outer
    start(**settings).stop()
    built = set(sandbox_home.glob("snapshots/*/*/manifest"))
    link_with_uv(root, f"--python={sys.executable}", f"--target={root}/elsewhere")
    assert (root / "elsewhere/warmed.py").samefile(site / "warmed.py")
    assert start(**settings).value("import warmed; warmed.value") == "first"
    assert set(sandbox_home.glob("snapshots/*/*/manifest")) <= built


def test_a_stale_snapshot_is_never_restored_not_even_from_the_pool(start, outer):
    _, site, settings = outer
    start(pool_size=1, **settings).stop()
    eventually(lambda: [each for each in sandboxes.running() if each.status.state == "pooled"])
    # The same size and modification time: only the change time gives it away.
    before = (site / "warmed.py").stat()
    (site / "warmed.py").write_text("value = 'other'\n")
    os.utime(site / "warmed.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(**settings).value("import warmed; warmed.value") == "other"


def test_a_kill_in_the_middle_of_a_build_and_a_damaged_snapshot_are_made_good(start, outer, sandbox_home):
    settings = outer[2] | {"env": {"PYTHONHASHSEED": "7"}}  # A snapshot of its own.
    known = set(sandbox_home.glob("snapshots/*"))
    code = (
        "from tests.kernels import *; import json; Kernel(manager_for(json.loads(sys.argv[1])), sys.argv[2])"
    )
    argv = [sys.executable, "-c", code, json.dumps(settings), outer[0] / "project"]
    with subprocess.Popen(argv, cwd=ROOT, stderr=subprocess.PIPE, text=True) as jupyter:
        (home,) = eventually(
            lambda: {each.parents[1] for each in sandbox_home.glob("snapshots/*/*/root")} - known
        )
        lock = str(home / "lock")
        ours = own_processes(sandbox_home, "sandbox-warden")
        next(each for each in ours if lock in [file.path for file in each.open_files()]).kill()
        assert "warden died" in jupyter.stderr.read()
    assert start(**settings).value("1") == 1
    largest = max(home.glob("*/memory/*"), key=lambda path: path.stat().st_size)
    os.truncate(largest, 1000)
    assert start(**settings).value("2") == 2
    assert len(list(home.glob("*/manifest"))) == 2, "the damaged one is still in use"


def test_pip_installs_into_scratch_space_and_can_shadow_a_loaded_package(start, project):
    tool = make_wheel(project, "tool", "1.0", {"tool.py": "def main(): print('ran')"}, "tool = tool:main")
    newer = make_wheel(project, "six", "999", {"six.py": _with_version("six")})
    kernel = start(preload=["six"])
    assert "Successfully installed" in kernel.run(f"%pip install --no-index {tool.name} {newer.name}").stdout
    assert kernel.run("import tool; tool.main()\n!tool").stdout.split() == ["ran", "ran"]
    kernel.restart()
    assert kernel.value("import six, tool; six.__version__") == "999"
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/tool*.py"))
    assert start().run("import tool").error == "ModuleNotFoundError"


def _with_version(name):
    return Path(__import__(name).__file__).read_text() + "\n__version__ = '999'\n"


def test_a_notebook_in_home_gets_a_folder_of_its_own_and_is_told(start):
    (Path.home() / "diary.txt").write_text("private")
    kernel = start(folder=Path.home())
    first = kernel.run("import os; os.getcwd(), os.listdir('..')")
    assert "move the notebook into a folder" in first.stderr
    assert eval(first.text) == (str(Path.home() / "sandbox-files"), ["sandbox-files"])
    assert kernel.run("1").stderr == ""


def test_the_project_is_the_repository_above_the_notebook_and_never_our_state(start, project, sandbox_home):
    (project / ".git").mkdir()
    (project / "notebooks").mkdir()
    (project / "data.csv").write_text("1")
    kernel = start(folder=project / "notebooks")
    assert kernel.value("import os; os.getcwd(), open('../data.csv').read()") == (
        str(project / "notebooks"),
        "1",
    )
    with pytest.raises(SandboxError, match="state directory"):
        start(folder=sandbox_home)


def test_ps_kill_and_gc(start, sandbox_home):
    kernel = start(memory="1GiB")
    listed = [json.loads(line) for line in command("ps", "--json").stdout.splitlines()]
    (mine,) = [each for each in listed if each["id"] == kernel.id]
    assert (mine["isolation"], mine["project"], mine["memory_limit"]) == (
        "gvisor",
        str(kernel.project),
        1 << 30,
    )
    assert mine["memory"] > 0 and 0 < mine["time_left"] < 24 * 3600
    assert "/1GiB" in command("ps").stdout
    cell = kernel.begin("import time; time.sleep(600)")
    assert command("kill", kernel.id[:8]).returncode == 0
    assert kernel.result(cell).error == "SandboxLost"
    unknown = command("kill", "nonesuch")
    assert unknown.returncode == 1 and "Traceback" not in unknown.stderr
    abandoned = sandbox_home / "run/abandoned"
    (abandoned / "scratch").mkdir(parents=True)
    (abandoned / "lock").touch()
    assert command("gc").returncode == 0 and not abandoned.exists()
    assert start().value("1") == 1


def test_a_project_on_the_hosts_import_path_takes_no_module_that_the_host_would_load(start, outer):
    root, _, settings = outer
    kernel = start(folder=root / "by_path", **settings)
    assert kernel.run("open('sitecustomize.py', 'w')").error == "PermissionError"
    assert (
        kernel.run("import os; os.mkdir('orjson'); open('orjson/__init__.py', 'w')").error
        == "PermissionError"
    )
    assert kernel.run("open('results.csv', 'w'); open('orjson/inner.py', 'w')").error is None


def test_a_secret_that_is_pasted_into_a_cell_stays_out_of_the_log(start):
    secrets = {"TOKEN": {"env": "SOURCE", "hosts": ["api.example"]}}
    kernel = start(environ={"SOURCE": "s3cret-value"}, secrets=secrets, allow_hosts="api.example")
    kernel.value("!/bin/echo s3cret-value")
    assert ["/bin/echo", "[secret]"] in [each["argv"] for each in kernel.records("exec")]
    assert "s3cret" not in str(kernel.records())
