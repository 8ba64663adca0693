"""Starting, restarting and stopping one kernel."""

import asyncio
import json
import multiprocessing
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from kernel_provisioner.backends.cgroups import Cgroup
from kernel_provisioner.control import maintenance, sandboxes
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.policy import Policy
from kernel_provisioner.protocol.launch import Order
from kernel_provisioner.protocol.worker import Prepare
from kernel_provisioner.system import linux
from kernel_provisioner.system.paths import private_directory, remove_tree
from kernel_provisioner.warden.sandbox import Sandbox
from kernel_provisioner.warden.worker import LocalWorker

from .harness import Bench, Kernel, Settings, kernel_spec, timed
from .rows import Row

_POOL = Policy().pool_size
_IMPORTS = "import numpy, pandas, matplotlib.pyplot"
_NOTEBOOK = (
    "import numpy as np, pandas as pd",
    "frame = pd.DataFrame({'key': np.arange(10_000) % 7, 'value': np.arange(10_000) / 3})",
    "frame.groupby('key').value.describe()",
    "frame.to_csv('frame.csv')\npd.read_csv('frame.csv').value.sum()",
)


def time_starts(
    bench: Bench, settings: Settings, waiting: int, first: str = "1+1", rounds: int = 10
) -> list[list[float]]:
    project = bench.project()

    def start(settings: Settings) -> float:
        with Kernel(settings, project, first) as kernel:
            pass
        bench.settle(waiting)
        return kernel.start_time

    return bench.in_turns(rounds, partial(start, settings), partial(start, None))


def start(bench: Bench) -> Iterator[Row]:
    ours, plain = time_starts(bench, {}, _POOL)
    yield Row("start to first reply, from the pool", ours, plain, ratio=0.17)
    sandboxes.stop_all(bench.state)
    ours, plain = time_starts(bench, {"pool_size": 0}, 0)
    yield Row("start to first reply, pool empty", ours, plain, ratio=0.65)
    ours, plain = time_starts(bench, {"pool_size": 0, "preload": "off"}, 0)
    yield Row("start to first reply, no pool and no preload", ours, plain, ratio=0.75)


def imports(bench: Bench) -> Iterator[Row]:
    ours, plain = time_starts(bench, {"pool_size": 0}, 0, _IMPORTS)
    yield Row("start, then import numpy, pandas and pyplot, pool empty", ours, plain, ratio=0.30)


def restart(bench: Bench) -> Iterator[Row]:
    def again(kernel: Kernel) -> float:
        bench.settle(1 + _POOL)
        return timed(kernel.manager.restart_kernel) + timed(partial(kernel.ask, "1+1"))

    with Kernel({}, bench.project()) as sandboxed, Kernel(None, bench.project()) as other:
        ours, plain = bench.in_turns(10, partial(again, sandboxed), partial(again, other))
    yield Row("restart to first reply", ours, plain, ratio=0.40)


def shutdown(bench: Bench) -> Iterator[Row]:
    project = bench.project()

    def stop(settings: Settings) -> float:
        with Kernel(settings, project) as kernel:
            bench.settle(settings is not None)
            seconds = timed(kernel.manager.shutdown_kernel)
        bench.settle(0)
        return seconds

    ours, plain = bench.in_turns(7, partial(stop, {"pool_size": 0}), partial(stop, None))
    yield Row("shutdown, as the client sees it", ours, plain, ratio=1)


def papermill(bench: Bench) -> Iterator[Row]:
    project = bench.project()
    blank: dict[str, object] = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"id": f"cell-{number}", "source": code} for number, code in enumerate(_NOTEBOOK)]
    metadata = {"language_info": {"name": "python"}}
    (project / "in.ipynb").write_text(
        json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells})
    )
    kernels = bench.root / "jupyter/kernels"
    kinds: dict[str, Settings] = {"sandboxed": {}, "plain": None}
    for name, settings in kinds.items():
        (kernels / name).mkdir(parents=True)
        (kernels / name / "kernel.json").write_text(json.dumps(kernel_spec(settings)))

    def run(name: str) -> float:
        command = [sys.executable, "-m", "papermill", "--kernel", name, "in.ipynb", "out.ipynb"]
        environ = {**os.environ, "JUPYTER_PATH": str(kernels.parent)}
        seconds = timed(
            partial(subprocess.run, command, cwd=project, env=environ, capture_output=True, check=True)
        )
        bench.settle(_POOL)
        return seconds

    ours, plain = bench.in_turns(5, partial(run, "sandboxed"), partial(run, "plain"))
    yield Row("a whole papermill run of a short pandas notebook", ours, plain, ratio=0.8)


def _restore(bench: Bench, policy: Policy) -> float:
    """What a warden does before a claim: from a snapshot on disk to a kernel that answers."""
    ours, theirs = multiprocessing.Pipe()

    def as_a_warden() -> None:
        linux.adopt_orphans()
        folder = private_directory(bench.state / uuid.uuid4().hex[:16])
        order = Order.of(policy, sys.executable, os.environ)
        cgroup = Cgroup.create(folder.name)
        worker = LocalWorker(bench.state, cgroup)

        async def resume(sandbox: Sandbox) -> None:
            sandbox.report_to(lambda _: None, lambda _: None, lambda _: None)
            await sandbox.resume()
            theirs.send(time.perf_counter() - began)
            await sandbox.destroy(orderly=False)

        try:
            prepared = worker.call(Prepare(order, str(folder)))
            began = time.perf_counter()
            (sandbox := Sandbox(order, prepared, worker, cgroup, bench.state)).start()
            asyncio.run(resume(sandbox))
        finally:
            worker.close()
            remove_tree(folder)

    child = linux.fork("bench-warden", as_a_warden, [theirs.fileno()])
    theirs.close()
    try:
        with closing(ours):
            return float(ours.recv())
    finally:
        os.waitpid(child, 0)


def restore(bench: Bench) -> Iterator[Row]:
    (ours,) = bench.in_turns(5, partial(_restore, bench, Policy(isolation="gvisor")))
    yield Row("gVisor: restore", ours)


def microvm(bench: Bench) -> Iterator[Row]:
    policy = Policy(isolation="microvm")
    restored = partial(Row, "microVM: restore", most=0.028)
    answered = partial(Row, "microVM: start to first reply, pool empty", most=0.1)
    try:
        if "QEMU TCG" in Path("/proc/cpuinfo").read_text():
            raise SandboxError("This machine is emulated.")
        maintenance.prepare(policy)
    except SandboxError as error:
        yield from (restored(note=str(error).partition(". ")[0]), answered(note="the same"))
        return
    yield restored(bench.in_turns(10, partial(_restore, bench, policy))[0])
    ours, plain = time_starts(bench, {"isolation": "microvm", "pool_size": 0}, 0)
    yield answered(ours, plain)
