import pytest

from kernel_provisioner import Sandbox


@pytest.fixture(scope="module")
def box(sandbox_home):
    """One sandbox, in a temporary project, for all of a module's tests."""
    with Sandbox(max_output="1MiB") as box:
        box.run("import os, time")
        yield box
