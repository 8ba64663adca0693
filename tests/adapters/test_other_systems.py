"""Inspect loads our entry point for every evaluation, also on macOS and Windows."""

import os
import subprocess
import sys

from tests.kernels import PATIENCE, ROOT

SCRIPT = """
import asyncio, importlib, pytest
from kernel_provisioner import SandboxError
from kernel_provisioner.adapters.inspect_ai import JupyterSandboxEnvironment, SandboxSettings
for use in (
    SandboxSettings,
    lambda: asyncio.run(JupyterSandboxEnvironment.sample_init("task", "settings.toml", {})),
    lambda: importlib.import_module("kernel_provisioner.adapters.deepagents"),
    lambda: importlib.import_module("kernel_provisioner.adapters.pydantic_ai"),
):
    with pytest.raises(SandboxError, match="Sandboxes need Linux"):
        use()
"""


def test_inspect_loads_the_adapter_on_windows_and_each_adapter_gives_the_way_in():
    environ = os.environ | {"PRETEND_PLATFORM": "win32", "PYTHONPATH": str(ROOT / "tests/other_systems")}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, env=environ, check=True, timeout=PATIENCE * 2)
