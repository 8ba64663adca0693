"""The Python API on a microVM."""

from kernel_provisioner import Sandbox
from tests.kernels import PATIENCE


def test_a_program_runs_code_and_commands_and_moves_files(sandbox_home):
    with Sandbox(cell_timeout=PATIENCE) as box:  # The suite's policy sets the size, so this is its snapshot.
        box.write_file("in.txt", "21")
        result = box.shell("cat in.txt in.txt > out.txt")
        assert result.exit_code == 0 and box.read_file("out.txt") == b"2121"
        assert [change.path for change in box.diff(result.cell)] == ["out.txt"]
        assert box.run("import time; time.sleep(600)", timeout=3).error.name == "CellTimeout"
