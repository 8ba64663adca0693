"""Pydantic AI's conformance suite for a workspace, and what it leaves out."""

from contextlib import AsyncExitStack

import pytest
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceError,
    WorkspaceOutputLimitError,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from kernel_provisioner import SandboxError
from kernel_provisioner.adapters.pydantic_ai import SandboxWorkspace, SandboxWorkspaceBackend
from kernel_provisioner.control import sandboxes


@pytest.fixture(scope="module")
async def shared(sandbox_home):
    backend = SandboxWorkspaceBackend()
    yield backend
    await backend.destroy()


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared):
        return shared

    @pytest.fixture
    async def fresh_backend(self):
        made = []
        yield lambda: made.append(SandboxWorkspaceBackend()) or made[-1]
        for each in made:
            await each.destroy()

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: SandboxWorkspaceBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: SandboxWorkspaceBackend(ref=backend.ref).destroy()


@pytest.mark.anyio
async def test_a_ref_reaches_no_sandbox_with_other_settings(shared):
    await shared.working_dir()
    for other in {"cell_timeout": 5}, {"labels": {"user": "another"}}:
        with pytest.raises(WorkspaceUnavailableError, match="other settings"):
            await SandboxWorkspace(**other).get_workspace(None, ref=shared.ref).working_dir()
    with pytest.raises(SandboxError, match="memory"):
        SandboxWorkspace(memory="lots")


@pytest.mark.anyio
async def test_notes_limits_and_crashes(project):
    (data := project.with_name("data")).mkdir()
    settings = SandboxWorkspace(project=project, mounts=[str(data)], cell_timeout=3, max_output="64KiB")
    box = await settings.get_workspace(None, ref=None).sandbox()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(box.close)
        workspace = Workspace(SandboxWorkspaceBackend(box))
        assert "[sandbox]" in (await workspace.run(["touch", ".mcp.json"])).stderr
        await workspace.run("touch a; chmod 755 a", shell=True)
        await workspace.move("a", "bin/a")
        assert (project / "bin/a").stat().st_mode & 0o777 == 0o755
        await workspace.run(["ln", "-s", str(project.parent), "/tmp/above"])
        with pytest.raises(ValueError, match="working directory"):
            await workspace.remove(f"/tmp/above/{project.name}")
        with pytest.raises(WorkspaceOutputLimitError, match="max_output"):
            await workspace.run(["seq", "100000"])
        with pytest.raises(WorkspaceTimeoutError, match="cell_timeout") as late:
            await workspace.run("echo began; sleep 20", shell=True, timeout=600)
        assert late.value.stdout == "began\n"

        kernel = (await box.run("import os; os.getpid()")).text
        with pytest.raises(WorkspaceError, match="restarted"):
            await workspace.run(f"kill -9 {kernel}; sleep 20", shell=True)
        assert await workspace.exists("bin/a")
        sandboxes.get(box.id).kill()
        with pytest.raises(WorkspaceUnavailableError, match="stopped from outside"):
            await workspace.run(["true"])
