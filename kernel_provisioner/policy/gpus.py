"""The ``gpus`` setting: a count, ``all``, or devices by nvidia-smi's index or UUID."""

import re

from . import values
from .values import PolicyError, quoted

Gpus = int | str | tuple[str, ...]

_UUID = re.compile(r"(?i)GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST = 255  # The driver has no more device numbers.


def parse(value: object) -> Gpus:
    """``1`` is one GPU. ``[1]`` and ``"device=1"``, as Docker writes it, are the GPU of that index."""
    if values.is_off(value):
        return 0
    if isinstance(value, str):
        text = value.strip()
        if text.lower() == "all":
            return "all"
        if not text.isdecimal():
            value = re.sub(r"(?i)^device=", "", text).split(",")
    if not isinstance(value, list | tuple):
        return values.count(value, 0, _MOST)
    return tuple(dict.fromkeys(map(_device, value))) or 0


def _device(value: object) -> str:
    text = str(value).strip() if type(value) in (int, str) else ""
    if re.fullmatch(r"[0-9]{1,3}", text):
        return str(int(text))
    if _UUID.fullmatch(text):
        return f"GPU-{text[4:].lower()}"
    raise PolicyError(
        f'{quoted(value)} is not a GPU. Write a count, "all", or a list of the indexes or UUIDs that '
        "`nvidia-smi -L` shows."
    )


def show(value: Gpus) -> str:
    return f"device={','.join(value)}" if isinstance(value, tuple) else str(value)


def check_allowed(value: Gpus, ceiling: Gpus) -> None:
    """Refuse, where other ceilings clamp: fewer GPUs than were asked for could be a run on the CPU."""
    if isinstance(ceiling, tuple):
        allowed = not value or (isinstance(value, tuple) and set(value) <= set(ceiling))
    elif isinstance(ceiling, int):
        allowed = not isinstance(value, str) and (value if isinstance(value, int) else len(value)) <= ceiling
    else:
        allowed = True
    if not allowed:
        raise PolicyError(
            f"gpus: {show(value)} goes beyond the administrator's ceiling ({show(ceiling)}). Only the "
            "administrator can raise it."
        )
