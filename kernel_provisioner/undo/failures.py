"""Why a change could not be kept."""

from ..errors import SandboxError


class CannotKeep(SandboxError):
    """The data that a change would destroy cannot be kept, so undo could not take the change back."""


class StoreFull(CannotKeep):
    """The cause is ``undo_max_size``."""


class OriginalLost(CannotKeep):
    """The names are recorded, and only a file's contents are missing."""


def reason_of(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


def is_over_limit(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, StoreFull) or is_over_limit(error.__cause__))
