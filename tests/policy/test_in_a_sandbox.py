"""The layers, as a real kernel meets them."""

import pytest

from kernel_provisioner.errors import SandboxError


def test_the_files_are_in_force_and_are_read_again_at_a_restart(start, project, sandbox_home):
    notebooks = project / "notebooks"
    (notebooks / ".git").mkdir(parents=True)  # The root is here, below the project's file.
    (notebooks / "answers.csv").write_text("42")
    (project / "jupyter-sandbox.toml").write_text('hide = "notebooks/answers.csv"')
    own = notebooks / "my policy.toml"
    own.write_text((sandbox_home.parent / "home/.jupyter/sandbox.toml").read_text() + 'env = "MODE=one"')

    kernel = start(notebooks, environ={"JUPYTER_SANDBOX_POLICY": str(own)})
    assert kernel.value("import os; os.environ['MODE'], os.path.exists('answers.csv')") == ("one", False)
    assert kernel.run("open('my policy.toml', 'a')").error == "PermissionError"
    assert kernel.run("open('other.toml', 'a').close()").error is None

    own.write_text(own.read_text().replace("MODE=one", "MODE=two"))
    kernel.restart(now=True)
    assert kernel.value("import os; os.environ['MODE']") == "two"


def test_a_project_that_asks_for_more_gets_no_kernel(start, project):
    (project / "jupyter-sandbox.toml").write_text('allow_hosts = "example.org"')
    with pytest.raises(SandboxError, match=r"jupyter-sandbox\.toml: allow_hosts: .*may only tighten"):
        start()
