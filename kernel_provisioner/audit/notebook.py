"""The *stamp* that ties an executed notebook to its audit log, and verifying a notebook against its log."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .reader import Filter, LogReader
from .record import AuditError
from .store import is_live, log_path
from .verification import Status, Verdict, verify

#: Where the stamp is in a notebook's metadata.
KEY = "sandbox"
_VERSION = 1
_CLOSE_POLL = 0.02
#: A cell that the sandbox refused to start has one of these errors, and is not in the log as a cell.
_REFUSALS = ("TaskTimeout", "SandboxExpired", "SandboxOutOfMemory", "SandboxLost")


def stamp(log: Path, timeout: float = 0) -> dict[str, Any]:
    """Make the stamp for a log. It includes the head only if the log closes within ``timeout`` seconds."""
    deadline = time.monotonic() + timeout
    while (live := is_live(log)) and time.monotonic() < deadline:
        time.sleep(_CLOSE_POLL)
    reader = LogReader(log)
    last = {} if live else next(reader.backwards(), {})
    return {
        "version": _VERSION,
        "isolation": next(reader.records(), {}).get("isolation"),
        "audit_id": log.stem,
        "audit_head": last.get("hash"),
    }


def verify_notebook(state: Path, path: Path, export: Path | None, public: str | None) -> Verdict:
    """Verify the log that a notebook names, or an export of it, and then the notebook against that."""
    found, cells = _read(path)
    verdict = verify(state, export or found["audit_id"], public)
    if not verdict.ok:
        return verdict
    reader = LogReader(export or log_path(state, found["audit_id"]))
    if fault := _stamp_fault(found, verdict, reader) or _code_fault(cells, reader):
        return replace(verdict, status=fault[0], text=fault[1])
    weaker = " (weaker)" if found["isolation"] == "container" else ""
    if next(reader.records(), {}).get("policy", {}).get("outputs") == "unfiltered":
        weaker += ", with unfiltered outputs (weaker)"
    text = f"The notebook's code is what ran under {found['isolation']}{weaker}. Its log has {verdict.text}"
    return replace(verdict, text=text)


def _read(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The stamp, and the cells that papermill would send to the kernel."""
    try:
        notebook = json.loads(path.read_bytes())
        found = notebook["metadata"].get(KEY)
        cells = [
            {
                "source": "".join(cell["source"]),
                "ran": bool(cell["outputs"] or cell["execution_count"]),
                "refused": any(output.get("ename") in _REFUSALS for output in cell["outputs"]),
            }
            for cell in notebook["cells"]
            if cell["cell_type"] == "code"
            and "".join(cell["source"]).strip()
            and (cell["outputs"] or "skip-execution" not in cell["metadata"].get("tags", ()))
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise AuditError(f"{path} is not a notebook of format 4.") from None
    if not isinstance(found, dict) or not isinstance(found.get("audit_id"), str):
        raise AuditError(f"{path} names no audit log. Only papermill, with a sandboxed kernel, records one.")
    if found.get("version") != _VERSION:
        raise AuditError(f"{path} was stamped by another version of jupyter-sandbox. Upgrade this one.")
    return found, cells


def _stamp_fault(found: dict[str, Any], verdict: Verdict, reader: LogReader) -> tuple[Status, str] | None:
    if verdict.id != found["audit_id"]:
        return "unproven", f"That is the log of another kernel. The notebook names {found['audit_id']}."
    if found.get("audit_head") is None:
        return "unproven", "The notebook has no head: its run was cut short, or has not ended."
    if found["audit_head"] != verdict.head:
        return "tampered", "The log does not end at the head that the notebook names."
    logged = next(reader.records(), {}).get("isolation")
    if found.get("isolation") != logged:
        return "tampered", f"The notebook names another isolation than its log, which says {logged}."
    return None


def _code_fault(cells: list[dict[str, Any]], reader: LogReader) -> tuple[Status, str] | None:
    for number, (cell, code) in enumerate(zip_longest(cells, _logged_code(reader)), 1):
        if cell is None:
            return "tampered", f"The notebook lacks the log's cell {number}."
        if code is None:
            if cell["ran"] and not cell["refused"]:
                return "tampered", f"The notebook shows a result for code cell {number}, which never ran."
        elif code != cell["source"]:
            if "[secret]" in code:
                return "unproven", f"Code cell {number} cannot be compared: the log masks a secret in it."
            return "tampered", f"Code cell {number} is not the code that ran."
    return None


def _logged_code(reader: LogReader) -> Iterator[str]:
    """Yield each cell's code. The code of a long cell continues in the records after its start record."""
    code = None
    for record in reader.records(where=Filter(types=("cell",))):
        if record.get("event") == "code" and code is not None:
            code += record["code"]
            continue
        if code is not None:
            yield code
        code = record["code"] if record.get("kind") == "execute" else None
    if code is not None:
        yield code
