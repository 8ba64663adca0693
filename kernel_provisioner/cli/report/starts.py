"""The start-up figures: the time from Jupyter's request for a kernel to the reply to its first cell."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from ...control import sandboxes
from ...errors import SandboxError
from ...protocol.control import Status
from ..policy import PROVISIONER
from .public_text import explain
from .steps import Step

_ROUNDS = 5
_BUDGET = 30.0  # Seconds after which a slow machine takes no further round for one figure.
_PATIENCE = 120.0  # Seconds for the first reply.
_POOL_PATIENCE = 60.0
_REDIAL = 2  # Milliseconds. ZeroMQ's own 100 would count against a plain kernel, which listens late.


class _Busy(Exception):
    """The pool is filled with what CPU time is left over."""


def of_backend(backend: str, python: str, folder: Path) -> Iterator[Step]:
    """With the shipped settings, apart from the size of the pool."""

    def start(pool_size: int) -> float:
        config = {"python": python, "isolation": backend, "pool_size": pool_size, "project": str(folder)}
        provisioner = {"provisioner_name": PROVISIONER, "config": config}
        return _time(python, folder, {"kernel_provisioner": provisioner})

    def from_the_pool() -> float:
        _await_pool(backend)
        return start(1)

    try:
        yield _figure(backend, "first start, with any build", [start(0)])
        for _ in _pool(backend):  # Under the service, the user's last kernel may have left one.
            start(0)
        yield _figure(backend, "start with the pool empty", _rounds(lambda: start(0)))
        start(1)
        yield _figure(backend, "start from the pool", _rounds(from_the_pool))
        _await_pool(backend)
        start(0)  # This leaves the pool empty.
    except _Busy:
        yield Step(backend, "start-up figures", "warn", "The pool did not fill, as on a very busy machine.")
    except Exception as error:
        yield Step(backend, "start-up figures", "fail", explain(error))


def of_plain_kernel(python: str, folder: Path) -> Step:
    try:
        _time(python, folder, {})  # As for the sandboxes, the first start fills the caches.
        return _figure("plain", "start of ipykernel", _rounds(lambda: _time(python, folder, {})))
    except Exception as error:
        return Step("plain", "start of ipykernel", "warn", explain(error))


def _rounds(measure: Callable[[], float]) -> list[float]:
    deadline, found = time.monotonic() + _BUDGET, [measure()]
    while len(found) < _ROUNDS and time.monotonic() < deadline:
        found.append(measure())
    return found


def _figure(part: str, name: str, seconds: list[float]) -> Step:
    each = [round(1000 * one, 1) for one in seconds]
    median = round(statistics.median(each), 1)
    text = f"{median:.0f} ms" if median < 10_000 else f"{median / 1000:.0f} s"
    return Step(part, name, "ok", text, {"median_ms": median, "each_ms": each})


def _pool(backend: str) -> list[Status]:
    found = (each.status for each in sandboxes.running())
    return [each for each in found if each.state == "pooled" and each.isolation == backend]


def _await_pool(backend: str) -> None:
    deadline, used = time.monotonic() + _POOL_PATIENCE, None
    while time.monotonic() < deadline:
        before, used = used, [each.cpu_seconds for each in _pool(backend)]
        if before and used and sum(used) - sum(before) < 0.01:  # It has finished its rehearsal.
            return
        time.sleep(0.1)
    raise _Busy


def _time(python: str, folder: Path, metadata: dict[str, Any]) -> float:
    manager = KernelManager(connection_file=str(folder.with_suffix(".json")))
    manager.log.disabled = True  # It would print a failed start's traceback.
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=argv, language="python", metadata=metadata)
    # A plain kernel must neither run the user's start-up files nor add to their history.
    environ = dict(os.environ) | ({} if metadata else {"IPYTHONDIR": str(folder), "PYTHONSTARTUP": ""})
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.setsockopt(zmq.RECONNECT_IVL, _REDIAL)
    try:
        began = time.perf_counter()
        manager.start_kernel(cwd=str(folder), env=environ, stderr=subprocess.DEVNULL)
        client = manager.client(context=context)
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        reply = client.execute("1 + 1", reply=True, timeout=_PATIENCE)
        if reply["content"]["status"] != "ok":
            raise SandboxError(f"The first cell ended in {reply['content'].get('ename')}.")
        return time.perf_counter() - began
    finally:
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)
        context.destroy(linger=0)
