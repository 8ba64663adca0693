"""Reads our copies of the libraries that pages name by URL. They are installed with the extension."""

import functools
import site
import sys
from contextlib import suppress
from pathlib import Path

_FOLDER = "share/jupyter/labextensions/jupyter-sandbox/static/outputs/pages"


@functools.cache
def read_library(name: str) -> str | None:
    """``name`` is one of the sanitiser's own, and never the guest's."""
    for prefix in (sys.prefix, site.getuserbase(), "/usr/local"):
        with suppress(OSError):
            return Path(prefix, _FOLDER, name).read_text(encoding="utf-8")
    return None
