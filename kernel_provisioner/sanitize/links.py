"""Links to the project's files, as ``FileLink`` writes them. JupyterLab opens one at a click."""

import posixpath
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

# A scheme, another host, half a character, or one that a browser would drop or read as a slash.
_NOT_A_PATH = re.compile(r"^[^/]*:|^//|[\x00-\x1f\x7f\\\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Place:
    """Where the notebook is. Both paths are absolute."""

    project: str
    folder: str


def file_link(url: str, place: Place | None) -> str | None:
    """The address of the file that ``url`` names, relative to the notebook, if that is in the project."""
    path = unquote(url)
    if place is None or not path or _NOT_A_PATH.search(path):
        return None
    target = posixpath.normpath(posixpath.join(place.folder, path))
    if posixpath.commonpath([place.project, target]) != place.project:
        return None
    # Every character with a meaning in a URL is quoted. JupyterLab decodes the path once.
    return quote(posixpath.relpath(target, place.folder))
