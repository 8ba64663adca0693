"""The examples in docs/adapters.md, each with its scripted model."""

import re
import runpy

import pytest
from inspect_ai.log import read_eval_log

from kernel_provisioner.adapters.inspect_ai import SandboxSettings
from kernel_provisioner.control import sandboxes
from tests.kernels import ROOT, eventually

PAGE = (ROOT / "docs/adapters.md").read_text()


@pytest.fixture
def example(tmp_path, monkeypatch):
    """``example(heading)`` runs the one under that heading in an empty folder. It must leave no sandbox."""
    monkeypatch.chdir(tmp_path)

    def run(heading):
        script = tmp_path / "example.py"
        script.write_text(re.search(rf"(?ms)^## {heading}\n.*?^```python\n(.*?)^```", PAGE)[1])
        return runpy.run_path(str(script), run_name="__main__")

    yield run
    eventually(lambda: {each.status.state for each in sandboxes.running()} <= {"starting", "pooled"})


def test_deep_agents(example, tmp_path):
    agent = example("Deep Agents")
    assert (tmp_path / "work/hello.py").read_text() == "print(6 * 7)\n"
    assert agent["messages"][-1].text == "It prints 42."


def test_pydantic_ai(example):
    runs = example("Pydantic AI")
    assert runs["second"].output == "42\n" and runs["second"].workspace.ref == runs["first"].workspace.ref


def test_inspect(example):
    log = read_eval_log(example("Inspect")["log"].location)
    assert log.samples[0].output.completion.strip() == "3"
    assert log.eval.sandbox.config == SandboxSettings(memory="1GiB", hide=["*.key"])
