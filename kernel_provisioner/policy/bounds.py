"""Holding a value within a bound: what a project's file may tighten, and what a ceiling lets through."""

from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import Any

from ..errors import Code
from . import mounts
from .settings import SETTINGS, Order, Setting
from .values import PolicyError, quoted


def added(earlier: Iterable[str], later: Iterable[str]) -> tuple[str, ...]:
    """Both lists. Of equal entries the last stays, since the last pattern that matches decides."""
    return tuple(reversed(dict.fromkeys(reversed([*earlier, *later]))))


def _uncovered(setting: Setting, entries: Iterable[str], bound: Iterable[str]) -> list[str]:
    return [entry for entry in entries if not any(setting.covers(wide, entry) for wide in bound)]


def excess(name: str, value: Any, bound: Any) -> str | None:
    """The part of ``value`` that is looser than ``bound``, for a message; None if there is none."""
    setting = SETTINGS[name]
    if name == "preload":  # What `auto` loads is our own choice, so only a ceiling of "off" forbids it.
        over = ([] if bound else [value]) if value == "auto" else _uncovered(setting, value, bound)
        return ", ".join(over) or None
    if name == "ports":
        if "any" in (value, bound):
            return None if bound == "any" else "any"
        return ", ".join(str(port) for port in value if port not in bound) or None
    match setting.order:
        case Order.LOWER:
            looser = (inf if value is None else value) > (inf if bound is None else bound)
        case Order.HIGHER:
            looser = value < bound
        case Order.RANKED:
            looser = setting.ranks[value] < setting.ranks[bound]
        case Order.FEWER:
            return ", ".join(_uncovered(setting, value, bound)) or None
        case Order.MORE | Order.NONE:
            looser = False
    return setting.show(value) if looser else None


def clamped(name: str, value: Any, ceiling: Any) -> Any:
    """As much of ``value`` as ``ceiling`` lets through."""
    setting = SETTINGS[name]
    if setting.order is Order.MORE:
        return added(value, ceiling)
    if excess(name, value, ceiling) is None:
        return value
    if name == "preload":
        return () if value == "auto" else tuple(each for each in value if each in ceiling)
    if name == "ports":
        return ceiling if value == "any" else tuple(port for port in value if port in ceiling)
    if name == "mounts":
        return mounts.reduced(value, ceiling)
    if setting.order is not Order.FEWER:
        return ceiling
    over = _uncovered(setting, value, ceiling)
    if isinstance(value, dict):
        return {key: each for key, each in value.items() if key not in over}
    narrower = [entry for entry in ceiling if not _uncovered(setting, [entry], over)]
    return added([entry for entry in value if entry not in over], narrower)


def tightened(name: str, wanted: Any, current: Any, where: str) -> Any:
    """The value after an untrusted project's file has asked for ``wanted``."""
    setting = SETTINGS[name]
    remedy = "If you trust it, move the setting to your own policy file (`jupyter sandbox policy` names it)."
    if not setting.in_project:
        raise PolicyError(f"{where}: a project's file may only tighten, so it cannot set {name}. {remedy}")
    if setting.order is Order.MORE:
        if lifted := [entry for entry in wanted if entry.startswith("!")]:
            raise PolicyError(
                f"{where}: {name}: a project's file may only tighten, and {quoted(lifted[0])} lifts a "
                f"pattern. {remedy}"
            )
        return added(current, wanted)
    if (over := excess(name, wanted, current)) is not None:
        raise PolicyError(
            f"{where}: {name}: a project's file may only tighten, and {over} goes beyond the value in "
            f"force ({setting.show(current)}). {remedy}"
        )
    if setting.order is Order.RANKED and setting.ranks[wanted] == setting.ranks[current]:
        return current  # "gvisor" must not talk "auto" out of a microVM.
    return wanted


def check_project(ceilings: Mapping[str, Any], root: Path) -> None:
    """Refuse a project, given by its real path, that lies outside the folders of its ceiling."""
    if "project" in ceilings and not any(map(root.is_relative_to, ceilings["project"])):
        raise PolicyError(
            f"{root} cannot be the project: the administrator's ceiling keeps projects within "
            f"{', '.join(ceilings['project']) or 'no folder'}. Move the notebook there, or set "
            'project_mode = "none".'
        )


def check_detach(ceilings: Mapping[str, Any]) -> None:
    if not ceilings.get("detach", True):
        raise PolicyError(
            "A sandbox may not outlive its caller here. The administrator can allow that with "
            "`detach = true` under [ceilings].",
            code=Code.REFUSED,
        )


def check_ceiling(ceilings: Mapping[str, Any], setting: str, value: Any) -> None:
    """Refuse a change to a running kernel that the administrator's ceilings do not let through.

    ``value`` is in a policy's units. For a list, it is one entry or several.
    """
    if setting not in SETTINGS:
        raise PolicyError(f"There is no setting {quoted(setting)}.")
    if setting not in ceilings:
        return
    if SETTINGS[setting].order is Order.FEWER:
        value = SETTINGS[setting].parse(value)
    check_value(setting, value, ceilings[setting])


def check_value(setting: str, value: Any, ceiling: Any) -> None:
    if (over := excess(setting, value, ceiling)) is not None:
        raise PolicyError(
            f"{setting}: {over} goes beyond the administrator's ceiling "
            f"({SETTINGS[setting].show(ceiling)}). Only the administrator can raise it."
        )
