"""The errors that reach a user."""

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
