"""``make bench``: Sandboxed Python against a plain ipykernel, as a Markdown table and as JSON.

docs/performance.md states the method.

It exits with 1 if a group could not be measured. A missed target shows in the table only.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from kernel_provisioner.control import sandboxes
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.runtimes.runsc import find_runsc

from . import api, cells, charts, checkpoints, container, files, load, network, round_trips, service, starts
from .harness import ROOT, Bench, temporary_home
from .rows import Row, table

_USUAL = (
    *(starts.start, api.api, api.command, starts.imports, starts.restart, starts.papermill, starts.shutdown),
    *(api.connect, api.paused),
    *(files.notebook, files.scratch, files.project, files.tools, files.datasets, files.python, files.size),
    files.staged,
    *(round_trips.round_trips, cells.cells, charts.charts, network.network, cells.auditing),
    *(checkpoints.rewinding, checkpoints.large, checkpoints.space, checkpoints.interruption),
    *(load.memory, load.growth, load.neighbour, starts.restore, starts.microvm, container.container),
)
_EXTRA = (load.endurance, service.service, cells.log)
_GROUPS: dict[str, Callable[[Bench], Iterator[Row]]] = {each.__name__: each for each in (*_USUAL, *_EXTRA)}


def _machine(bench: Bench) -> dict[str, Any]:
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    ]
    runsc = subprocess.check_output([find_runsc(bench.state), "--version"], text=True)
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "cpu": models[0].partition(": ")[2] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "load_before": round(os.getloadavg()[0], 2),
        "linux": platform.release(),
        "python": platform.python_version(),
        "ipykernel": version("ipykernel"),
        "runsc": runsc.partition("\n")[0].split()[-1],
    }


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    extra = ", ".join(each.__name__ for each in _EXTRA)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_GROUPS,
        default=[each.__name__ for each in _USUAL],
        metavar="NAME",
        help=f"of {', '.join(_GROUPS)}; {extra} run only when named",
    )
    parser.add_argument("--rounds", type=int, help="samples for each row, in place of its own number")
    parser.add_argument(
        "--json",
        type=Path,
        default=ROOT / "build/bench.json",
        help="default: %(default)s. The table is written beside it, as .md",
    )
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> int:
    arguments = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows: list[tuple[str, Row]] = []
    failed = False
    with temporary_home(arguments.rounds) as bench:
        machine = _machine(bench)
        for name in dict.fromkeys(arguments.only):
            print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
            began = time.monotonic()
            try:
                for row in _GROUPS[name](bench):
                    rows.append((name, row))
            except Exception as error:
                traceback.print_exc()
                rows.append((name, Row(name, note=repr(error))))
                failed = True
            sandboxes.stop_all(bench.state)
            print(f"{time.monotonic() - began:.0f} s", file=sys.stderr)
    results = {"v": 1, "machine": machine, "rows": [{"group": name, **row.to_json()} for name, row in rows]}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    facts = ", ".join(f"{name}: {value}" for name, value in machine.items())
    markdown = f"{table(row for _, row in rows)}\n\n{facts}\n"
    arguments.json.with_suffix(".md").write_text(markdown)
    print(markdown, end="")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SandboxError as error:
        sys.exit(str(error))
