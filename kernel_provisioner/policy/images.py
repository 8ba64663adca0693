"""The ``image`` setting. Its spelling alone says whether it is a path, so no file can pose as a name."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from . import places, values
from .values import PolicyError

RECIPES = ("@minimal", "@data-science", "@cuda")  # Each is a folder in snapshots/.

_FILE = re.compile(
    r"[/.~].*|[^:@]*(\.tar(\.(gz|zst|xz))?|\.tgz|\.dockerfile|/|(Docker|Container)file(\.[^/]*)?)"
)
_NAME = re.compile(
    r"([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*"
    r"(:[A-Za-z0-9_][A-Za-z0-9_.-]*)?(@sha256:[0-9a-f]{64})?"
)


def parse(value: object) -> str:
    text = values.text(value)
    if text.lower() in ("host", *RECIPES):
        return text.lower()
    if isinstance(value, os.PathLike) and not _FILE.fullmatch(text):
        return f"./{text}"
    if not (_FILE.fullmatch(text) or _NAME.fullmatch(text := text.removeprefix("docker://"))):
        raise PolicyError(
            f"{values.quoted(text)} is not an image. Write host, a name such as python:3.13-slim, a path "
            f"such as ./Dockerfile or ./saved.tar, or one of {', '.join(RECIPES)}."
        )
    return text


def anchored(image: str, base: Path, home: Path) -> str:
    """A path becomes absolute, and a folder stands for its Dockerfile. Links stay, to be protected too."""
    if not _FILE.fullmatch(image):
        return image
    path = os.path.abspath(places.expanded(image, base, home))
    return os.path.join(path, "Dockerfile") if os.path.isdir(path) else path


def files(image: str) -> list[Path]:
    """Those that a start reads and acts on, and so no sandbox may write."""
    return [Path(image), Path(image).with_name(".dockerignore")] if os.path.isabs(image) else []


def check_allowed(image: str, ceiling: Iterable[str], where: str) -> None:
    """There is no nearest image to fall back on, so one beyond the ceiling is refused."""
    if image != "host" and not any(fnmatchcase(image, pattern) for pattern in ceiling):
        raise PolicyError(
            f"image: {values.quoted(image)} goes beyond the administrator's ceiling in {where} "
            f"({', '.join(ceiling) or 'host'}). Choose one of those, or ask for it to be added."
        )
