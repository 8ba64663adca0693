"""The package on macOS and Windows, as far as Linux can pretend to be them. See tests/other_systems."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import nbformat
import pytest
import yaml

from kernel_provisioner import cli
from kernel_provisioner.cli import gateway_steps
from tests.kernels import PATIENCE, ROOT

RELEASED = ROOT / "tests/release/fixtures/0.1.0"
TEMPLATE = ROOT / "deploy/lima/jupyter-sandbox.yaml"
AWKWARD = 'it\'s a "b" $(c) é'
WHEEL = "jupyter_sandbox-0.1.0-py3-none-any.whl"
# All that may load on another system. The rest of the package is free to assume Linux.
PORTABLE = {
    *("api", "audit", "cli", "errors", "locations", "notebook_marks", "papermill_engine", "provisioner"),
    *("server", "system"),
}


@pytest.fixture(params=["darwin", "win32"])
def python(request, tmp_path):
    """Runs a script on the other system, in a project, with the names that `prelude` defines."""
    prelude = """
import sys, pytest
from click.testing import CliRunner
from kernel_provisioner import SandboxError, cli
def refused():
    return pytest.raises(SandboxError, match="^Sandboxes need Linux.*jupyter sandbox setup")
def sandbox(*arguments):
    return CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
"""
    check = f"""
loaded = {{name.split(".")[1] for name in sys.modules if name.startswith("kernel_provisioner.")}}
assert loaded <= {PORTABLE}, loaded - {PORTABLE}
"""
    (project := tmp_path / "project").mkdir()
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("JUPYTER_", "XDG_"))}
    environ |= {"HOME": str(tmp_path), "PRETEND_PLATFORM": request.param}
    environ["PYTHONPATH"] = str(ROOT / "tests/other_systems")

    def run(script):
        options = {"capture_output": True, "text": True, "timeout": PATIENCE * 2}
        argv = [sys.executable, "-c", prelude + script + check]
        result = subprocess.run(argv, cwd=project, env=environ, **options)
        assert result.returncode == 0, result.stdout + result.stderr

    run.project = project
    return run


def test_everything_public_imports_and_only_ordinary_kernels_run(python):
    cell = nbformat.v4.new_code_cell("open('ran', 'a').write('x')")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), python.project / "in.ipynb")
    python("""
import importlib.metadata, pathlib, papermill, jupyter_client
with pytest.raises(ModuleNotFoundError):  # The pretence works.
    import kernel_provisioner.system.locks
from kernel_provisioner import *
from kernel_provisioner.server.lockdown import SandboxedOnly
for point in importlib.metadata.distribution("jupyter-sandbox").entry_points:
    if point.group != "inspect_ai":  # tests/adapters has that framework.
        point.load()
for start in (Sandbox, AsyncSandbox, Sandbox.list, AsyncSandbox.list, lambda: Sandbox.connect("last")):
    with refused():
        start()
with refused():
    jupyter_client.KernelManager(kernel_name="sandboxed-python").start_kernel()
with refused():
    papermill.execute_notebook("in.ipynb", "out.ipynb", kernel_name="sandboxed-python", language="python")
assert not pathlib.Path("ran").exists()
papermill.execute_notebook("in.ipynb", "out.ipynb", kernel_name="python3", language="python")
assert pathlib.Path("ran").read_text() == "x"
""")


def test_each_command_works_or_gives_the_way_in(python):
    for name in ("export.jsonl", "audit.pub"):
        shutil.copy(RELEASED / name, python.project)
    shutil.copy(RELEASED / "stamped-notebook.json", python.project / "stamped.ipynb")
    stamp = nbformat.read(python.project / "stamped.ipynb", 4).metadata.sandbox
    log = str(RELEASED / f"logs/{stamp.audit_id}.jsonl")
    edited = (RELEASED / "export.jsonl").read_text().replace("rm deleted", "ls deleted")
    (python.project / "edited.jsonl").write_text(edited)
    names = cli.main.list_commands(click.Context(cli.main))
    python(f"""
import json, os, runpy
assert all(name in sandbox("--help").stdout for name in {names})
for line in (
    *(f"{{name}} --any option" for name in set({names}) - {{"setup", "doctor", "audit"}}),
    *("audit list", "audit key", "audit export last", "audit show last", "audit verify last"),
):
    result = sandbox(*line.split())
    assert result.exit_code == 1 and result.stderr.startswith("Error: Sandboxes need Linux"), line
with pytest.raises(SystemExit, match="Sandboxes need Linux"):
    runpy.run_module("kernel_provisioner.cli.launch", run_name="__main__")

steps = sandbox("setup", "--no-microvm")
assert steps.exit_code == 1 and "--gateway-url" in steps.stdout
way = {{"darwin": "limactl", "win32": "wsl --install"}}[os.environ["PRETEND_PLATFORM"]]
assert way in steps.stdout and steps.stdout in sandbox("doctor").stdout
found = json.loads(sandbox("doctor", "--json").stdout)
assert found == {{"check": "machine", "status": "fail", "text": steps.stdout[:-1]}}
assert "Wrote jupyter-sandbox-report.json" in sandbox("doctor", "--report").stdout
with open("jupyter-sandbox-report.json") as file:
    report = json.load(file)
assert report["machine"]["system"] in ("Darwin", "Windows") and report["steps"][0]["status"] == "fail"
assert "/" not in json.dumps(report)

assert sandbox("audit", "verify", "export.jsonl", "--key=audit.pub").stdout.startswith("Intact")
assert sandbox("audit", "verify", "edited.jsonl", "--key=audit.pub").stdout.startswith("Tampered")
assert sandbox("audit", "verify", "stamped.ipynb", "--log", {log!r}, "--key=audit.pub").exit_code == 0
assert "--key" in sandbox("audit", "verify", "export.jsonl").stderr
assert "rm deleted" in sandbox("audit", "show", "export.jsonl").stdout
""")


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Gives the steps for a system, where the package was installed from `origin`."""
    (info := tmp_path / "site/jupyter_sandbox-0.1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: jupyter-sandbox\nVersion: 0.1.0\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()

    def printed(platform, origin=None, project=f"home/{AWKWARD}"):
        (tmp_path / project).mkdir(exist_ok=True)
        (info / "direct_url.json").write_text(json.dumps(origin or {}))
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / project)
            patch.setattr(sys, "platform", platform)
            return gateway_steps.for_this_machine()

    return printed


def commands(text, word):
    """The printed commands that have this word in them, as a POSIX shell would split them."""
    lines = [line.removesuffix(" &&") for line in text.splitlines() if line.startswith("    ")]
    return [shlex.split(line) for line in lines if word in line]


def test_the_steps_name_the_project_and_the_installed_wheel(steps, tmp_path):
    (wheel := tmp_path / "my downloads" / WHEEL).parent.mkdir()
    wheel.touch()
    project, text = tmp_path / "home" / AWKWARD, steps("darwin", {"url": wheel.as_uri()})
    ((*_, name, _, parameter, template),) = commands(text, "limactl create")
    assert (parameter, template) == (f"project={project}", str(TEMPLATE))
    assert commands(text, "limactl copy") == [["limactl", "copy", str(wheel), f"{name}:/tmp/"]]
    assert commands(text, "$token")[0][-1] == str(project)
    assert name not in steps("darwin", project=AWKWARD)  # Another project with the same last name.

    text = steps("win32", {"url": wheel.as_uri()}, project="home/Ada\u2019s 'a' $b")
    assert f"""pip install "$(wslpath '{wheel}')" jupyter-kernel-gateway""" in text
    assert text.endswith(f" '{tmp_path}/home/Ada\u2019\u2019s ''a'' $b'")


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_the_package_comes_from_its_origin_and_never_from_an_index_or_the_project(steps, tmp_path, platform):
    git = {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": "12ab"}}
    assert commands(steps(platform, git), "pip wheel")[0][-1] == "git+https://example.org/a.git@12ab"
    assert commands(steps(platform, {"url": ROOT.as_uri()}), "pip wheel")[0][-1] == str(ROOT)
    (inside := tmp_path / "home" / AWKWARD / WHEEL).touch()
    for origin in (None, {"url": (tmp_path / WHEEL).as_uri()}, {"url": inside.as_uri()}):
        text = steps(platform, origin)
        assert f"at:\n\n    {tmp_path}/home/{WHEEL}\n" in text
        assert {WHEEL in words[-2] for words in commands(text, "bin/pip install")} == {True}


@pytest.mark.parametrize(
    ("platform", "project", "says"),
    [
        ("darwin", "home", "your home folder"),
        ("win32", "home", "your home folder"),
        ("darwin", ".", "holds it"),
        ("darwin", "home/a, b", "Lima cannot mount a path with ','"),
        ("win32", sys.prefix, "the Python environment"),
        ("win32", "home/a\nb", "cannot be printed"),
    ],
)
def test_there_are_no_steps_for_a_folder_that_cannot_be_shared(steps, platform, project, says):
    text = steps(platform, project=project)
    assert says in text and not commands(text, "")


def test_the_lima_template_shares_one_folder_and_one_port_and_its_scripts_are_sound(tmp_path):
    template = yaml.safe_load(TEMPLATE.read_text())
    assert all(each.startswith("template:_images/") for each in template["base"])  # Others share the home.
    (mount,) = template["mounts"]
    assert mount["writable"] and "mountPoint" not in mount and ".Param.project" in mount["location"]
    gateway, others = template["portForwards"]
    assert (gateway["hostIP"], gateway["hostPort"], gateway["guestPort"]) == ("127.0.0.1", 9888, 9888)
    assert others == {"guestIP": "0.0.0.0", "guestIPMustBeZero": False, "proto": "any", "ignore": True}

    scripts = [ROOT / "deploy/start-gateway"]
    for number, each in enumerate(template["provision"] + template["probes"]):
        if (text := each.get("script") or each["content"]).startswith("#!"):
            assert "{{" not in text  # Lima would put a path into the script without quotes.
            scripts.append(tmp_path / Path(each.get("path", str(number))).name)
            scripts[-1].write_text(text.replace("/etc/", f"{tmp_path}/"))
    subprocess.run(["shellcheck", *scripts], check=True)

    (project := tmp_path / AWKWARD).mkdir()
    (tmp_path / "jupyter-sandbox-project").write_text(str(project))
    options = {"env": {"HOME": str(tmp_path)}, "capture_output": True, "text": True}
    result = subprocess.run(["sh", tmp_path / "run-gateway"], **options)
    assert result.returncode == 1 and result.stderr.startswith(f"{project} is not shared")
