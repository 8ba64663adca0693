"""What the files gate costs. Run alone with ``python -m benchmarks.files``, after ``jupyter sandbox setup``.

Each figure is a median in milliseconds, and the things that it is compared with take turns with it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from jupyter_client.manager import start_new_kernel

from kernel_provisioner import linux
from kernel_provisioner.images.runtimes import find_runsc
from kernel_provisioner.link import Link
from kernel_provisioner.state import state_home

_FILES = 2000
_PATIENCE = 600

# Each prints the seconds that it took.
_TIMED = (
    "import os, subprocess, time\n{}\nbegan = time.perf_counter()\n{}\nprint(time.perf_counter() - began)\n"
)
_CREATE = _TIMED.format(
    "os.mkdir('out')",
    f"for n in range({_FILES}):\n with open(f'out/{{n}}', 'w') as file: file.write('x' * 100)",
)
# The first status in each place hashes every file, since the index holds other inode numbers.
_GIT = "subprocess.run(['git', '-C', 'repository', 'status', '--short'], check=True)"
_STATUS = _TIMED.format(_GIT, _GIT)
_READ_CSV = _TIMED.format("import pandas", "pandas.read_csv('table.csv')")


def _fill(folder: Path, count: int) -> None:
    for number in range(count):
        (folder / str(number // 100)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number // 100}/{number}.txt").write_text(str(number))


def _furnish(project: Path) -> None:
    _fill(project / "repository", _FILES)
    row = ",".join(["1234.5678"] * 10) + "\n"
    (project / "table.csv").write_text(row * (100_000_000 // len(row)))
    time.sleep(1)  # Git distrusts files that are as new as its index.
    for command in ("init -q", "add .", "-c user.name=Ada -c user.email=ada@example.org commit -qm files"):
        subprocess.run(["git", *command.split()], cwd=project / "repository", check=True)


@contextmanager
def _kernel(name: str, folder: Path) -> Iterator[Callable[[str], str]]:
    """Yields a function that runs a cell and returns what it printed."""
    manager, client = start_new_kernel(kernel_name=name, cwd=str(folder), startup_timeout=_PATIENCE)

    def run(code: str) -> str:
        shown: list[dict[str, str]] = []
        reply = client.execute_interactive(
            code, timeout=_PATIENCE, output_hook=lambda message: shown.append(message["content"])
        )
        if reply["content"]["status"] != "ok":
            raise RuntimeError(reply["content"])
        return "".join(each["text"] for each in shown if each.get("name") == "stdout")

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def _bound_directly(project: Path, code: str) -> str:
    """Run ``code`` under a bare runsc, with no gate between it and the project."""
    runsc = find_runsc(state_home())
    ours, theirs = Link.pair()

    def run(work: Path) -> None:
        linux.enter_namespaces()
        process = {"args": [os.path.realpath(sys.executable), "-I", "-c", code], "cwd": "/mnt"}
        spec = {
            "ociVersion": "1.0.2",
            "root": {"path": "/", "readonly": True},
            "process": {**process, "env": [f"PATH={os.defpath}"], "user": {"uid": 0, "gid": 0}},
            "mounts": [{"destination": "/mnt", "type": "bind", "source": str(project), "options": ["rw"]}],
            "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "network")]},
        }
        (work / "config.json").write_text(json.dumps(spec))
        flags = [f"--root={work}/runsc", "--ignore-cgroups", "--network=none", "--overlay2=none"]
        command = [str(runsc), *flags, "run", f"--bundle={work}", work.name]
        theirs.send({"printed": subprocess.check_output(command, text=True)})

    with tempfile.TemporaryDirectory() as work:
        child = linux.fork("bare", lambda: run(Path(work)), keep=[theirs.fileno()])
        theirs.close()
        try:
            return str(ours.receive(_PATIENCE)["printed"])
        finally:
            ours.close()
            os.waitpid(child, 0)


def _throughput(project: Path, rounds: int) -> dict[str, list[float]]:
    _furnish(project)
    seconds = defaultdict(list)
    with _kernel("python3", project) as plain, _kernel("sandboxed-python", project) as sandboxed:
        rows: dict[str, Callable[[], str]] = {
            "create_sandbox": lambda: sandboxed(_CREATE),
            "create_direct_bind": lambda: _bound_directly(project, _CREATE),
            "git_status_sandbox": lambda: sandboxed(_STATUS),
            "git_status_direct_bind": lambda: _bound_directly(project, _STATUS),
            "read_csv_sandbox": lambda: sandboxed(_READ_CSV),
            "read_csv_plain": lambda: plain(_READ_CSV),
        }
        for _ in range(rounds):
            for name, row in rows.items():
                seconds[name].append(float(row()))
                shutil.rmtree(project / "out", ignore_errors=True)
    return seconds


def _cell_cost(base: Path, rounds: int) -> dict[str, list[float]]:
    """The round trip of a cell that changes one file, in a small project and in a large one."""
    sizes = 1000, 100_000
    for size in sizes:
        _fill(base / str(size), size)
    seconds = defaultdict(list)
    with (
        _kernel("sandboxed-python", base / str(sizes[0])) as small,
        _kernel("sandboxed-python", base / str(sizes[1])) as large,
    ):
        for number in range(rounds):
            for size, run in zip(sizes, (small, large), strict=True):
                began = time.perf_counter()
                run(f"with open('0/0.txt', 'w') as file: file.write('{number}')")
                seconds[f"cell_{size}_files"].append(time.perf_counter() - began)
    # The first change waits for the gate's one walk of the project, unless a quiet moment came first.
    return seconds | {f"first_{name}": values[:1] for name, values in seconds.items()}


def samples(rounds: int) -> dict[str, list[float]]:
    """The seconds that each row took, each time."""
    with tempfile.TemporaryDirectory() as folder:
        return _throughput(Path(folder, "project"), rounds) | _cell_cost(Path(folder), 10 * rounds)


def measure(rounds: int = 5) -> dict[str, float]:
    ms = {name: median(values) * 1e3 for name, values in samples(rounds).items()}
    ratios = {
        "create": ("create_sandbox", "create_direct_bind"),
        "git_status": ("git_status_sandbox", "git_status_direct_bind"),
        "read_csv": ("read_csv_sandbox", "read_csv_plain"),
        "cell": ("cell_100000_files", "cell_1000_files"),
    }
    return {f"{name}_ms": value for name, value in ms.items()} | {
        f"{name}_ratio": ms[ours] / ms[theirs] for name, (ours, theirs) in ratios.items()
    }


if __name__ == "__main__":
    print(json.dumps({name: round(value, 2) for name, value in measure().items()}, indent=2))
