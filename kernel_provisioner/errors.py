"""The errors that reach a user."""


class SandboxError(Exception):
    """A failure whose text says what went wrong and what to do. It is shown without a traceback."""


class GuestFault(SandboxError):
    """The guest broke a protocol or one of its stated limits. It ends that one sandbox."""
