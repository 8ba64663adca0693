"""The Python API and `jupyter sandbox run`: from nothing to a first result."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from kernel_provisioner import Sandbox
from kernel_provisioner.policy import Policy

from .harness import Bench, Kernel, timed
from .rows import Row

_POOL = Policy().pool_size


def api(bench: Bench) -> Iterator[Row]:
    """With the agent profile and a temporary project. The result has the cell's outputs and audit records."""
    project = bench.project()

    def sandboxed() -> float:
        began = time.perf_counter()
        with Sandbox() as box:
            result = box.run("1+1")
            seconds = time.perf_counter() - began
        if result.text != "2":
            raise RuntimeError(f"the cell gave {result}")
        bench.settle(_POOL)
        return seconds

    def plain() -> float:
        with Kernel(None, project) as kernel:
            return kernel.start_time

    ours, theirs = bench.in_turns(10, sandboxed, plain)
    yield Row("`Sandbox()` to its first result, from the pool", ours, theirs, ratio=0.17)


def command(bench: Bench) -> Iterator[Row]:
    """The whole command, from its own Python's start to its sandbox's end."""
    project, argv = bench.project(), [sys.executable, "-m", "kernel_provisioner.cli", "run", "--", "true"]

    def sandboxed() -> float:
        run = partial(subprocess.run, cwd=project, stdin=subprocess.DEVNULL, check=True)
        seconds = timed(lambda: run(argv))
        bench.settle(_POOL)
        return seconds

    def plain() -> float:
        with Kernel(None, project) as kernel:
            return kernel.start_time

    ours, theirs = bench.in_turns(10, sandboxed, plain)
    yield Row("`jupyter-sandbox run -- true`, from the pool", ours, theirs, ratio=1)
