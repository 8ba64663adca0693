"""What a kernel's manager passes to the provisioner, and asks of it."""

import json
import os
from pathlib import Path

import pytest

from kernel_provisioner.errors import SandboxError
from tests.kernels import Kernel, command, manager_for


def test_extra_arguments_reach_ipykernel_in_its_project_and_are_logged(sandbox_home, project):
    (project / "mine.py").write_text("def load_ipython_extension(shell): shell.user_ns['loaded'] = True")
    line = "import os; early = os.getcwd(), os.environ['GIVEN'], os.uname().nodename  # hunter2-hunter2"
    arguments = [
        "--ext=mine",
        f"--InteractiveShellApp.exec_lines={line}",
        "--InteractiveShell.ast_node_interactivity=all",
        "--HistoryManager.hist_file=history.sqlite",
    ]
    settings = {"env": {"GIVEN": "yes"}, "secrets": {"KEY": {"env": "KEY", "hosts": ["example.org"]}}}
    environ = {**os.environ, "KEY": "hunter2-hunter2"}
    kernel = Kernel(manager_for(settings), project, extra_arguments=arguments, env=environ)
    try:
        assert kernel.value("early, loaded") == ((str(project), "yes", "sandbox"), True)
        assert len(kernel.run("1\n2").of("execute_result")) == 2
        assert (project / "history.sqlite").exists()
        (logged,) = [each for each in kernel.records("sandbox") if each["event"] == "arguments"]
        assert logged["arguments"] == [each.replace("hunter2-hunter2", "[secret]") for each in arguments]
        assert "--ext=mine" in command("audit", "show", kernel.id).stdout
    finally:
        kernel.stop()


def test_nbclients_own_argument_costs_no_cold_start(sandbox_home, project):
    kernel = Kernel(manager_for({}), project, extra_arguments=["--HistoryManager.hist_file=:memory:"])
    try:
        assert kernel.value("import sys; len(sys.argv), get_ipython().history_manager.hist_file") == (
            3,
            ":memory:",
        )
    finally:
        kernel.stop()


@pytest.mark.parametrize(
    ("argument", "cause"),
    [("--InteractiveShell.cache_size=many", "extra_arguments.*cache_size"), ("x" * 5000, "4096 characters")],
    ids=["wrong", "long"],
)
def test_an_argument_that_cannot_be_used_is_named(sandbox_home, project, argument, cause):
    with pytest.raises(SandboxError, match=cause):
        manager_for({}).start_kernel(cwd=str(project), extra_arguments=[argument])


def test_only_paths_that_the_sandbox_shares_are_resolved(start, project, tmp_path):
    home = Path(os.environ["HOME"])
    data = home / "resolved-data"
    for file in (project / "sub/a.py", data / "b.py", home / "private.py", tmp_path / "beside.py"):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (project / "link.py").symlink_to(home / "private.py")
    (project / "loop").symlink_to("loop")
    resolve = start(mounts=["~/resolved-data"]).manager.resolve_path

    assert resolve("sub/a.py") == resolve(f"{project}/sub/../sub/a.py") == str(project / "sub/a.py")
    assert resolve("~/resolved-data/b.py") == str(data / "b.py")
    for library in (json.__file__, pytest.__file__):
        assert resolve(library) == os.path.realpath(library)
    for other in ("none.py", "../beside.py", "~/private.py", "link.py", "loop", "a\0", "\ud800", "x" * 5000):
        assert resolve(other) is None

    data.rename(home / "resolved-before")  # As a kernel could whose project holds this one's mount.
    data.symlink_to(home)
    assert resolve("~/private.py") is resolve("~/resolved-data/private.py") is None
