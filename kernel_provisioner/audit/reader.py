"""Paging through a log or an export, of any size. Reading does not verify."""

import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO

from .record import COMMON_KEYS, MAX_LINE, AuditError, Record, parse, seq_of
from .seal import Seal
from .store import is_live, last_written, log_path, read_seal

PAGE = 200
_BLOCK = 64 << 10
_FOLLOW_POLL = 0.1
#: Seconds to keep following a log that has no writer, as it has none during a restart.
_RESTART_GAP = 5.0


@dataclass(frozen=True)
class Filter:
    """Which records are wanted. Each condition that is set must hold."""

    types: tuple[str, ...] = ()
    cell: int | None = None
    verdict: str | None = None
    #: Found in any of the record's own fields, in any letter case.
    text: str = ""

    def matches(self, record: Record) -> bool:
        return (
            (not self.types or record["type"] in self.types)
            and (self.cell is None or record["cell"] == self.cell)
            and (self.verdict is None or record.get("verdict") == self.verdict)
            and (not self.text or self.text.lower() in searchable(record).lower())
        )

    def marks(self) -> list[bytes]:
        """Lower-case byte strings that every matching line contains. Searching is cheaper than parsing."""
        marks = [f'"cell":{self.cell},'] if self.cell is not None else []
        marks += [f'"type":"{self.types[0]}"'] if len(self.types) == 1 else []
        marks += [f'"verdict":"{self.verdict}"'] if self.verdict else []
        marks += [word for word in self.text.split() if json.dumps(word)[1:-1] == word]
        return [mark.lower().encode() for mark in marks]


def searchable(record: Record) -> str:
    values = (value for key, value in record.items() if key not in COMMON_KEYS)
    return "\n".join(" ".join(map(_text, v)) if isinstance(v, list) else _text(v) for v in values)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


EVERYTHING = Filter()


class LogReader:
    """Finds a sequence number by bisecting the file, so a page costs the same anywhere in a log.

    With a filter, the cost of a page grows with the number of records that are skipped to fill it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        #: How many of the lines parsed so far were not records, and so were left out.
        self.damaged = 0

    def after(self, seq: int = 0, limit: int = PAGE, where: Filter = EVERYTHING) -> list[Record]:
        """The first ``limit`` records that follow ``seq``."""
        return list(islice(self.records(seq, where), limit))

    def before(self, seq: int | None = None, limit: int = PAGE, where: Filter = EVERYTHING) -> list[Record]:
        """The last ``limit`` records that precede ``seq``, or the end of the log; oldest first."""
        return list(islice(self.backwards(seq, where), limit))[::-1]

    def records(self, after: int = 0, where: Filter = EVERYTHING, follow: bool = False) -> Iterator[Record]:
        """Every record that follows ``after``. With ``follow``, also those to come, until the kernel ends."""
        with self._open() as file:
            file.seek(_offset_after(file, after))
            found = self._select(self._followed(file) if follow else _lines(file), where)
            yield from dropwhile(lambda record: 0 < record["seq"] <= after, found)

    def backwards(self, before: int | None = None, where: Filter = EVERYTHING) -> Iterator[Record]:
        """Every record that precedes ``before``, newest first."""
        with self._open() as file:
            end = file.seek(0, os.SEEK_END) if before is None else _offset_after(file, before - 1)
            yield from self._select(_lines_backwards(file, end), where)

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb", buffering=_BLOCK)
        except OSError as error:
            raise AuditError(f"The audit log {self.path} cannot be read: {error.strerror}.") from error

    def _select(self, lines: Iterator[bytes], where: Filter) -> Iterator[Record]:
        marks = where.marks()
        for line in lines:
            if marks and not all(map(line.lower().__contains__, marks)):
                continue
            if (record := parse(line)) is None:
                self.damaged += 1
            elif where.matches(record):
                yield record

    def _followed(self, file: BinaryIO) -> Iterator[bytes]:
        give_up = 0.0
        while True:
            if is_live(self.path):
                give_up = time.monotonic() + _RESTART_GAP
            ended = time.monotonic() > give_up
            # Recovery overwrites a torn line, so seek away and back to discard the read buffer.
            position = file.tell()
            file.seek(0, os.SEEK_END)
            file.seek(position)
            yield from _lines(file)
            if ended:
                return
            time.sleep(_FOLLOW_POLL)


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield the lines from the file's position on, and leave it at the start of an unfinished last line."""
    while (line := file.readline(MAX_LINE)).endswith(b"\n") or len(line) == MAX_LINE:
        yield line
    file.seek(-len(line), os.SEEK_CUR)


def _lines_backwards(file: BinaryIO, end: int) -> Iterator[bytes]:
    """The whole lines before the offset ``end``, last first."""
    carried = b""  # The end of a line that starts further back.
    while end:
        start = max(0, end - max(_BLOCK, len(carried)))
        file.seek(start)
        *whole, _torn = (file.read(end - start) + carried).split(b"\n")
        carried = whole.pop(0) + b"\n" if whole and start else b""
        if len(carried) > MAX_LINE:
            carried = b"\n"  # No record is this long, and what is left of it will not parse.
        yield from (line + b"\n" for line in reversed(whole))
        end = start


def _offset_after(file: BinaryIO, seq: int) -> int:
    """Where the first record that follows ``seq`` starts, or else where the last whole line ends."""
    low, high = 0, file.seek(0, os.SEEK_END)  # `low` is always the start of a line.
    while seq > 0 and low < high:
        middle = (low + high) // 2
        file.seek(max(low, middle - 1))
        if middle > low:
            file.readline(MAX_LINE)
        found = next((number for number in map(seq_of, _lines(file)) if number is not None), None)
        if found is not None and found <= seq:
            low = file.tell()
        else:
            high = middle
    return low


def summaries(state: Path) -> Iterator[dict[str, Any]]:
    """Yield a summary of each log, oldest first. Only its first and last records and its seal are read."""
    for kernel_id in last_written(state):
        path = log_path(state, kernel_id)
        seal = Seal.unchecked(read_seal(path))
        try:
            reader, size = LogReader(path), path.stat().st_size
            first, last = next(reader.records(), {}), next(reader.backwards(), {})
        except (FileNotFoundError, AuditError):
            first, last, size, seal = {}, {}, 0, None
        ended = "damaged" if seal is None or size < seal.size else "closed" if seal.closed else "crashed"
        yield {
            "id": kernel_id,
            "path": str(path),
            "state": "live" if is_live(path) else ended,
            "started": first.get("time"),
            "updated": last.get("time"),
            "records": last.get("seq", 0),
            "cells": max(seal.cells if seal else 0, last.get("cell") or 0),
            "size": size,
            **{key: first.get(key) for key in ("isolation", "project", "notebook")},
        }
