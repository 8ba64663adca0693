"""Rewinding to each cell of a notebook and running on from there gives what a straight run gave."""

import shutil

import nbformat
import pytest

from kernel_provisioner import Sandbox
from tests.kernels import ROOT


def shown(result):
    """Execution counts keep rising, so they are left out, and so are tracebacks, which quote them."""
    return [
        {key: value for key, value in output.items() if key not in ("execution_count", "traceback")}
        for output in result.outputs
    ]


def files(project):
    return {path: path.is_file() and path.read_bytes() for path in project.rglob("*")}


def differences(notebook, project, **settings):
    """Each is the cell that was rewound to, and the later cell or "files"."""
    cells = [cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    with Sandbox(project, **settings) as box:
        points, outputs = [], []
        for code in cells:
            points.append(box.checkpoint())
            outputs.append(shown(box.run(code)))
        expected = files(project)
        for first, point in enumerate(points):
            box.rewind(point)
            for number in range(first, len(cells)):
                if shown(box.run(cells[number])) != outputs[number]:
                    yield first, number
            if files(project) != expected:
                yield first, "files"


@pytest.mark.slow
def test_the_pipeline_example(sandbox_home, project):
    shutil.copytree(ROOT / "examples/pipeline", project, dirs_exist_ok=True)
    assert not list(differences(project / "report.ipynb", project, pool_size=0))
    assert len(files(project)) > 3
