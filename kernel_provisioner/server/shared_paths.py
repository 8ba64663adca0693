"""Finds a client's path in a gateway's project, where the two machines share that folder."""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

_WSL_SHARE = re.compile(r"\\\\wsl(\$|\.localhost)\\.*", re.IGNORECASE)


def linux_spelling(path: str) -> str:
    """A Windows path as WSL has it. Lima shares a folder at its own path, so any other stays as it is."""
    windows = PureWindowsPath(path)
    if path.startswith("/") or not windows.is_absolute():
        return path
    if _WSL_SHARE.fullmatch(windows.drive):
        return "/" + "/".join(windows.parts[1:])
    if re.fullmatch("[A-Za-z]:", windows.drive):
        return "/".join(["/mnt", windows.drive[0].lower(), *windows.parts[1:]])
    return path


def in_project(project: Path, clients_path: str) -> str | None:
    """That path beneath ``project``, or None. macOS and Windows may spell the project's name otherwise."""
    if not (spelling := linux_spelling(clients_path)).startswith("/") or "\0" in spelling:
        return None
    path = Path(os.path.realpath(spelling))
    if path.is_relative_to(project):
        return spelling  # Its links stay, because a link has a mark of its own.
    for folder in (path, *path.parents):
        with suppress(OSError):
            if folder.samefile(project):
                return str(project / path.relative_to(folder))
    return None
