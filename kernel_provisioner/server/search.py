"""The panel's search. It finds a record by its fields, and by the words that its row shows. No I/O."""

import math
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..audit import Filter, Record
from ..audit.reader import searchable

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_PAST = {"checkpoint": "taken", "rewind": "rewound", "pause": "paused", "resume": "resumed"}
# How a row spells a line break, a control character or an invisible one, and how a heading joins lines.
_SPELLED = re.compile(r"\\n|\\x[0-9a-f]{2}|\\u\{[0-9a-f]+\}|⏎")


@dataclass(frozen=True)
class Words(Filter):
    """Each word of ``text`` must be found, in any order."""

    @cached_property
    def _words(self) -> list[str]:
        return _SPELLED.sub(" ", self.text.lower()).split()

    @cached_property
    def _rest(self) -> Filter:
        return Filter(self.types, self.cell, self.verdict)

    def matches(self, record: Record) -> bool:
        if not self._rest.matches(record):
            return False
        if not self.text.strip():
            return True
        text = f"{searchable(record)}\n{_shown(record)}".lower()
        return all(word in text for word in self._words or [self.text.lower()])

    def marks(self) -> list[bytes]:
        return self._rest.marks()  # A row's own words are not in the log's line.


def _shown(record: Record) -> str:
    """What a row or a heading shows that no single field has. See ``record-labels.ts``."""
    words: list[Any] = ["blocked"] if record.get("verdict") == "denied" else []
    match record["type"]:
        case "exec":
            words += ["run", *_command(record.get("argv"))]
        case "file":
            words += ["→" if record.get("to") else "", _size(record.get("bytes"))]
        case "net":
            words += _network(record)
        case "output":
            words.append("withheld")
        case "sandbox":
            words += [
                "sandbox",
                *_sandbox(record),
                "(weaker)" * (record.get("isolation") == "container"),
            ]
        case "cell" if record.get("event") == "start" and record["cell"] is not None:
            words.append(f"cell {record['cell']}")
        case "limit":
            words.append("limit")
    return " ".join(words)


def _sandbox(record: Record) -> list[str]:
    event = str(record.get("event"))
    if event == "arguments":
        return _command(record.get("arguments"))
    words = [_PAST.get(event, f"{event}ed"), _size(record.get("size"))]
    if "after_cell" in record:
        words += [f"to after cell {record['after_cell']}", "automatic" * bool(record.get("automatic"))]
    if event == "rewind":
        words += [f"{record.get('files')} changes", "forced" * bool(record.get("forced"))]
    return [*words, {"fork": "from", "connect": f"process {record.get('pid')}"}.get(event, "")]


def _network(record: Record) -> list[str]:
    host, moved = str(record.get("host")), [record.get("sent"), record.get("received")]
    words = [f"[{host}]" if ":" in host else host]
    words[0] += f":{record.get('port')} {host}{record.get('path', '')}"
    if record.get("verdict") != "denied":
        verbs = {"running": "transfer", "closed": "close"}
        words.append("failed" if record.get("error") else verbs.get(str(record.get("state")), ""))
    return [*words, _size(sum(each for each in moved if isinstance(each, int)) or None)]


def _command(argv: object) -> list[str]:
    words = argv if isinstance(argv, list) else []
    return [shlex.quote(str(word)).replace("'\"'\"'", r"'\''") for word in words]


def _size(count: object) -> str:
    if not isinstance(count, int) or not 0 <= count < 1 << 63:
        return ""
    power = min(len(_UNITS) - 1, max(0, count.bit_length() - 1) // 10)
    value = count / 1024**power
    steps = 10 if value < 10 else 1
    return f"{math.floor(value * steps + 0.5) / steps:.10g} {_UNITS[power]}"
