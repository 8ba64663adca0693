"""LangChain's standard tests for a sandbox, and what they leave out."""

import asyncio

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from kernel_provisioner import Sandbox, SandboxError
from kernel_provisioner.adapters.deepagents import SandboxBackend
from kernel_provisioner.control import sandboxes

FAILS_WITH = AssertionError
RELATIVE = "The suite wants relative paths. The framework's `deny` rules match only absolute ones."
EXPECTED_FAILURES = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "The framework's `glob` is documented to find only files.",
    "test_write_existing_file_fails": "The framework's `write` is documented to overwrite.",
}


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")  # The suite's own.
class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, sandbox_home):
        with Sandbox() as box:
            yield SandboxBackend(box)


def test_notes_limits_and_crashes(project):
    with pytest.raises(TypeError, match="box"):
        SandboxBackend(project)
    with Sandbox(project, cell_timeout=3, max_output="64KiB") as box:
        backend = SandboxBackend(box)
        assert backend.execute("echo a; echo b >&2; echo c").output == "a\nb\nc\n"

        # What the expected failures leave unchecked.
        for name in "a1.txt", "a10.txt", ".b1.txt", "a1.txt":
            assert not backend.write(f"{project}/{name}", name).error
        for pattern, name in ("a?.txt", "a1.txt"), ("[ab]10.*", "a10.txt"), (".*", ".b1.txt"):
            assert [each["path"] for each in backend.glob(pattern, str(project)).matches] == [
                f"{project}/{name}"
            ]

        # A note does not spoil the answer that a file tool parses, and the model's next command gets it.
        backend.execute("echo one > /tmp/a")
        for read in backend.read, lambda path: asyncio.run(backend.aread(path)):
            box._box._notes.append("[sandbox] A note.\n")
            assert read("/tmp/a").file_data["content"].strip() == "one"
            assert backend.execute("true").output == "[sandbox] A note.\n"
        refused = backend.write(f"{project}/.mcp.json", "{}")
        assert "[sandbox]" in refused.error and not (project / ".mcp.json").exists()

        assert backend.execute("head -c 100000 /dev/zero | tr '\\0' x").truncated
        late = backend.execute("echo began; sleep 20", timeout=600)
        assert late.exit_code == 124 and late.output.startswith("began") and "cell_timeout" in late.output

        crashed = backend.execute(f"kill -9 {box.run('import os; os.getpid()').text}; sleep 20")
        assert crashed.exit_code == 137 and "restarted" in crashed.output
        assert backend.execute("cat /tmp/a").output.startswith("one\n")
        sandboxes.get(box.id).kill()
        with pytest.raises(SandboxError, match="stopped from outside"):
            backend.execute("true")
