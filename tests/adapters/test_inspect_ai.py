"""Inspect's self-check for a sandbox, and what it leaves out."""

from importlib.metadata import entry_points

import pytest
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from kernel_provisioner import SandboxError
from kernel_provisioner.adapters.inspect_ai import JupyterSandboxEnvironment, SandboxSettings
from kernel_provisioner.control import sandboxes

pytestmark = pytest.mark.anyio

FAILS_WITH = SandboxUserUnsupportedError
EXPECTED_FAILURES = dict.fromkeys(
    ("test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"),
    "It adds an account as root, and the sandbox has one ordinary user.",
)


@pytest.fixture(scope="module")
async def sandbox_env(sandbox_home):
    environments = await JupyterSandboxEnvironment.sample_init("self_check", None, {})
    yield environments["default"]
    await JupyterSandboxEnvironment.sample_cleanup("self_check", None, environments, False)


def test_inspect_finds_the_type_without_an_import():
    assert (
        entry_points(group="inspect_ai")["kernel_provisioner"].module == JupyterSandboxEnvironment.__module__
    )


async def test_settings_limits_and_crashes(tmp_path):
    with pytest.raises(SandboxError, match="memory"):
        SandboxSettings(memory="lots")
    with pytest.raises(ValueError, match="config"):
        await JupyterSandboxEnvironment.sample_init("task", "compose.yaml", {})
    (tmp_path / "work").mkdir()
    (config := tmp_path / "settings.toml").write_text(
        'project = "work"\nmax_output = "64KiB"\ncell_timeout = 3'
    )
    environments = await JupyterSandboxEnvironment.sample_init("task", str(config), {})
    sandbox = environments["default"]
    try:
        await sandbox.write_file("kept", "a\r\n", user="1000")
        assert (tmp_path / "work/kept").read_bytes() == b"a\r\n"
        assert (await sandbox.exec(["no-such-program"])).returncode == 127
        assert (await sandbox.exec(["bash", "-c", "./kept"])).returncode == 126
        assert not (await sandbox.exec(["true"], cwd="missing")).success
        with pytest.raises(OutputLimitExceededError, match="max_output"):
            await sandbox.exec(["seq", "100000"])
        with pytest.raises(SandboxTimeoutError, match="cell_timeout") as late:
            await sandbox.exec(["sh", "-c", "echo began; sleep 20"])
        assert late.value.truncated_output.startswith("began")

        kernel = (await sandbox.box.run("import os; os.getpid()")).text
        crashed = await sandbox.exec(["sh", "-c", f"kill -9 {kernel}; sleep 20"])
        assert crashed.returncode == 137 and "restarted" in crashed.stderr
        assert await sandbox.read_file("kept") == "a\r\n"
        sandboxes.get(sandbox.box.id).kill()
        with pytest.raises(SandboxUnavailableError, match="stopped from outside"):
            await sandbox.exec(["true"])
    finally:
        await JupyterSandboxEnvironment.sample_cleanup("task", None, environments, False)
