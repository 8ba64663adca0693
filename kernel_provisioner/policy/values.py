"""Reading one value as people write it, and writing it back so that it reads the same."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from ..errors import SandboxError

KiB, MiB, GiB, TiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
MINUTE, HOUR, DAY = 60.0, 3600.0, 86400.0

# Larger values overflow timers and cgroup files. Whoever means "no limit" writes "off".
MAX_DURATION = 36500 * DAY
MAX_SIZE = 1024 * TiB
MAX_COUNT = 1_000_000

_OFF = ("off", "none", "unlimited")
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([a-z]*)\s*")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", MINUTE),
        ("h hr hrs hour hours", HOUR),
        ("d day days", DAY),
        ("w week weeks", 7 * DAY),
    )
    for spelling in spellings.split()
}
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


class PolicyError(SandboxError):
    """A setting is unknown, has a bad value, or asks for more than its layer may."""


def quoted(value: object) -> str:
    """A value for a message: short, and with control characters escaped, as it may come from a clone."""
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # A number of thousands of digits, or tables nested as deep.
        return "the value"
    return text if len(text) <= 100 else text[:97] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or "" if none is near."""
    nearest = get_close_matches(word[:100], list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def is_off(value: object) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() in _OFF)


def _amount(value: object, units: Mapping[str, float], example: str) -> float:
    """A number, or numbers with units to add up ("1h 30m")."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value.strip().lower() if isinstance(value, str) else ""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    total, position = 0.0, 0
    while (part := _AMOUNT.match(text, position)) and part[2] in units:
        total, position = total + float(part[1]) * units[part[2]], part.end()
    if text and position == len(text):
        return total
    hint = suggestion(part[2], units) if part and part[2] else ""
    raise PolicyError(f"{quoted(value)} is not understood. Write {example}.{hint}")


def _in_range(value: object, number: float, least: float, most: float, span: str) -> None:
    if not least <= number <= most:  # Also false for NaN.
        raise PolicyError(f"{quoted(value)} is out of range. It must be {span}.")


def duration(value: object) -> float:
    seconds = _amount(value, _SECONDS, 'a number of seconds, or a duration such as "90s", "20m" or "1.5h"')
    _in_range(value, seconds, 0.001, MAX_DURATION, "more than zero and at most 100 years")
    return float(seconds)


def size(value: object, least: int = 1) -> int:
    count = _amount(value, _BYTES, 'a size such as "512MiB" or "2G"')
    span = f"from {show_size(least)} to {show_size(MAX_SIZE)}; a number with no unit counts bytes"
    _in_range(value, count, least, MAX_SIZE, span)
    return round(count)


def number(value: object, least: float) -> float:
    amount = _amount(value, {}, "a number")
    _in_range(value, amount, least, MAX_COUNT, f"from {least:g} to {MAX_COUNT}")
    return float(amount)


def count(value: object, least: int, most: int = MAX_COUNT) -> int:
    amount = _amount(value, {}, "a whole number")
    _in_range(value, amount, least, most, f"from {least} to {most}")
    if amount != int(amount):
        raise PolicyError(f"{quoted(value)} is not a whole number.")
    return int(amount)


def choice(value: object, choices: tuple[str, ...], aliases: Mapping[str, str] | None = None) -> str:
    word = re.sub(r"[-_ ]", "", value.strip().lower()) if isinstance(value, str) else ""
    word = (aliases or {}).get(word, word)
    if word not in choices:
        raise PolicyError(f"{quoted(value)} is not one of {', '.join(choices)}.{suggestion(word, choices)}")
    return word


def text(value: object) -> str:
    if hasattr(value, "__fspath__"):
        value = value.__fspath__()
    if not isinstance(value, str) or not value.strip():
        raise PolicyError(f"{quoted(value)} is not usable here. Write some text in quotes.")
    if re.search(r"[\x00-\x1f\x7f-\x9f]", value.strip()):
        raise PolicyError(f"{quoted(value)} holds a line break or another control character.")
    return value.strip()


def texts(value: object) -> tuple[str, ...]:
    """A list of strings. A single string is a list of one, and an empty string is an empty list."""
    if isinstance(value, list | tuple):
        return tuple(map(text, value))
    return () if value == "" else (text(value),)


def words(value: object) -> tuple[str, ...]:
    """A list whose entries may also stand in one string, apart by commas or spaces. "off" is empty."""
    if value is False:
        return ()
    found = tuple(word for entry in texts(value) for word in entry.replace(",", " ").split())
    return () if len(found) == 1 and found[0].lower() in (*_OFF, "false") else found


def ports(value: object) -> str | tuple[int, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    written = words([str(each) if isinstance(each, int) else each for each in entries] if value != "" else "")
    if any(word.lower() in ("any", "all") for word in written):
        return "any"
    for word in written:
        if not re.fullmatch(r"[0-9]{1,5}", word) or not 0 < int(word) < 1 << 16:
            raise PolicyError(f'{quoted(word)} is not a port. Write numbers from 1 to 65535, or "any".')
    return tuple(dict.fromkeys(map(int, written)))


def modules(value: object) -> str | tuple[str, ...]:
    if is_off(value):
        return ()
    names = tuple(name for entry in texts(value) for name in entry.replace(",", " ").split())
    if [name.lower() for name in names] == ["auto"]:
        return "auto"
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise PolicyError(f"{quoted(name)} is not a module's name. Write it as `import` takes it.")
    return tuple(dict.fromkeys(names))


def variables(value: object) -> dict[str, str | None]:
    """``["A", "B=1"]`` or ``{A = true, B = "1"}``. None stands for the host's own value."""
    if not isinstance(value, Mapping):
        entries = (entry.partition("=") for entry in texts(value))
        value = {name.strip(): given if equals else None for name, equals, given in entries}
    found: dict[str, str | None] = {}
    for name, given in value.items():
        if not isinstance(name, str) or not _VARIABLE.fullmatch(name):
            raise PolicyError(f"{quoted(name)} is not a variable's name. Use letters, digits and '_'.")
        if given is None or given is True:
            found[name] = None
        elif isinstance(given, str | int | float) and given is not False and "\0" not in str(given):
            found[name] = str(given)
        else:
            raise PolicyError(f"{name} needs a string to set it, or true to pass the host's value.")
    return found


def show_number(amount: float | None) -> str:
    return "off" if amount is None else f"{amount:.6f}".rstrip("0").rstrip(".")


def show_duration(seconds: float | None) -> str:
    """``90s``, ``20m``, ``24h``, ``90d`` or ``off``."""
    if seconds is None:
        return "off"
    for unit, length, least in (("d", DAY, 2 * DAY), ("h", HOUR, HOUR), ("m", MINUTE, 2 * MINUTE)):
        if seconds >= least and seconds % length == 0:
            return f"{show_number(seconds / length)}{unit}"
    return f"{show_number(seconds)}s"


def show_isolation(name: str) -> str:
    return "container (weaker)" if name == "container" else name


def show_size(amount: int | None) -> str:
    """``512MiB``, ``2GB`` or ``off``, in the largest unit that gives it exactly."""
    if amount is None:
        return "off"
    units = ("TiB", "TB", "GiB", "GB", "MiB", "MB", "KiB", "kB", "B")
    unit = next(unit for unit in units if amount % _BYTES[unit.lower()] == 0) if amount else "B"
    return f"{amount // _BYTES[unit.lower()]}{unit}"
