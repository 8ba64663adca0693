"""Checks of a call's arguments. Each error names the argument."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ..policy import PolicyError, values

T = TypeVar("T")

PathName = str | os.PathLike[str]
Duration = float | str | None
Size = int | str
Command = str | Sequence[PathName]
Variables = Mapping[str, str] | None


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}.")
    if "\0" in value:
        raise ValueError(f"{name} cannot hold a null character.")
    return value


def path(value: object, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {type(value).__name__}.")
    return text(os.fspath(value), name)


def data(value: object, name: str) -> bytes:
    if isinstance(value, str):
        return value.encode()
    try:
        return value if isinstance(value, bytes) else bytes(memoryview(value))  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be bytes or a str, not {type(value).__name__}.") from None


def command(value: object) -> str | list[str]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise TypeError(f"command must be a str or a list of them, not {type(value).__name__}.")
    if not value:
        raise ValueError("command is an empty list.")
    return [path(each, "Each part of command") for each in value]


def variables(value: object, name: str) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must map names to values, and is a {type(value).__name__}.")
    for key, each in value.items():
        if not text(key, f"Each name in {name}") or "=" in key:
            raise ValueError(f"{name}: {key!r} cannot be the name of a variable.")
        text(each, f"{name}[{key!r}]")
    return dict(value)


def seconds(value: object, name: str) -> float:
    """A time to wait, which may be 0."""
    return 0.0 if value == 0 else _parsed(values.duration, value, name)


def size(value: object, name: str, least: int = 0) -> int:
    return _parsed(lambda each: values.size(each, least), value, name)


def _parsed(parse: Callable[[object], T], value: object, name: str) -> T:
    try:
        return parse(value)
    except PolicyError as error:
        raise PolicyError(f"{name}: {error}") from None
