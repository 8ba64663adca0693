"""Makes a message fit to publish, by keeping only the words that are known to be nobody's own.

Those are the plain words of this package's source, of the system's error messages and of Firecracker's, and
small numbers. A path, a host name, an address or an id is not a plain word, so none can pass.
"""

import builtins
import errno
import getpass
import os
import platform
import re
import sys
import traceback
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

from ...errors import SandboxError
from ...locations import own_state

_GAP = "..."
_MAX_TEXT = 4000  # Characters.
_SHORTEST_VALUE = 4  # Characters. A shorter value of a variable is a flag or a count.
_MAX_FRAMES = 4

_PACKAGE = Path(__file__).parents[2]
_WORD = re.compile(r"[A-Za-z_]+(?:['-][A-Za-z]+)*")
_LONGER_WORD = re.compile(rb"[A-Za-z_]{4,}")  # A program's code has every shorter one by chance.
_PUNCTUATED = re.compile(r"""([(\[`'"]*)(.*?)([)\]`'",.:;]*)""")
_SPACED_FOLDER = re.compile(r"""/[^\s/:]*(?: +[^\s/:]+)+(?<![(\[`'"\0])(?=/)""")
_HARMLESS = re.compile(
    r"\d{1,4}(\.\d{1,3}){0,2}([KMGT]iB|[smh])?|\d{4}-\d\d-\d\d|CVE-\d+-\d+|v\d|="
    r"|/dev/(kvm|fuse)|/(actions|balloon|boot-source|machine-config|snapshot/(create|load)|vm|vsock)"
)


def explain(error: BaseException) -> str:
    """An error's text and, for one that is not meant for users, the places in our code that led to it."""
    if isinstance(error, SandboxError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    ours = [each for each in frames if Path(each.filename).is_relative_to(_PACKAGE)][-_MAX_FRAMES:]
    places = ", ".join(f"{Path(each.filename).stem} {each.name} {each.lineno}" for each in ours)
    return f"{type(error).__name__}: {error} (at {places})"


class PublicText:
    def __init__(self) -> None:
        """A name or a folder may consist of plain words, so those that are known go first."""
        state = own_state(os.environ, jupyter_data_dir())
        names = {platform.node(), platform.node().partition(".")[0], str(state), sys.prefix}
        for find in (getpass.getuser, os.getcwd, Path.home):
            with suppress(OSError, KeyError, RuntimeError, ImportError):
                names.add(str(find()))
        names |= {value for value in os.environ.values() if len(value) >= _SHORTEST_VALUE}
        either = "|".join(map(re.escape, sorted(names - {"", "/"}, key=len, reverse=True)))
        self._private = re.compile(rf"(?<!\w)(?:{either})(?!\w)")
        self._firecracker = state / "runtimes/firecracker/firecracker"

    @cached_property
    def _words(self) -> set[str]:
        texts = [path.read_text(encoding="utf-8") for path in _PACKAGE.rglob("*.py")]
        texts += map(os.strerror, errno.errorcode)
        texts += dir(builtins)
        with suppress(OSError):
            texts += map(bytes.decode, _LONGER_WORD.findall(self._firecracker.read_bytes()))
        return set(_WORD.findall(" ".join(texts).lower()))

    def __call__(self, text: str) -> str:
        text = _SPACED_FOLDER.sub("/\0", self._private.sub("\0", text)[:_MAX_TEXT])
        kept = [self._keep(each) for each in text.split()]
        return " ".join(word for word, _ in groupby(kept))

    def _keep(self, token: str) -> str:
        parts = _PUNCTUATED.fullmatch(token)
        assert parts
        before, word, after = parts.groups()
        if word.lower().removeprefix("--") in self._words or _HARMLESS.fullmatch(word):
            return token
        return before + _GAP + after
