"""Checkpoints, rewinds and forks, against starting a plain kernel again."""

import os
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from kernel_provisioner import Sandbox
from kernel_provisioner.checkpoints import Store, store_folder

from .harness import Bench, Kernel, timed, wait_for
from .rows import Row

_IMPORTS = "import numpy as np, pandas as pd"
_DATA = f"{_IMPORTS}\nframe = pd.DataFrame(np.random.rand(1_250_000, 10), copy=False)"  # 100 MB.
_GIB = "more = np.random.rand(1 << 27)"
_SETTINGS: dict[str, Any] = {"profile": "notebook", "checkpoints": "manual", "pool_size": 0}
_AGAINST = "plain start"
_SKIPPED = 4.0  # Seconds after a cell by which an automatic checkpoint would have begun.


def _run(box: Sandbox, code: str) -> None:
    if not (result := box.run(code)).ok:
        raise RuntimeError(f"a cell ended in {result.error}")


def rewinding(bench: Bench) -> Iterator[Row]:
    """Each round has a new sandbox, so its checkpoint is a first one. A rewind also saves the present."""
    project = bench.project()

    def sandboxed() -> tuple[float, ...]:
        with Sandbox(project, **_SETTINGS) as box:
            _run(box, _DATA)
            saving = timed(lambda: box.checkpoint("loaded"))
            _run(box, "frame = None")
            going_back = timed(lambda: box.rewind("loaded")) + timed(lambda: _run(box, "frame.shape"))
            began = time.perf_counter()
            with box.fork() as other:
                _run(other, "frame.shape")
                forking = time.perf_counter() - began
        bench.settle(0)
        return saving, going_back, forking

    def plain() -> tuple[float, ...]:
        with Kernel(None, project, _IMPORTS) as kernel:
            return (kernel.start_time,)

    ours, theirs = bench.in_turns(7, sandboxed, plain)
    rows = ("checkpoint", 1), ("rewind to its first result", 2), ("fork to its first result", 2)
    for number, (what, most) in enumerate(rows):
        samples, starts = [each[number] for each in ours], [each[0] for each in theirs]
        yield Row(f"{what}, with pandas and 100 MB", samples, starts, _AGAINST, ratio=most)


def large(bench: Bench) -> Iterator[Row]:
    """Neither side waits for the disk to take the bytes."""
    project, chunk = bench.project(), os.urandom(1 << 20)

    def save(*cells: str) -> float:
        with Sandbox(project, **_SETTINGS) as box:
            for cell in cells:
                _run(box, cell)
            seconds = timed(box.checkpoint)
        bench.settle(0)
        return seconds

    def write() -> float:
        with open(path := bench.state / "written", "wb", buffering=0) as file:
            seconds = timed(lambda: [file.write(chunk) for _ in range(1024)])
        path.unlink()
        return seconds

    less, more, written = bench.in_turns(5, partial(save, _DATA), partial(save, _DATA, _GIB), write)
    further = [one - other for one, other in zip(more, less, strict=True)]
    yield Row("checkpoint, for each further GiB", further, written, "writing it", ratio=2)


def space(bench: Bench) -> Iterator[Row]:
    with Sandbox(bench.project(), **_SETTINGS) as box:
        _run(box, _DATA)
        store, sizes = Store(store_folder(bench.state, box.id)), []
        for number in range(10):
            _run(box, f"total = frame[{number}].sum()")
            box.checkpoint()
            sizes.append(store.size())
    yield Row("disk for ten checkpoints, a small cell apart", sizes[-1:], sizes[:1], "one", "MiB", ratio=3)


def interruption(bench: Bench) -> Iterator[Row]:
    """The cell is sent at about the worst time, as soon as the runtime has begun to write."""
    waits, skipped = [], 0
    with Kernel({"pool_size": 0}, bench.project(), _DATA) as kernel:
        drafts = store_folder(bench.state, str(kernel.manager.kernel_id)) / "draft"
        for _ in range(bench.rounds(10)):
            kernel.run("1+1")
            deadline = time.monotonic() + _SKIPPED
            while not any(drafts.glob("*/*")) and time.monotonic() < deadline:
                time.sleep(0.002)
            if time.monotonic() >= deadline:
                skipped += 1
                continue
            waits.append(kernel.run("1+1")[0])
            wait_for("the checkpoint's end", lambda: not any(drafts.glob("*")))
    note = f"{skipped} were left out as too slow" if skipped else ""
    yield Row("a cell sent during an automatic checkpoint", waits, most=0.5, note=note)
