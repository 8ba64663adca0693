"""Chooses the settings of the system's programs that the ``host`` image gets a copy of.

A file enters in one of two ways, and only if everybody may read it. Either its checksum is the one that its
package recorded, so that it is public. Or the recipe names it, and then its credentials are taken out.
"""

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from .credentials import screened

_MAX_FILE = 4 << 20  # LibreOffice's main table has 2 MiB.
_MAX_SHIPPED = 16 << 20  # Of all files that enter by their checksum. Each start decodes the image.
# Where dpkg and its helper ucf record the files that they have put in /etc. ucf also records files that were
# generated on this machine, with a database's password for one, so it vouches only for a few programs.
_RECORDS = {
    "/var/lib/dpkg/status": re.compile(r"(?m)^ (?P<path>/etc/\S+) (?P<sum>[0-9a-f]{32})$"),
    "/var/lib/ucf/hashfile": re.compile(
        r"(?m)^(?P<sum>[0-9a-f]{32}) +(?P<path>/etc/(?:libreoffice|R|texmf)/\S+)$"
    ),
}
_CHOICES = re.compile(r"\{([^{}]*)\}")


@dataclass
class Settings:
    files: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    watched: list[str] = field(default_factory=list)  # A change to one of these may change the rest.


def spellings(pattern: str) -> list[str]:
    """Expand each ``{a,b}``, as a shell does."""
    if not (found := _CHOICES.search(pattern)):
        return [pattern]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [each for choice in found[1].split(",") for each in spellings(before + choice + after)]


def matches(pattern: str, root: str = "") -> list[str]:
    """The paths that match, beneath ``root`` and without it."""
    found = (path for each in spellings(pattern) for path in sorted(glob.glob(glob.escape(root) + each)))
    return [path.removeprefix(root) for path in found]


def collect(named: Iterable[str], skipped: Sequence[str], without: Iterable[str], root: str = "") -> Settings:
    """``skipped`` are patterns beneath /etc, and ``without`` are folders that the guest has anyway."""
    settings, size = Settings(), 0
    present = tuple(f"{folder}/" for folder in without)

    def is_wanted(path: str) -> bool:
        folder = os.path.dirname(path)  # A link on the way could lead anywhere.
        return not f"{path}/".startswith(present) and os.path.realpath(root + folder) == root + folder

    for path, checksum in _shipped(root):
        inner = path.removeprefix("/etc/")
        if any(fnmatchcase(inner, each) or fnmatchcase(inner, f"{each}/*") for each in skipped):
            continue
        data = _read_public(root + path) if is_wanted(path) else None
        if data is None or hashlib.md5(data, usedforsecurity=False).hexdigest() != checksum:
            continue
        if (size := size + len(data)) <= _MAX_SHIPPED:
            settings.files[path] = data

    for pattern in named:
        settings.watched += [root + each for each in spellings(pattern) if "*" not in each]
        for path in filter(is_wanted, matches(pattern, root)):
            # /etc itself changes too often, as with each new resolv.conf.
            settings.watched += [root + each for each in (path, os.path.dirname(path)) if each != "/etc"]
            if os.path.islink(root + path):  # It leads only to what the guest has for another reason.
                settings.links[path] = os.readlink(root + path)
            elif path not in settings.files:
                data = _read_public(root + path)
                if data is not None and (kept := screened(path, data)) is not None:
                    settings.files[path] = kept
    return settings


def _shipped(root: str) -> Iterator[tuple[str, str]]:
    for record, row in _RECORDS.items():
        with suppress(OSError):
            text = Path(root + record).read_text(errors="replace")
            yield from sorted((found["path"], found["sum"]) for found in row.finditer(text))


def _read_public(path: str) -> bytes | None:
    with suppress(OSError):
        status = os.lstat(path)
        is_public = status.st_mode & stat.S_IROTH and os.stat(os.path.dirname(path)).st_mode & stat.S_IXOTH
        if stat.S_ISREG(status.st_mode) and is_public and status.st_size <= _MAX_FILE:
            return Path(path).read_bytes()
    return None
