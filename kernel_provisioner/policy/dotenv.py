"""Reads a ``.env`` file as python-dotenv does, except that it takes nothing from the host's variables.

A project's file may have come with a clone, and ``KEY=${AWS_SECRET_ACCESS_KEY}`` must not fetch that secret.
No error repeats any of the file's text.
"""

import codecs
import io
import re
from collections.abc import Iterator

MAX_SIZE = 1 << 18
_MAX_VALUE = 1 << 14  # References could otherwise double a value on each line.
_REFERENCE = re.compile(r"\$\{([^}:$]*)(?::-([^}$]*))?\}")


class Unreadable(Exception):
    """Its text says why, and what to do."""


def value_of(key: str, data: bytes) -> str:
    """The last value that the file gives ``key``, or nothing."""
    found: str | Unreadable = ""
    for name, value in _entries(data):
        if name == key:
            found = value
    if isinstance(found, Unreadable):
        raise found
    return found


def keys(data: bytes) -> list[str]:
    """The keys that have a value. Only names in capitals count: a stray line of a pasted key is not one."""
    try:
        entries = dict(_entries(data))
    except Unreadable:
        return []
    named = (name for name in entries if re.fullmatch(r"[A-Z][A-Z0-9_]{1,63}", name))
    return [name for name in named if isinstance(value := entries[name], str) and value.strip("=")]


def _entries(data: bytes) -> Iterator[tuple[str, str | Unreadable]]:
    from dotenv.parser import parse_stream  # Imported on first use: few kernel starts need it.

    if len(data) > MAX_SIZE:
        raise Unreadable(f"it is larger than {MAX_SIZE >> 10} KiB. Move the key to a smaller file")
    # Windows PowerShell saves UTF-16. A comment in another encoding does not spoil the other lines.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "replace")
    known: dict[str, str | Unreadable] = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        written = binding.original.string
        line = binding.original.line + written[: len(written) - len(written.lstrip())].count("\n")
        name = binding.key
        if binding.error or (name and name.endswith(":")):
            if not (start := re.match(r"\s*(?:export\s+|set\s+)?(\w+)", written)):
                continue
            name = start[1]
            known[name] = Unreadable(
                f"line {line} is not of the form KEY=value. Check its quotes and its '='"
            )
        elif name:
            known[name] = _expanded(binding.value or "", known, line)
        else:
            continue
        yield name, known[name]


def _expanded(value: str, known: dict[str, str | Unreadable], line: int) -> str | Unreadable:
    pieces, position, size = [], 0, len(value)
    for reference in _REFERENCE.finditer(value):
        named = known.get(reference[1], reference[2])
        if not isinstance(named, str):
            return named or Unreadable(
                f"line {line} refers to a variable that no earlier line sets. Write the value itself there"
            )
        if (size := size + len(named)) > _MAX_VALUE:
            return Unreadable(f"the value on line {line} is too long. Shorten it")
        pieces += [value[position : reference.start()], named]
        position = reference.end()
    whole = "".join([*pieces, value[position:]])
    return Unreadable(f"line {line} is not UTF-8. Save the file as UTF-8") if "\ufffd" in whole else whole
