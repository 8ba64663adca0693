"""Changes as a patch that ``git apply`` takes. Anything that is not UTF-8 text is given as binary."""

import base64
import hashlib
import os
import re
import string
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import SandboxError
from .listing import Change, Entry, is_by_product
from .unified import lines_of, unified

MAX_BYTES = 256 * 1024 * 1024  # Of all the files together, before and after. A patch is made in memory.
_MAX_TEXT = 16 * 1024 * 1024  # A larger file is given as binary, as matching its lines takes too long.
_LINE = 52  # Bytes in one line of a binary hunk, whose first letter counts them.
_COUNTS = string.ascii_uppercase + string.ascii_lowercase
_LINK = "120000"
_PLAIN_NAME = re.compile(rb"[!#-\[\]-~]+")
_SHA256 = re.compile(rb"^\s*objectformat\s*=\s*sha256", re.I | re.M)


class _Side(NamedTuple):
    mode: str
    data: bytes


def git_patch(changes: list[Change], project: str) -> str:
    """Git's own files and tools' caches are left out, and so is all that git does not track.

    Paths are from the top of the working tree that holds the project, as `git diff` gives them. With any
    others, `git apply` would pass over the whole patch in silence.
    """
    top = next((each for each in (Path(project), *Path(project).parents) if (each / ".git").exists()), None)
    prefix = "".join(f"{name}/" for name in Path(project).relative_to(top or project).parts)
    algorithm = "sha1"
    with suppress(OSError):
        algorithm = "sha256" if top and _SHA256.search((top / ".git/config").read_bytes()) else algorithm
    by_path = {each.path: each for each in changes if not is_by_product(each.path.lower())}
    parts, room = list[str](), MAX_BYTES
    for change in by_path.values():
        old, new, path = _mode(change.before), _mode(change.after), prefix + change.path
        source, arrival = by_path.get(change.moved_from or ""), by_path.get(change.moved_to or "")
        if _is_move(change, arrival) or not (old or new):
            continue
        if source and _is_move(source, change):
            parts += _header(prefix + source.path, path, _mode(source.before), new)
            parts += "similarity index 100%\n", f"rename from {_quoted(prefix + source.path)}\n"
            parts.append(f"rename to {_quoted(path)}\n")
        elif change.kind == "mode":
            parts += _header(path, path, old, new) if old != new else ()
        else:
            room -= sum(side.size or 0 for side in (change.before, change.after) if side)
            if room < 0:
                raise _impossible(change, f"the patch would hold over {MAX_BYTES >> 20} MiB")
            before, after = _side(change, False), _side(change, True)
            if before and after and (old == _LINK) != (new == _LINK):
                parts += [*_file(path, before, None, algorithm), *_file(path, None, after, algorithm)]
            elif before != after:
                parts += _file(path, before, after, algorithm)
    return "".join(parts)


def _is_move(source: Change, arrival: Change | None) -> bool:
    if not arrival or source.after or arrival.before or arrival.moved_from != source.path:
        return False
    return not (source.outside or arrival.outside)


def _mode(entry: Entry | None) -> str | None:
    if entry and entry.kind == "file":
        return "100755" if entry.mode & 0o100 else "100644"
    return _LINK if entry and entry.kind == "link" else None


def _side(change: Change, is_after: bool) -> _Side | None:
    entry = change.after if is_after else change.before
    if not entry or not (mode := _mode(entry)):
        return None
    if entry.target:
        return _Side(mode, os.fsencode(entry.target))
    if change._read is None:
        why = "it was also changed from outside" if change.outside else "it may be a name of a hidden file"
        raise _impossible(change, why)
    try:
        return _Side(mode, change._read(is_after))
    except (ValueError, OSError) as error:
        raise _impossible(change, str(error)) from None


def _impossible(change: Change, why: str) -> SandboxError:
    return SandboxError(f"{change.path!r} cannot be in a patch: {why}. Name the other paths to leave it out.")


def _quoted(path: str) -> str:
    if _PLAIN_NAME.fullmatch(name := os.fsencode(path)):
        return path
    is_plain = (byte == 32 or _PLAIN_NAME.fullmatch(bytes([byte])) for byte in name)
    return '"' + "".join(chr(b) if ok else f"\\{b:03o}" for b, ok in zip(name, is_plain, strict=True)) + '"'


def _header(old_path: str, new_path: str, old: str | None, new: str | None) -> Iterator[str]:
    yield f"diff --git {_quoted('a/' + old_path)} {_quoted('b/' + new_path)}\n"
    if not old:
        yield f"new file mode {new}\n"
    elif not new:
        yield f"deleted file mode {old}\n"
    elif old != new:
        yield f"old mode {old}\nnew mode {new}\n"


def _file(path: str, before: _Side | None, after: _Side | None, algorithm: str) -> Iterator[str]:
    (old_mode, old), (new_mode, new) = before or (None, b""), after or (None, b"")
    yield from _header(path, path, old_mode, new_mode)
    ids = f"{_object_id(before, algorithm)}..{_object_id(after, algorithm)}"
    yield f"index {ids} {old_mode}\n" if old_mode == new_mode else f"index {ids}\n"
    if old == new:
        return
    if (old_text := _text(old)) is None or (new_text := _text(new)) is None:
        yield from ("GIT binary patch\n", *_literal(new), *_literal(old))
        return
    yield f"--- {_quoted('a/' + path) if before else '/dev/null'}\n"
    yield f"+++ {_quoted('b/' + path) if after else '/dev/null'}\n"
    yield unified(lines_of(old_text), lines_of(new_text), whole=True)


def _object_id(side: _Side | None, algorithm: str) -> str:
    found = hashlib.new(algorithm, usedforsecurity=False)
    if side is None:
        return "0" * 2 * found.digest_size
    found.update(b"blob %d\0" % len(side.data))
    found.update(side.data)
    return found.hexdigest()


def _text(data: bytes) -> str | None:
    try:
        return None if b"\0" in data or len(data) > _MAX_TEXT else data.decode()
    except UnicodeDecodeError:
        return None


def _literal(data: bytes) -> Iterator[str]:
    yield f"literal {len(data)}\n"
    packed = zlib.compress(data)
    for start in range(0, len(packed), _LINE):
        line = packed[start : start + _LINE]
        yield f"{_COUNTS[len(line) - 1]}{base64.b85encode(line, pad=True).decode()}\n"
    yield "\n"
