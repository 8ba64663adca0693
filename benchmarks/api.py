"""The Python API and `jupyter sandbox run`: from nothing to a first result."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from kernel_provisioner import Sandbox
from kernel_provisioner.control import pausing, sandboxes
from kernel_provisioner.policy import Policy

from .harness import Bench, Kernel, timed, wait_for
from .rows import Row

_POOL = Policy().pool_size


def _plain_start(project: Path) -> float:
    with Kernel(None, project) as kernel:
        return kernel.start_time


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

    ours, theirs = bench.in_turns(10, sandboxed, partial(_plain_start, project))
    yield Row("`Sandbox()` to its first result, from the pool", ours, theirs, ratio=0.17)


def connect(bench: Bench) -> Iterator[Row]:
    """In a process that has used the API before, as a web worker has."""
    with Sandbox() as box:
        box.detach()

        def connected() -> float:
            began = time.perf_counter()
            (other := Sandbox.connect(box.id)).run("1+1")
            seconds = time.perf_counter() - began
            del other
            return seconds

        def two_cells() -> float:
            return timed(lambda: [box.run("1+1") for _ in range(2)])

        try:
            bench.settle(_POOL + 1)
            ours, theirs = bench.in_turns(20, connected, two_cells)
        finally:
            box.close()
    yield Row("`Sandbox.connect` to its first result", ours, theirs, against="2 cells", added=0.05)


def paused(bench: Bench) -> Iterator[Row]:
    """Each is detached and then paused. With `--rounds N` there are N of them."""

    def pause_one() -> str:
        with Sandbox(pool_size=0) as box:
            box.detach()
            box.pause()
        return box.id

    with Sandbox(pool_size=0) as box:
        supervisor = psutil.Process(sandboxes.get(box.id).status.pid).parent()
    ids = [pause_one()]  # The first start has the supervisor load and cache what all later ones use.
    try:
        bench.settle(0)
        before, count = supervisor.memory_info().rss, bench.rounds(200)
        ids += [pause_one() for _ in range(count)]
        bench.settle(0)
        each = (supervisor.memory_info().rss - before) / count
        wait_for(
            "the supervisor's chores",
            lambda: "sandbox-chore" not in [c.name() for c in supervisor.children()],
        )
        processes = len(supervisor.children(recursive=True))
        if [found.state for found in Sandbox.list()] != ["paused"] * len(ids):
            raise RuntimeError("a paused sandbox is not listed")
    finally:
        for kernel_id in ids:
            pausing.end(bench.state, kernel_id, "killed")
    yield Row(f"Processes of {count} paused sandboxes", [processes], unit="", most=0)
    yield Row(
        f"The supervisor's memory for each of {count} paused sandboxes", [each], unit="MiB", most=1 << 20
    )


def command(bench: Bench) -> Iterator[Row]:
    """The whole command, from its own Python's start to its sandbox's end."""
    project, argv = bench.project(), [sys.executable, "-m", "kernel_provisioner.cli", "run", "--", "true"]

    def sandboxed() -> float:
        run = partial(subprocess.run, cwd=project, stdin=subprocess.DEVNULL, check=True)
        seconds = timed(lambda: run(argv))
        bench.settle(_POOL)
        return seconds

    ours, theirs = bench.in_turns(10, sandboxed, partial(_plain_start, project))
    yield Row("`jupyter-sandbox run -- true`, from the pool", ours, theirs, ratio=1)
