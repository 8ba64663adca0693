"""The API's classes on macOS and Windows. A program can import them there, and each refuses to be used."""

from typing import NoReturn

from ..errors import needs_linux


class _NeedsLinux:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise needs_linux()


class _Sandboxes(_NeedsLinux):
    @classmethod
    def connect(cls, *args: object, **kwargs: object) -> NoReturn:
        raise needs_linux()

    list = connect


class Sandbox(_Sandboxes):
    """A sandboxed Python kernel. It needs Linux."""


class AsyncSandbox(_Sandboxes):
    """A sandboxed Python kernel, for asyncio. It needs Linux."""


class Process(_NeedsLinux):
    """A background process in a sandbox. It needs Linux."""


class AsyncProcess(_NeedsLinux):
    """A background process in a sandbox, for asyncio. It needs Linux."""


class ProcessOutput(str):
    """What a background process wrote."""
