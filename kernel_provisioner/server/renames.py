"""Follows the files that this server renames, so that a log is listed under its notebook's present name."""

import os
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

_REMEMBERED = 1000
# When, from what and to what. The time is written as a record's is, so that the two compare as text.
_renames: deque[tuple[str, Path, Path]] = deque(maxlen=_REMEMBERED)


def listen(contents_manager: Any) -> None:
    async def heard(logger: Any, schema_id: str, data: dict[str, Any]) -> None:
        if data.get("action") == "rename":
            old, new = (
                Path(contents_manager.root_dir, data[key].strip("/")) for key in ("source_path", "path")
            )
            _renames.append((datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), old, new))

    contents_manager.event_logger.add_listener(schema_id=contents_manager.event_schema_id, listener=heard)


def whereabouts(notebook: object, since: str, root: Path | None) -> dict[str, object]:
    """A log's ``notebook`` now, and its ``contents_path`` if the server has that file beneath ``root``."""
    if not isinstance(notebook, str):
        return {"notebook": notebook, "contents_path": None}
    path = Path(notebook := _present_name(notebook, since))
    served = root and path.is_relative_to(root) and os.path.isfile(path) and path.relative_to(root)
    return {"notebook": notebook, "contents_path": served.as_posix() if served else None}


def _present_name(notebook: str, since: str) -> str:
    """The name now of the notebook that had this name at the time ``since``."""
    path = Path(notebook)
    for when, old, new in list(_renames):
        if when >= since and path.is_relative_to(old):
            path = new / path.relative_to(old)
    return notebook if path == Path(notebook) else str(path)
