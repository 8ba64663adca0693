"""The routes that read audit logs: of running kernels, ended ones and other programs' alike."""

import math
import threading
from collections import deque
from dataclasses import asdict
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from tornado.iostream import StreamClosedError

from .. import audit
from ..audit import Filter, LogReader
from ..client.settings import ceilings
from ..client.state import state_home
from . import offers, renames
from .outline import PAGE, Outline, is_hidden, is_row
from .route import ID, Answer, Count, Ordinal, Refusal, Route, Routes, in_thread
from .search import Words

_MAX_LOGS = 500  # The newest are listed.
_STRIDE = 20_000  # Records read for one answer. The client asks again for more.
_KEPT_OUTLINES = 16
_ROW_ROOM = 2_000  # Characters of one record in a page of rows,
_RECORD_ROOM = 200_000  # and of one that is asked for by itself.


def reader_for(kernel_id: str) -> LogReader:
    path = audit.log_path(state_home(), kernel_id)
    if not path.exists():
        raise Refusal(404, "This kernel has no audit log here.")
    return LogReader(path)


class Search(Struct):
    after: Count = 0
    type: Literal[audit.TYPES] | None = None  # type: ignore[valid-type]
    verdict: Literal["allowed", "denied"] | None = None
    text: Annotated[str, Meta(max_length=500)] = ""

    def where(self, cell: int | None = None) -> Filter:
        return Words((self.type,) if self.type else (), cell, self.verdict, self.text)


class _Follower:
    """Keeps one outline up with its log, so that a poll costs only the new records."""

    def __init__(self, path: Path, where: Filter) -> None:
        self._path, self._where = path, where
        self._outline = Outline(where)
        self._lock = threading.Lock()

    def since(self, seq: int) -> Answer:
        with self._lock:
            reader, outline = LogReader(self._path), self._outline
            if outline.seq and [each.get("hash") for each in reader.after(outline.seq - 1, 1)] != [
                outline.head
            ]:
                outline = self._outline = Outline(self._where)  # The log was cut, or replaced.
            before, read = outline.seq, 0
            for record in islice(reader.records(before), _STRIDE):
                outline.add(record)
                read += 1
            more = read == _STRIDE and outline.seq > before
            return {
                "groups": outline.since(seq),
                "seq": outline.seq,
                "more": more,
                "can_redo": outline.can_redo,
                "rewound": outline.rewinds.last,
                "lost": outline.rewinds.loss,
            }


_follower = lru_cache(_KEPT_OUTLINES)(_Follower)


def _clipped(record: audit.Record, room: int) -> dict[str, Any]:
    """A record with its texts and lists cut short. It then has ``clipped``."""
    cut = False

    def clip(value: Any, depth: int = 0) -> Any:
        nonlocal cut, room
        if isinstance(value, str):
            kept = value[: max(room // 2, 80)]
            room, cut = room - len(kept), cut or len(kept) < len(value)
            return kept
        if isinstance(value, list | dict):
            entries: dict[Any, Any] = {}
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                if depth > 4 or (room <= 0 and len(entries) >= (30 if depth == 0 else 0)):
                    cut = True
                    break
                room -= 8
                entries[clip(key)] = clip(each, depth + 1)
            return entries if isinstance(value, dict) else list(entries.values())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    fields: dict[str, Any] = clip(record)
    return fields | {"clipped": True} if cut else fields


def _row(record: audit.Record, rule: str | None) -> dict[str, Any]:
    row = _clipped(record, _ROW_ROOM)
    row.pop("allow_rule", None)  # A log that was tampered with offers nothing of its own.
    return row | {"allow_rule": rule} if rule else row


class Logs(Route):
    async def look(self, *path: str) -> Answer:
        return await in_thread(self._list)

    def _list(self) -> Answer:
        reached = (each for each in audit.summaries(state_home()) if self.reaches(each["id"]))
        logs = list(reversed(deque(reached, _MAX_LOGS + 1)))
        contents = self.settings["contents_manager"]  # A gateway has none.
        root = Path(contents.root_dir) if contents else None
        for log in logs:
            log |= renames.whereabouts(log["notebook"], str(log["started"]), root)
        return {"logs": logs[:_MAX_LOGS], "more": len(logs) > _MAX_LOGS}


class Groups(Route):
    async def look(self, *path: str) -> Answer:
        search = self.query(Search)
        return await in_thread(
            lambda: _follower(reader_for(path[0]).path, search.where()).since(search.after)
        )


class Rows(Route):
    class Query(Search):
        cell: Ordinal | None = None
        limit: Annotated[int, Meta(ge=1, le=PAGE)] = PAGE

    async def look(self, *path: str) -> Answer:
        query = self.query(self.Query)

        def read() -> Answer:
            where = query.where(query.cell)
            records = reader_for(path[0]).records(query.after, where)
            rows = (each for each in records if is_row(each) and not is_hidden(each, where))
            page = list(islice(rows, query.limit))
            bounds = ceilings() if any(map(offers.is_unlisted, page)) else {}
            return {"rows": [_row(each, offers.rule_for(each, bounds)) for each in page]}

        return await in_thread(read)


class OneRecord(Route):
    async def look(self, *path: str) -> Answer:
        kernel_id, seq = path[0], int(path[1])
        found = await in_thread(lambda: reader_for(kernel_id).after(seq - 1, 1))
        if not found or found[0]["seq"] != seq:
            raise Refusal(404, f"The log has no record {seq}.")
        return await in_thread(_clipped, found[0], _RECORD_ROOM)


class Verify(Route):
    async def look(self, *path: str) -> Answer:
        try:
            return asdict(await in_thread(lambda: audit.verify(state_home(), path[0])))
        except audit.AuditError as error:
            raise Refusal(404, str(error)) from None


class Export(Route):
    async def look(self, *path: str) -> None:
        (kernel_id,) = path
        await in_thread(reader_for, kernel_id)
        _, blocks = await in_thread(lambda: audit.export(state_home(), kernel_id))
        self.set_header("Content-Type", "application/jsonl")
        self.set_attachment_header(f"audit-{kernel_id}.jsonl")
        try:
            while block := await in_thread(lambda: next(blocks, None)):
                self.write(block)
                await self.flush()
        except StreamClosedError:
            return
        self.finish(set_content_type="application/jsonl")


ROUTES: Routes = [
    ("logs", Logs),
    (f"logs/{ID}/groups", Groups),
    (f"logs/{ID}/rows", Rows),
    (f"logs/{ID}/records/([1-9][0-9]{{0,14}})", OneRecord),
    (f"logs/{ID}/verify", Verify),
    (f"logs/{ID}/export", Export),
]
