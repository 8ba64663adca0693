"""Which mounts need a share of their own, and where else in the guest they appear. No I/O."""

import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from ..images.host import HOME, within
from ..policy import Policy
from ..policy.mounts import Mount
from ..protocol.gates import Share

_GUESTS_OWN = ("/.sandbox", "/dev", "/proc", "/sys")


def served(
    asked: list[Mount],
    editable: list[str],
    project: str | None,
    project_mode: str,
    notes: list[str],
    caches: Collection[str] = (),
) -> dict[Mount, tuple[str, ...]]:
    """The mounts that no outer share provides, each with the folders in it that were mounted read-only."""
    writable = dict.fromkeys(editable, False)
    writable |= {each.path: Mount(each.path) not in asked for each in asked}  # Read-only wins a tie.
    found: dict[Mount, tuple[str, ...]] = {}
    for path in sorted(writable):
        if writable[path] and project and within(project, [path]):
            # Through such a mount the sandbox could get round the project's own rules.
            if path != project or project_mode == "ro":
                notes.append(f"mounts: {path} is read-only here, because it holds the project.")
            writable[path] = False
        outer = next((each for each in reversed(found) if within(path, [each.path])), None)
        in_project = project and within(path, [project]) and not (outer and outer.writable)
        if in_project and (project_mode != "ro" or not writable[path]):
            continue
        # A cache has rules of its own, also where another mount holds it.
        is_cache = path in caches and not (outer and outer.path in caches)
        if outer is None or is_cache or (writable[path] and not outer.writable):
            found[Mount(path, writable[path])] = ()
        if outer and outer.writable and Mount(path) in asked:
            found[outer] += (os.path.relpath(path, outer.path),)
    return found


def aliases(
    mounts: list[str], spellings: Mapping[str, str], shares: list[str], home: Path, image: Iterable[str]
) -> list[tuple[str, str]]:
    """Each shared path with a further place for it: below the guest's home, or as it was written."""

    def below_home(path: str) -> str | None:
        return f"{HOME}/{Path(path).relative_to(home)}" if home in Path(path).parents else None

    found = {place: path for path in mounts if (place := below_home(path)) and not within(place, shares)}
    taken = [*shares, *image, *_GUESTS_OWN]
    for written, path in sorted(spellings.items()):
        for place in (written, below_home(written)) if path in mounts else ():
            # Inside something that is shared, the user's own link leads there already.
            if (
                place
                and not within(place, [*taken, *found])
                and not any(within(each, [place]) for each in taken)
            ):
                found[place] = path
    # A bind does not bring along the shares that lie inside its source.
    for place, path in list(found.items()):
        found |= {place + each.removeprefix(path): each for each in shares if within(each, [path])}
    return [(path, place) for place, path in sorted(found.items())]


def offline_variables(shares: Iterable[Share], policy: Policy, allowed: Iterable[str]) -> dict[str, str]:
    """Hugging Face's libraries retry for minutes before they use their cache, unless told not to ask."""
    is_mounted = any(each.mirrors and within(each.target, [f"{HOME}/.cache/huggingface"]) for each in shares)
    may_reach = policy.unlisted_hosts == "ask" or "HF_ENDPOINT" in policy.env
    may_reach |= any("huggingface" in rule for rule in allowed)
    return {"HF_HUB_OFFLINE": "1"} if is_mounted and not may_reach else {}
