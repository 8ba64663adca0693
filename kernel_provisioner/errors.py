"""The errors that reach a user."""

import sys
from enum import StrEnum


class Code(StrEnum):
    """The kind of a failure. Programs branch on this, and never on an error's text."""

    FAILED = "failed"
    GONE = "gone"  # The other process has ended.
    TIMEOUT = "timeout"  # The other process did not answer in time.
    PROTOCOL = "protocol"  # A message was not understood, probably because the versions differ.
    NOT_FOUND = "not_found"
    REFUSED = "refused"  # A setting, a ceiling or a quota does not allow it.
    NEEDS_FORCE = "needs_force"  # It could not be taken back, so it is done only if forced.


class SandboxError(Exception):
    """A failure whose text says what went wrong and what to do. It is shown without a traceback."""

    code = Code.FAILED

    def __init__(self, *args: object, code: Code | None = None) -> None:
        super().__init__(*args)
        if code:
            self.code = code


class GuestFault(SandboxError):
    """The guest broke a protocol or one of its stated limits. It ends that one sandbox."""


def this_system() -> str:
    return {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)


def needs_linux() -> SandboxError:
    """The one answer that macOS and Windows get from everything that would start or control a sandbox."""
    return SandboxError(
        f"Sandboxes need Linux, and this is {this_system()}. Use them through a Kernel Gateway in a Linux "
        "machine (WSL 2, Lima or a server), and run commands and programs that control them there. "
        "`jupyter sandbox setup` prints the steps.",
        code=Code.REFUSED,
    )


def require_linux() -> None:
    if sys.platform != "linux":
        raise needs_linux()
