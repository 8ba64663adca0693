"""A log of a million records: the cost of writing it, of showing its last page and of verifying it.

Run alone with ``python -m benchmarks.audit_log``.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kernel_provisioner.audit import AuditLog, LogReader, log_path

_RECORDS_PER_CELL = 1000
_SMALL = 1000


def _write(state: Path, kernel_id: str, records: int) -> float:
    log = AuditLog.open(state, kernel_id, max_size=None)
    began = time.perf_counter()
    for number in range(records):
        fields = {"op": "write", "path": f"out/part-{number}.csv", "area": "project", "verdict": "allowed"}
        log.append("file", fields, cell=1 + number // _RECORDS_PER_CELL)
    seconds = time.perf_counter() - began
    log.close()
    return seconds


# The peak that wait4 reports would include the memory of the process that started this one.
_COMMAND = """
import sys
from kernel_provisioner.cli import main
try:
    main()
finally:
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


def _run(state: Path, *arguments: str) -> tuple[float, float]:
    """The seconds and peak MiB of a whole ``jupyter sandbox audit`` command."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _COMMAND, "audit", *arguments],
        env={**os.environ, "JUPYTER_SANDBOX_HOME": str(state)},
        capture_output=True,
        check=True,
    )
    return time.perf_counter() - began, int(done.stderr.split()[-1]) / 1024


def measure(records: int = 1_000_000) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder)
        _write(state, "small", _SMALL)
        writing = _write(state, "large", records)
        began = time.perf_counter()
        log = AuditLog.open(state, "large", max_size=None)
        reopening = time.perf_counter() - began
        log.close()
        began = time.perf_counter()
        LogReader(log_path(state, "large")).after(records // 2)
        paging = time.perf_counter() - began
        verifying, memory = _run(state, "verify", "large")
        return {
            "records": records,
            "size_mib": log_path(state, "large").stat().st_size / 2**20,
            "append_us": writing / records * 1e6,
            "reopen_ms": reopening * 1e3,
            "middle_page_ms": paging * 1e3,
            "show_last_page_s": _run(state, "show", "large")[0],
            "show_first_cell_s": _run(state, "show", "large", "--cell", "1")[0],
            "verify_s": verifying,
            "verify_peak_mib": memory,
            "verify_1000_records_peak_mib": _run(state, "verify", "small")[1],
        }


if __name__ == "__main__":
    print(json.dumps({name: round(value, 2) for name, value in measure().items()}, indent=2))
