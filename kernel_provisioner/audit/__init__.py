"""The audit log: what each sandbox did, in a form that shows any later change.

A *log* is one JSON Lines file for each kernel id. Each *record* holds the hash of the one before it, so
the last hash, the *head*, stands for the whole log. The *seal*, in a file beside the log, is an Ed25519
signature over the head. Signing costs more than a record does, so the seal lags by up to a second, and
each record also carries a *tag* that only the key's holder can make or check. The records after the
seal are the *tail*. An *export* is a log with its seal as the last line.

Invariants:

- A log has one writer, which holds a lock on it. A log whose lock is held is *live*.
- A record has reached the operating system when ``append`` returns. If it cannot, ``append`` raises.
- The key signs only what its holder wrote: a log that disagrees with its seal is never continued.
- Nothing here holds more than one record, or one page of them, in memory.
"""

import sys

from .keys import public_key
from .reader import Filter, LogReader, summaries
from .record import TYPES, AuditError, Record
from .store import expire, log_path, resolve_id
from .verification import Verdict, export, verify

if sys.platform == "linux":  # An export can be read and verified on any system.
    from .writer import AuditLog, close_abandoned

__all__ = [
    "TYPES",
    "AuditError",
    "AuditLog",
    "Filter",
    "LogReader",
    "Record",
    "Verdict",
    "close_abandoned",
    "expire",
    "export",
    "log_path",
    "public_key",
    "resolve_id",
    "summaries",
    "verify",
]
