"""The five layers, put together into the policy in force for one folder."""

import os
from collections.abc import Container, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from . import bounds, gpus, images, mounts, patterns, places
from .admin import AdminFile, AdminSettings
from .files import read_table
from .project import enclosing_projects, locate
from .remedies import Remedies
from .settings import (
    PROFILES,
    SETTINGS,
    Order,
    Policy,
    jsonable,
    parse_settings,
)
from .values import PolicyError

_PATTERNS = ("protect", "hide")


@dataclass(frozen=True)
class Origin:
    """The last layer that changed a setting."""

    layer: str  # profile, administrator, user, traitlets, kernelspec, project or ceiling.
    file: str | None = None

    def __str__(self) -> str:
        return f"{self.layer} ({self.file})" if self.file else self.layer


@dataclass(frozen=True)
class Resolved:
    policy: Policy
    origins: dict[str, Origin]
    ceilings: dict[str, Any]  # As JSON, for ``check_ceiling``.
    notes: tuple[str, ...]  # For the first cell: each value that was asked for and that a ceiling cut.
    spellings: dict[str, str]  # Each mount that was written through a link, and its real path.
    remedies: Remedies

    @property
    def memory_is_default(self) -> bool:
        return self.origins["memory"].layer == "profile"


def resolve(
    folder: Path,
    *,
    traitlets: Mapping[str, Any] = {},
    kernelspec: Mapping[str, Any] = {},
    environ: Mapping[str, str] = os.environ,
    admin_file: Path = places.ADMIN_FILE,
    from_service: AdminSettings | None = None,
) -> Resolved:
    """Read every layer afresh for a notebook in ``folder``. ``traitlets`` holds only those that were set."""
    folder, home = places.real(folder), places.home_of(environ)
    defaults, ceilings = read_admin(admin_file, home, from_service)
    user_file = places.user_file(environ)
    user = read_table(user_file, trusted=True)
    if user is None and environ.get("JUPYTER_SANDBOX_POLICY"):
        raise PolicyError(f"JUPYTER_SANDBOX_POLICY names {user_file}, which does not exist.")
    draft = _Draft(
        {
            Origin("administrator", str(admin_file)): defaults,
            Origin("user", str(user_file)): _layer(user or {}, str(user_file), user_file.parent, home),
            Origin("traitlets"): _layer(traitlets, "SandboxProvisioner's traitlets", folder, home),
            Origin("kernelspec"): _layer(kernelspec, "The kernelspec", folder, home),
        }
    )
    spellings = draft.resolve_mounts()
    was_staged = draft.values["project_mode"] == "staged"
    root = locate(folder, draft.values["project"], home)
    draft.carry_patterns(enclosing_projects(root, home), root)
    above = {place for start in (folder, root) for place in (start, *start.parents)}
    for place in sorted(above):  # Outermost first.
        draft.tighten(place / places.PROJECT_FILE, root)
    for path in (user_file, *images.files(draft.values["image"])):
        draft.protect_file(path, root)
    if "image" in ceilings:
        images.check_allowed(draft.values["image"], ceilings["image"], str(admin_file))
    notes = draft.clamp(ceilings, Origin("ceiling", str(admin_file)))
    if was_staged and draft.values["project_mode"] != "staged":
        notes += draft.close_mounts()
    if draft.values["project_mode"] == "staged" and draft.origins["project_mode"].layer == "project":
        notes += (
            f"{draft.origins['project_mode'].file} has changes staged, so they reach the project only when "
            "you apply them: in the Sandbox panel, or with `jupyter sandbox apply`.",
        )
    if draft.values["project_mode"] != "none":
        bounds.check_project(ceilings, root)
    policy = Policy(**{each.name: draft.values[each.name] for each in fields(Policy)})
    as_json = {name: jsonable(each) for name, each in ceilings.items()}
    remedies = Remedies(_places(draft.origins, user_file, home), as_json, str(admin_file))
    return Resolved(policy, draft.origins, as_json, notes, spellings, remedies)


def restrictions(
    root: Path, admin_file: Path, from_service: AdminSettings | None
) -> dict[str, tuple[str, ...]]:
    """What the files of settings now ask to protect and to hide in a project, whatever its kernel had."""
    home, user_file = places.home_of(os.environ), places.user_file(os.environ)
    defaults, ceilings = read_admin(admin_file, home, from_service)
    user = _layer(read_table(user_file, trusted=True) or {}, str(user_file), user_file.parent, home)
    draft = _Draft({})
    for name in _PATTERNS:
        draft.values[name] = tuple(
            each for layer in (defaults, user, ceilings) for each in layer.get(name, ())
        )
    draft.carry_patterns(enclosing_projects(root, home), root)
    for place in (*reversed(root.parents), root):
        draft.tighten(place / places.PROJECT_FILE, root, _PATTERNS)
    return {name: draft.values[name] for name in _PATTERNS}


def _places(origins: Mapping[str, Origin], user_file: Path, home: Path) -> dict[str, str]:
    """Where each setting must be written, so that no later layer overrides it."""
    own = mounts.shortened(str(user_file), home)
    found = {"": own}
    for name, origin in origins.items():
        if origin.layer == "project" and SETTINGS[name].order is not Order.MORE:
            found[name] = f"both {origin.file} and {own}"
        elif origin.layer == "traitlets":
            found[name] = "Jupyter's configuration, after `c.SandboxProvisioner.`"
        elif origin.layer == "kernelspec":
            found[name] = (
                "this kernel's own settings (its kernelspec, or the arguments of `Sandbox` or `run`)"
            )
    return found


def check_layer(table: Mapping[str, Any], where: str, base: Path, home: Path) -> dict[str, Any]:
    """The values of one trusted layer, if a kernel could start with that layer alone."""
    layer = _layer(table, where, base, home)
    _Draft({Origin("kernelspec"): layer})  # It refuses settings that contradict each other.
    return layer


def _layer(table: Mapping[str, Any], where: str, base: Path, home: Path) -> dict[str, Any]:
    return _anchored(parse_settings(table, where), base, home)


def _anchored(layer: dict[str, Any], base: Path, home: Path) -> dict[str, Any]:
    """A trusted layer's values, with its paths made absolute from ``base``."""
    if "project" in layer:
        layer["project"] = str(places.real(places.expanded(layer["project"], base, home)))
    if isinstance(layer.get("image"), str):  # A ceiling is a list of patterns.
        layer["image"] = images.anchored(layer["image"], base, home)
    if "mounts" in layer:
        absolute = partial(places.expanded, base=base, home=home)
        layer["mounts"] = tuple(mounts.moved(each, absolute) for each in layer["mounts"])
    return layer


def read_admin(
    path: Path, home: Path, from_service: AdminSettings | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The administrator's defaults and ceilings for this user. Those from a service replace the file's."""
    if from_service:
        return parse_admin(from_service, home)
    settings = AdminFile(path).settings_for(os.geteuid(), {os.getegid(), *os.getgroups()})
    if settings.service is not None or settings.quotas:
        raise PolicyError(
            f"{path} has settings that only the machine's service enforces. For its clients to find it, "
            "that file needs a line that reads [service]."
        )
    return parse_admin(settings, home)


def parse_admin(settings: AdminSettings, home: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Defaults and ceilings, in a policy's units."""
    path = Path(settings.file)
    where = f"{path} [ceilings]"
    written = dict(settings.ceilings)
    projects, detach = written.pop("project", None), written.pop("detach", None)
    ceilings = parse_settings(written, where, ceilings=True)
    granted = partial(_granted_folder, base=path.parent, home=home)
    if projects is not None:
        folders = parse_settings({"mounts": projects}, f"{where}: project")["mounts"]
        ceilings["project"] = tuple(map(granted, folders))
    if "mounts" in ceilings:
        ceilings["mounts"] = tuple(mounts.moved(each, granted) for each in ceilings["mounts"])
    if ceilings.get("preload") == "auto":
        raise PolicyError(f'{where}: preload: list the modules that may be named, or write "off".')
    for name, value in ceilings.items():
        if SETTINGS[name].order is Order.NONE and name not in ("gpus", "image", "project", "preload"):
            raise PolicyError(f"{where}: {name} has no ceiling. Set it under [defaults].")
        if name in _PATTERNS and any(pattern.startswith("!") for pattern in value):
            raise PolicyError(f"{where}: {name}: a ceiling cannot lift a pattern. Do that under [defaults].")
    if detach is not None:
        if not isinstance(detach, bool):
            raise PolicyError(f"{where}: detach: write true or false.")
        ceilings["detach"] = detach
    return _layer(settings.defaults, f"{path} [defaults]", path.parent, home), ceilings


def _granted_folder(written: str, base: Path, home: Path) -> str:
    """A link beneath home is not followed: its owner could point it anywhere."""
    folder = places.expanded(written, base, home)
    return os.path.normpath(folder if folder.is_relative_to(home) else places.real(folder))


class _Draft:
    """The values so far, and where each came from."""

    def __init__(self, trusted: Mapping[Origin, Mapping[str, Any]]) -> None:
        chosen = [layer["profile"] for layer in trusted.values() if "profile" in layer]
        profile = chosen[-1] if chosen else Policy.profile
        self.values: dict[str, Any] = vars(Policy()) | PROFILES[profile]
        self.origins = dict.fromkeys(SETTINGS, Origin("profile"))
        for origin, layer in trusted.items():
            # An isolation set in an earlier layer must not weaken a profile whose point is the microVM.
            if layer.get("profile") == profile == "hostile":
                self._set("isolation", "microvm", origin)
            for name, value in layer.items():
                more = SETTINGS[name].order is Order.MORE
                self._set(name, bounds.added(self.values[name], value) if more else value, origin)
        if profile == "hostile" and self.values["isolation"] != "microvm":
            raise PolicyError(
                f'The hostile profile needs a microVM, but isolation = "{self.values["isolation"]}" is set '
                f'by {self.origins["isolation"]}. Remove that, or use profile = "agent".'
            )

    def _set(self, name: str, value: Any, origin: Origin) -> None:
        self.values[name], self.origins[name] = value, origin

    def resolve_mounts(self) -> dict[str, str]:
        """Replace each mount by its real path. Returns that path for each one that was written otherwise."""
        written = [mounts.Mount.read(each).path for each in self.values["mounts"]]
        real = {path: str(places.real(path)) for path in written}
        moved = (mounts.moved(each, real.__getitem__) for each in self.values["mounts"])
        self.values["mounts"] = tuple(dict.fromkeys(moved))
        return {os.path.normpath(path): to for path, to in real.items() if os.path.normpath(path) != to}

    def close_mounts(self) -> tuple[str, ...]:
        """A tighter ``project_mode`` must not make the mounts that were to be staged writable at once."""
        asked = [mounts.Mount.read(each) for each in self.values["mounts"]]
        if not any(each.writable for each in asked):
            return ()
        closed = dict.fromkeys(str(mounts.Mount(each.path)) for each in asked)
        self._set("mounts", tuple(closed), origin := self.origins["project_mode"])
        return (f"mounts: all are read-only, because {origin} does not let changes be staged.",)

    def carry_patterns(self, outer_projects: list[Path], root: Path) -> None:
        """Keep the user's own paths covered, though written for a project that encloses this one."""
        for name in _PATTERNS:
            carried = []
            for pattern in self.values[name]:
                carried.append(pattern)
                if patterns.is_anchored(pattern) and not pattern.startswith("!"):
                    if pattern.startswith(f"{root}/"):  # Written as an absolute path.
                        carried.append(pattern.removeprefix(str(root)))
                    for outer in outer_projects:
                        carried += patterns.rebase(pattern, outer, root)
            self.values[name] = bounds.added((), carried)

    def tighten(self, path: Path, root: Path, only: Container[str] = SETTINGS) -> None:
        for name, wanted in parse_settings(read_table(path, trusted=False) or {}, str(path)).items():
            if name not in only:
                continue
            value = bounds.tightened(name, wanted, self.values[name], str(path))
            if name in _PATTERNS:
                moved = [each for pattern in wanted for each in patterns.rebase(pattern, path.parent, root)]
                value = bounds.added(self.values[name], moved)
            if value != self.values[name]:
                self._set(name, value, Origin("project", str(path)))

    def protect_file(self, path: Path, root: Path) -> None:
        """A user's file that lies in the project would let the sandbox write its own next policy."""
        if own := [patterns.literal(each) for each in places.deciding(path, root)]:
            self._set("protect", bounds.added(self.values["protect"], own), Origin("user", str(path)))

    def clamp(self, ceilings: Mapping[str, Any], origin: Origin) -> tuple[str, ...]:
        notes = []
        for name, ceiling in ceilings.items():
            if name not in SETTINGS:
                continue
            asked = self.values[name]
            over = bounds.excess(name, asked, ceiling)
            if over is not None and self.origins[name].layer not in ("profile", "administrator"):
                notes.append(
                    f"{name}: {over} goes beyond the administrator's ceiling "
                    f"({SETTINGS[name].show(ceiling)}), which applies instead."
                )
            value = gpus.allowed(asked, ceiling) if name == "gpus" else bounds.clamped(name, asked, ceiling)
            if value != asked:
                self._set(name, value, origin)
        return tuple(notes)
