"""The example notebook through papermill, and a Docker image in a microVM."""

import sys
from pathlib import Path

import pytest

from tests.images import samples
from tests.kernels import PATIENCE, ROOT


def test_a_docker_image_brings_its_own_python_and_nothing_of_the_host(clones):
    kernel = clones[0]
    assert kernel.status()["isolation"] == "microvm"
    seen = (
        "sys.prefix, os.environ['LD_LIBRARY_PATH'], shutil.which('mount', path='/bin:/usr/bin'), os.getuid()"
    )
    expected = samples.VENV, f"{samples.BASE}/lib", None, 1000
    assert kernel.value(f"import os, shutil, sys; {seen}") == expected


@pytest.mark.parametrize("kind", ["docker", pytest.param("host", marks=pytest.mark.slow)])
def test_papermill_runs_the_example(kind, image, project, tmp_path, monkeypatch):
    if kind == "docker":
        usual = (Path.home() / ".jupyter/sandbox.toml").read_text()
        (tmp_path / "policy.toml").write_text(f'{usual}image = "{image}"\n')
        monkeypatch.setenv("JUPYTER_SANDBOX_POLICY", str(tmp_path / "policy.toml"))
    # jsonschema can do without this module, which takes a minute to import under emulation.
    monkeypatch.setitem(sys.modules, "rfc3987_syntax", None)
    import papermill

    notebook = papermill.execute_notebook(
        ROOT / "examples/tour.ipynb",
        project / "out.ipynb",
        cwd=project,
        kernel_name="sandboxed-python",
        start_timeout=int(PATIENCE),
        progress_bar=False,
        request_save_on_cell_execute=False,
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in each.get("data", {}) for each in outputs)
    assert [path.name for path in (project / "results").iterdir()] == ["summary.csv"]
    assert not (project / ".envrc").exists()
