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


def allowed(value: Gpus, ceiling: Gpus) -> Gpus:
    """``all`` is all that may be had. Any other excess is refused: to cut it could be a run on the CPU."""
    if value == "all" and ceiling:
        return ceiling
    if isinstance(ceiling, tuple):
        within = not value or (isinstance(value, tuple) and set(value) <= set(ceiling))
    elif isinstance(ceiling, int):
        within = not isinstance(value, str) and (value if isinstance(value, int) else len(value)) <= ceiling
    else:
        within = True
    if not within:
        raise PolicyError(
            f"gpus: {show(value)} goes beyond the administrator's ceiling ({show(ceiling)}). Only the "
            "administrator can raise it."
        )
    return value
