"""The checks that the gate makes before it shows a name or changes it. Paths are relative to the share."""

import os
import re
from contextlib import AbstractContextManager, nullcontext

HIDDEN = "is hidden from the sandbox"
PROTECTED = "is read-only in the sandbox"

_MAX_QUOTED = 200
_SETTING_OF_REASON = {HIDDEN: "hide", PROTECTED: "protect"}
# Each of these rules makes a whole share read-only. No pattern can lift them.
_SHARE_RULES = ("mounts", "project_mode", "scratch")


def quoted(path: str) -> str:
    """Quote a path for a note. Long paths are shortened, and control characters are escaped."""
    text = repr(path if len(path) <= _MAX_QUOTED else "..." + path[-_MAX_QUOTED:])
    # A byte that is not UTF-8 is spelled as `audit show` and `diff` spell it.
    return re.sub(r"(\\\\)|\\udc(?=[89a-f])", lambda found: found[1] or r"\x", text)


class Refusal(Exception):
    """A guard refuses an operation. ``rule`` names the rule; ``reason`` completes "PATH ..." for the user.

    ``setting`` is "hide" or "protect" if that setting can lift the refusal, and otherwise None. The plain
    reasons ``HIDDEN`` and ``PROTECTED`` imply it; a caller that adds words to one of them must pass it.
    """

    def __init__(self, rule: str, reason: str, setting: str | None = None, path: str | None = None) -> None:
        self.path = path  # The name that is hidden or protected, if the operation was on another one.
        self.rule = rule
        self.reason = reason
        self.setting = None if rule in _SHARE_RULES else setting or _SETTING_OF_REASON.get(reason)


class Guard:
    """The base class, which allows everything and guards scratch space. Subclasses raise ``Refusal``.

    The gate calls a method that is named for an operation just before it performs that operation.
    """

    def hiding(self, path: str, is_folder: bool) -> str | None:
        """The rule that makes ``path`` invisible, if any."""
        return None

    def is_protected(self, path: str) -> bool:
        """Whether a rule protects a file at ``path``, or would if this kernel had not made it."""
        return False

    def turn(self) -> AbstractContextManager[None]:
        """Return the lock that the gate holds from a decision until its change is made."""
        return nullcontext()

    def read(self, path: str, inode: tuple[int, int]) -> None:
        """Open a file for reading."""

    def create(self, path: str, kind: int) -> None:
        """Make something that is not a link; ``kind`` is an S_IF constant."""

    def symlink(self, path: str, target: str) -> None:
        """Make a symbolic link."""

    def link(self, old: str, new: str, status: os.stat_result) -> None:
        """Give a file a further name."""

    def set_mode(self, kind: int, mode: int) -> None:
        """Give these permission bits to something, new or old, of an S_IF ``kind``."""

    def remove(self, path: str, status: os.stat_result) -> None:
        """Delete a name."""

    def rename(self, old: str, new: str, status: os.stat_result, replaced: os.stat_result | None) -> None:
        """Move a name, with all that lies beneath it."""

    def alter(self, path: str, status: os.stat_result) -> None:
        """Change a mode or time, or open for writing."""

    def write(self, path: str, status: os.stat_result, offset: int, data: memoryview | None) -> None:
        """Write ``data`` at ``offset``; with None, make that the file's size."""

    def changed(self, path: str, fd: int | None = None) -> None:
        """Called after the last allowed change was made, if it left something at ``path``."""

    def opened(self, path: str, fd: int) -> None:
        """Called after a file was opened for writing. A ``Refusal`` makes the open fail."""

    def closed(self, inode: tuple[int, int]) -> None:
        """Called when the guest can no longer write to a file."""

    def seen(self, inode: tuple[int, int]) -> None:
        """Called before the guest is given a file's attributes."""

    def doubt_open_files(self) -> list[tuple[int, int]]:
        """Return the files that are locked for the guest, which gVisor may be keeping open by itself."""
        return []

    def release_unseen(self) -> None:
        """Unlock those of the doubted files that have not been ``seen`` since."""

    def end_cell(self) -> None:
        """Called when a cell starts or ends."""

    def has_chores(self) -> bool:
        """Whether there is background work to do while the guest is idle."""
        return False

    def do_chores(self) -> None:
        """Do a few milliseconds of that background work."""
