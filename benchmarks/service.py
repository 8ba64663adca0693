"""The machine's service with ten users, who are bare uids. Each start ends with a first cell's reply."""

import atexit
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path

from kernel_provisioner.system.paths import remove_tree

from . import load
from .harness import PATIENCE, ROOT, Bench, new_state, wait_for
from .rows import Row

_USERS, _EACH, _FLOOD = 10, 5, 30
_FIRST_UID = 61600  # The service's own. Its users follow.
_SYSTEM_PYTHON = "/usr/bin/python3"  # Unlike one in root's home, every user can run it.
_CONFIG = '[service]\n[defaults]\nisolation = "gvisor"\npool_size = 0\n'
# For each line, it ends its kernels and starts that many at once. It prints their times, or errors.
_DRIVER = """
import asyncio, json, sys, time
from kernel_provisioner import AsyncSandbox, SandboxError

async def start(box):
    began = time.perf_counter()
    try:
        await box.start()
        return time.perf_counter() - began if (await box.run("1+1")).ok else "its cell failed"
    except SandboxError as error:
        return str(error)

async def main():
    boxes = []
    while line := await asyncio.to_thread(sys.stdin.readline):
        await asyncio.gather(*(box.close() for box in boxes))
        boxes = [AsyncSandbox(".", profile="notebook") for _ in range(int(line))]
        print(json.dumps(await asyncio.gather(*map(start, boxes))), flush=True)

asyncio.run(main())
"""


def open_folder(prefix: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    folder.chmod(0o755)
    return folder


@cache
def shared_python() -> str:
    """An interpreter that has this package and that every user can run: ours, if it is one."""
    trial = ["env", sys.executable, "-c", "import kernel_provisioner.errors"]
    if not subprocess.run(trial, cwd="/", capture_output=True, user=65534, group=65534).returncode:
        return sys.executable
    folder = open_folder("jupyter-sandbox-env-")
    atexit.register(remove_tree, folder)
    uv, python = str(Path(sys.executable).with_name("uv")), str(folder / "bin/python")
    subprocess.run([uv, "venv", "--quiet", "--python", _SYSTEM_PYTHON, folder], check=True)
    options = ["--quiet", "--link-mode=copy", "--compile-bytecode", "--reinstall-package=jupyter-sandbox"]
    wanted = [f"--constraints={ROOT}/requirements-dev.txt", str(ROOT), "jupyter-server", "papermill"]
    wanted += [f"--constraints={ROOT}/requirements-browser.txt", "jupyter-kernel-gateway"]
    environ = os.environ | {"JUPYTER_SANDBOX_PANEL": "skip"}
    subprocess.run([uv, "pip", "install", "--python", python, *options, *wanted], env=environ, check=True)
    return python


class _User:
    def __init__(self, root: Path, uid: int) -> None:
        project = root / str(uid) / "work"
        project.mkdir(parents=True)
        for folder in (project.parent, project):
            os.chown(folder, uid, uid)
        self._process = subprocess.Popen(
            [shared_python(), "-c", _DRIVER],
            cwd=project,
            env={"HOME": str(project.parent), "JUPYTER_SANDBOX_SERVICE": str(root / "socket")},
            user=uid,
            group=uid,
            extra_groups=[],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def begin(self, count: int) -> None:
        print(count, file=self._process.stdin, flush=True)

    def outcomes(self) -> list[float | str]:
        assert self._process.stdout
        return list(json.loads(self._process.stdout.readline()))

    def close(self) -> None:
        self._process.communicate(timeout=PATIENCE)


def _together(users: list[_User], count: int) -> list[float | str]:
    for user in users:
        user.begin(count)
    return [each for user in users for each in user.outcomes()]


@contextmanager
def _serving() -> Iterator[Path]:
    root = open_folder("jupyter-sandbox-service-")
    (root / "sandbox.toml").write_text(_CONFIG)
    state = new_state(root / "state")
    options = [f"--config={root}/sandbox.toml", f"--socket={root}/socket", f"--state={state}"]
    argv = [shared_python(), "-m", "kernel_provisioner.cli", "serve", *options, f"--user={_FIRST_UID}"]
    try:
        with subprocess.Popen(argv, cwd="/") as process:
            try:
                wait_for("the service", (root / "socket").exists)
                yield root
            finally:
                process.terminate()
    finally:
        remove_tree(root)


def _plain_at_once(bench: Bench, count: int) -> list[float]:
    with load.crowd(bench, None, count) as (kernels, errors):
        if errors:
            raise RuntimeError(errors[0])
        return [kernel.start_time for kernel in kernels]


def service(bench: Bench) -> Iterator[Row]:
    crowd = f"service: {_USERS} users start {_EACH} kernels each at once"
    if os.geteuid():
        yield Row(crowd, note="it needs root")
        return
    with _serving() as root, ExitStack() as stack:
        users = [stack.enter_context(closing(_User(root, _FIRST_UID + 1 + n))) for n in range(_USERS)]
        victim, flooder = users[:2]

        def rest() -> None:
            _together(users, 0)
            wait_for("sandboxes to end", lambda: not list(root.glob("state/users/*/run/*/sandboxes/*")))

        def one_start() -> float:
            if isinstance(outcome := _together([victim], 1)[0], str):
                raise RuntimeError(outcome)
            return outcome

        _together(users, 1)  # Each builds their snapshot.
        rest()
        outcomes = _together(users, _EACH)
        rest()
        errors = [each for each in outcomes if isinstance(each, str)]
        times = [each for each in outcomes if isinstance(each, float)]
        yield Row(f"{crowd}: failures", [len(errors)], unit="", most=0, note=" ".join(errors[:1]))
        yield Row(f"{crowd}: each start", times, _plain_at_once(bench, _USERS * _EACH), "as many plain")

        alone, flooded = [], []
        for _ in range(bench.rounds(2)):
            alone.append(one_start())
            rest()
            flooder.begin(_FLOOD)
            folders = f"state/users/{_FIRST_UID + 2}/run/*/sandboxes/*"
            wait_for("the flood", lambda: len(list(root.glob(folders))) >= _FLOOD // 2)  # noqa: B023
            flooded.append(one_start())
            flooder.outcomes()
            rest()
        # A fair share of the CPUs is a half.
        yield Row(f"service: a start while another user starts {_FLOOD}", flooded, alone, "alone", ratio=3)
