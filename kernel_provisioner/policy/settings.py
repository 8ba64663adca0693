"""The settings: the table that says how each is read and bounded, and the policy that holds their values."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any

from ..errors import SandboxError
from . import gpus, images, mounts, patterns, values
from .hosts import parse_inspect, parse_rule
from .secrets import parse_secrets
from .values import DAY, HOUR, MINUTE, GiB, MiB, PolicyError

MIN_MEMORY = 64 * MiB  # An idle ipykernel needs about this much, so less is a forgotten unit.
MAX_POOL_SIZE = 64  # Each waiting sandbox holds about 100 MiB.
PERSISTABLE = ("packages", "home")

# An administrator who sets any ceiling gets these too, so a file from before they existed grants nothing new.
IMPLIED_CEILINGS: dict[str, Any] = {
    "ports": [],
    "mounts": ["/"],
    "persist": [],
    "outputs": "interactive",
    "unlisted_gpu_driver": "deny",
    "detach": False,  # It is no setting, only a ceiling.
}


def _half_of_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // MiB * MiB


@dataclass(frozen=True)
class Policy:
    """A value for each setting; by default the notebook profile's. Seconds and bytes; None is "off"."""

    profile: str = "notebook"
    isolation: str = "auto"
    cell_timeout: float | None = HOUR
    task_timeout: float | None = 8 * HOUR
    task_gap: float = MINUTE
    lifetime: float | None = 24 * HOUR
    memory: int | None = field(default_factory=_half_of_memory)
    cpus: float | None = None
    processes: int | None = 512
    disk: int | None = 10 * GiB
    max_output: int | None = 64 * MiB
    allow_hosts: tuple[str, ...] = ()
    deny_hosts: tuple[str, ...] = ()
    inspect_hosts: tuple[str, ...] = ()
    unlisted_hosts: str = "deny"
    ports: str | tuple[int, ...] = ()  # Or "any".
    secrets: dict[str, Any] = field(default_factory=dict)
    project: str | None = None
    project_mode: str = "rw"
    mounts: tuple[str, ...] = ()  # `mounts.Mount` reads an entry.
    persist: tuple[str, ...] = ()
    env: dict[str, str | None] = field(default_factory=dict)  # None passes the host's value.
    protect: tuple[str, ...] = ()  # Read after the built-in list; the last pattern that matches decides.
    hide: tuple[str, ...] = ()
    outputs: str = "safe"
    image: str = "host"
    preload: str | tuple[str, ...] = "auto"
    programs: tuple[str, ...] = ()
    gpus: int | str | tuple[str, ...] = 0
    unlisted_gpu_driver: str = "deny"
    pool_size: int = 2
    audit_retention: float | None = 90 * DAY
    audit_max_size: int | None = GiB
    undo_max_size: int | None = 2 * GiB
    checkpoints: str = "auto"
    checkpoint_max_size: int | None = 4 * GiB

    def to_json(self) -> dict[str, Any]:
        return {each.name: jsonable(getattr(self, each.name)) for each in fields(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Policy":
        """The inverse of ``to_json``, between our own processes. What people write goes to ``resolve``."""
        if unknown := data.keys() - {each.name for each in fields(cls)}:
            raise PolicyError(
                f"The policy holds {', '.join(sorted(unknown))}, which this version does not enforce. "
                "Run `jupyter sandbox stop`, then start the kernel again."
            )
        found: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in data.items()
        }
        return cls(**found)


def jsonable(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


_AGENT = {
    "cell_timeout": 30.0,
    "task_timeout": 20 * MINUTE,
    "lifetime": HOUR,
    "memory": 2 * GiB,
    "cpus": 1.0,
    "processes": 256,
    "disk": 2 * GiB,
    "max_output": 8 * MiB,
    "checkpoints": "manual",
}
# What each profile changes in ``Policy()``.
PROFILES: dict[str, dict[str, Any]] = {
    "notebook": {},
    "agent": _AGENT,
    "hostile": _AGENT | {"isolation": "microvm", "protect": ("*.ipynb",)},
}


class Order(Enum):
    """Which values of a setting are the stricter ones."""

    NONE = auto()  # No order, so no ceiling.
    LOWER = auto()
    HIGHER = auto()
    RANKED = auto()  # By ``Setting.ranks``.
    FEWER = auto()  # A list of grants, compared by ``Setting.covers``.
    MORE = auto()  # A list of restrictions. Layers add to it, so that none drops another's by accident.


def _show_list(entries: Any) -> str:
    return entries if isinstance(entries, str) else ", ".join(map(str, entries)) or "none"


@dataclass(frozen=True)
class Setting:
    help: str
    parse: Callable[[Any], Any]
    show: Callable[[Any], str] = _show_list
    order: Order = Order.NONE
    in_project: bool = False  # Whether a project's file may tighten it.
    ranks: Mapping[str, int] = field(default_factory=dict)  # Higher is stricter.
    covers: Callable[[str, str], bool] = str.__eq__


def _limit(help: str, parse: Callable[[Any], Any], show: Callable[[Any], str], in_project: bool) -> Setting:
    return Setting(
        help, lambda value: None if values.is_off(value) else parse(value), show, Order.LOWER, in_project
    )


def _duration(help: str, *, in_project: bool = True) -> Setting:
    return _limit(help, values.duration, values.show_duration, in_project)


def _size(help: str, least: int = 1, *, in_project: bool = True) -> Setting:
    return _limit(help, lambda value: values.size(value, least), values.show_size, in_project)


def _cpus(value: object) -> float | None:
    return None if isinstance(value, str) and value.strip().lower() == "all" else values.number(value, 0.01)


def parse_rules(value: object, *, broad: bool = False) -> tuple[str, ...]:
    """Host rules. ``broad`` admits ``*`` and ``*.com``, in a list that grants nothing by itself."""
    written = () if values.is_off(value) else values.texts(value)
    return tuple(dict.fromkeys(str(parse_rule(rule, broad=broad)) for rule in written))


def _rule_covers(wide: str, narrow: str) -> bool:
    return parse_rule(wide, broad=True).covers(parse_rule(narrow, broad=True))


def _inspected(value: object) -> tuple[str, ...]:
    return () if values.is_off(value) else tuple(map(parse_inspect, values.texts(value)))


def _secrets(value: object) -> dict[str, Any]:
    return dict(parse_secrets(value))


def _env(value: object) -> dict[str, str | None]:
    # TOML puts all that follows "[env]" into that table, where a limit would silently not apply.
    if isinstance(value, Mapping) and (strayed := [name for name in value if name in SETTINGS]):
        raise PolicyError(
            f"{strayed[0]} is a setting, so move it above the [env] line. "
            f'For a variable of that name, write env = ["{strayed[0]}=..."].'
        )
    return values.variables(value)


def _persist(value: object) -> tuple[str, ...]:
    words = ("true",) if value is True else values.words(value)
    if any(word.lower() in ("true", "all") for word in words):
        return PERSISTABLE
    chosen = {values.choice(word, PERSISTABLE) for word in words}
    return tuple(each for each in PERSISTABLE if each in chosen)


_PROJECT_MODES = {"readwrite": "rw", "readonly": "ro", "off": "none"}

SETTINGS: dict[str, Setting] = {
    "profile": Setting(
        "The set of defaults: notebook, agent, or hostile (agent in a microVM).",
        lambda value: values.choice(value, tuple(PROFILES)),
    ),
    "isolation": Setting(
        "microvm, gvisor, container (weaker), or auto: a microVM where one boots, else gVisor.",
        lambda value: values.choice(
            value, ("auto", "microvm", "gvisor", "container"), {"firecracker": "microvm", "runsc": "gvisor"}
        ),
        order=Order.RANKED,
        in_project=True,
        ranks={"container": 0, "gvisor": 1, "auto": 1, "microvm": 2},  # auto promises no more than gVisor.
    ),
    "cell_timeout": _duration("The longest that one cell may run. Time in the queue does not count."),
    "task_timeout": _duration("The most running time of cells that follow each other within task_gap."),
    "task_gap": Setting(
        "The pause between cells that ends a task.",
        values.duration,
        values.show_duration,
        Order.HIGHER,  # A short gap makes each cell a task of its own, which lifts task_timeout.
        in_project=True,
    ),
    "lifetime": _duration("Wall time from the kernel's start until the sandbox is destroyed."),
    "memory": _size("The most memory that the whole sandbox may use.", MIN_MEMORY),
    "cpus": _limit("How many CPUs the sandbox may keep busy.", _cpus, values.show_number, True),
    "processes": _limit(
        "The most processes and threads at one time.",
        lambda value: values.count(value, 1),
        values.show_number,
        True,
    ),
    "disk": _size("The most scratch space plus growth of the project.", 64 * 1024),
    "max_output": _size("The most output of one cell."),
    "allow_hosts": Setting(
        "The hosts that the sandbox may reach. Empty denies all.",
        parse_rules,
        order=Order.FEWER,
        in_project=True,
        covers=_rule_covers,
    ),
    "deny_hosts": Setting(
        "Hosts that stay blocked even where allow_hosts covers them.",
        lambda value: parse_rules(value, broad=True),
        order=Order.MORE,
        in_project=True,
    ),
    "inspect_hosts": Setting(
        "Hosts whose TLS the network gate opens, to log each request.", _inspected, order=Order.MORE
    ),
    "unlisted_hosts": Setting(
        "deny, or ask, which holds a connection to an unlisted host while a person decides.",
        lambda value: values.choice(value, ("deny", "ask")),
        order=Order.RANKED,
        in_project=True,
        ranks={"ask": 0, "deny": 1},
    ),
    "ports": Setting(
        "The guest's ports that a person may open in a browser, or any.",
        values.ports,
        order=Order.FEWER,
        in_project=True,
    ),
    "secrets": Setting(
        "Values that the network gate adds to requests, and that never enter the sandbox.",
        _secrets,
        order=Order.FEWER,
    ),
    "project": Setting(
        "The folder to share, in place of the one found from the notebook.",
        values.text,
        lambda path: _show_list(path or "found"),
    ),
    "project_mode": Setting(
        "How the project is shared: rw, staged, ro or none.",
        lambda value: values.choice(value, ("rw", "staged", "ro", "none"), _PROJECT_MODES),
        order=Order.RANKED,
        in_project=True,
        ranks={"rw": 0, "staged": 1, "ro": 2, "none": 3},
    ),
    "mounts": Setting(
        "Further folders to share: read-only, or writable with :rw after the name.",
        mounts.parse,
        order=Order.FEWER,
        covers=mounts.covers,
    ),
    "persist": Setting(
        "Which of packages and home outlast the kernel, for this project and environment. true is both.",
        _persist,
        order=Order.FEWER,
        in_project=True,
    ),
    "env": Setting("Environment variables to pass from the host, or to set.", _env, order=Order.FEWER),
    "protect": Setting(
        "Further gitignore-style patterns that are read-only in the project.",
        patterns.parse,
        order=Order.MORE,
        in_project=True,
    ),
    "hide": Setting(
        "Further gitignore-style patterns that are invisible in the project.",
        patterns.parse,
        order=Order.MORE,
        in_project=True,
    ),
    "outputs": Setting(
        "safe; interactive, which also runs output scripts in isolated frames; or unfiltered (weaker).",
        lambda value: values.choice(value, ("safe", "interactive", "unfiltered")),
        order=Order.RANKED,
        in_project=True,
        ranks={"unfiltered": 0, "interactive": 1, "safe": 2},
    ),
    "image": Setting(
        "host, which mirrors the Python environment; or a Docker image, a Dockerfile or a saved archive.",
        images.parse,
    ),
    "preload": Setting("Modules imported before the snapshot: auto, a list, or off.", values.modules),
    "programs": Setting("Further host programs for a microVM's image.", values.texts, order=Order.FEWER),
    "gpus": Setting("NVIDIA GPUs, through gVisor: a count, all, or device=0,2.", gpus.parse, gpus.show),
    "unlisted_gpu_driver": Setting(
        "deny, or allow (weaker), which uses an NVIDIA driver that gVisor is not tested with.",
        lambda value: values.choice(value, ("deny", "allow")),
        order=Order.RANKED,
        in_project=True,
        ranks={"allow": 0, "deny": 1},
    ),
    "pool_size": Setting(
        "How many restored sandboxes are kept waiting.",
        lambda value: 0 if values.is_off(value) else values.count(value, 0, MAX_POOL_SIZE),
        str,
        Order.LOWER,
    ),
    # Lowering these three would let a clone destroy the evidence, or the originals, of what it did.
    "audit_retention": _duration("How long the audit log of an ended kernel is kept.", in_project=False),
    "audit_max_size": _size("The size of one audit log at which its sandbox stops.", in_project=False),
    "undo_max_size": _size("The most that undo keeps for one kernel.", in_project=False),
    "checkpoints": Setting(
        "auto, which also takes checkpoints between cells; manual; or off.",
        lambda value: "off" if values.is_off(value) else values.choice(value, ("auto", "manual", "off")),
        order=Order.RANKED,
        in_project=True,
        ranks={"auto": 0, "manual": 1, "off": 2},
    ),
    "checkpoint_max_size": _size("The most that one kernel's checkpoints take. Automatic ones are thinned."),
}


def _names(value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        raise PolicyError("its ceiling is a list of the names that may be used.")
    return values.texts(value)


# The ceilings that are not written like their settings.
_CEILING_PARSERS: dict[str, Callable[[Any], Any]] = {
    "allow_hosts": lambda value: parse_rules(value, broad=True),
    "env": _names,
    "image": values.texts,
    "secrets": _names,
}


def canonical_names(table: Mapping[str, Any], where: str, known: Mapping[str, object]) -> dict[str, Any]:
    """``table`` with its keys spelled as in ``known``. ``where`` names its source in errors."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key).strip().lower().replace("-", "_").replace(" ", "_")
        if name not in known:
            if name in SETTINGS:
                hint = " Settings in this file go under [defaults] or [ceilings]."
            elif name in ("defaults", "ceilings"):
                hint = " Settings go at the top level; only the administrator's file has that table."
            else:
                hint = values.suggestion(name, known) or f" The known ones are {', '.join(known)}."
            raise PolicyError(f"{where}: unknown key {values.quoted(key)}.{hint}")
        if name in found:
            raise PolicyError(f"{where}: {name} is given twice. Keep one.")
        found[name] = value
    return found


def parse_settings(table: Mapping[str, Any], where: str, *, ceilings: bool = False) -> dict[str, Any]:
    """One layer as it was written, in canonical values. A None leaves its setting to the other layers."""
    special = _CEILING_PARSERS if ceilings else {}
    parsed = {}
    given = {key: value for key, value in table.items() if value is not None or key not in SETTINGS}
    for name, value in canonical_names(given, where, SETTINGS).items():
        try:
            if value is not None:
                parsed[name] = special.get(name, SETTINGS[name].parse)(value)
        except SandboxError as error:
            raise PolicyError(f"{where}: {name}: {error}") from None
    return parsed
