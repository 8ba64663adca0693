"""A Docker image in a microVM."""

import nbformat

from tests.conftest import RUNTIMES
from tests.images import samples
from tests.kernels import ROOT
from tests.microvm import example_image


def test_the_example_runs_from_a_docker_image_and_nothing_of_the_host_shows(start, sandbox_home, tmp_path):
    example_image.lend(RUNTIMES, sandbox_home, tmp_path / "example.tar")
    kernel = start(image=str(tmp_path / "example.tar"))
    assert kernel.status()["isolation"] == "microvm"
    cells = nbformat.read(ROOT / "examples/tour.ipynb", 4).cells
    results = [kernel.run(cell.source) for cell in cells if cell.cell_type == "code"]
    assert [each.error for each in results] == [None] * len(results)
    assert any("image/png" in each["data"] for each in results[0].of("display_data"))
    assert (kernel.project / "results/summary.csv").exists()

    seen = (
        "sys.prefix, os.environ['LD_LIBRARY_PATH'], shutil.which('mount', path='/bin:/usr/bin'), os.getuid()"
    )
    assert kernel.value(f"import os, shutil, sys; {seen}") == (
        samples.VENV,
        f"{samples.BASE}/lib",
        None,
        1000,
    )
