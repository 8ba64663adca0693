"""Logs that no kernel wrote, for tests that need a known or a very long one."""

import uuid
from contextlib import closing, contextmanager

from kernel_provisioner.audit import AuditLog


@contextmanager
def writing(state, notebook=None):
    """Gives a new log's id and its writer."""
    kernel_id = str(uuid.uuid4())
    with closing(AuditLog.open(state, kernel_id, max_size=None)) as log:
        log.append("sandbox", {"event": "start", "isolation": "gvisor", "notebook": notebook}, cell=None)
        yield kernel_id, log


def file(path, op="create", verdict="allowed", **more):
    return "file", {"op": op, "path": path, "area": "project", "verdict": verdict, **more}


def add_cell(log, cell, records, code="pass"):
    start = {"event": "start", "kind": "execute", "code": code, "cell_id": f"id-{cell}"}
    for type, fields in [
        ("cell", start),
        *records,
        ("cell", {"event": "end", "outcome": "ok", "duration": 0.1}),
    ]:
        log.append(type, fields, cell=cell)
