"""Which of the host's folders a claim shares, and which files in them the host might run unasked."""

import hashlib
import os
import sys
from pathlib import Path

from ..backends.base import Machine
from ..images import catalog
from ..images.host import HOME, Image, within
from ..policy import places, refusal
from ..policy.mounts import Mount
from ..policy.patterns import literal
from ..protocol.gates import Share
from ..protocol.launch import Claim
from ..protocol.worker import Layout
from ..storage import persist, scratch_disk
from ..system.paths import private_directory, shipped
from . import mounts

# In a folder on sys.path, any of these may be loaded by a program that merely starts: as sitecustomize, as
# an optional import of Jupyter's, or as an entry point.
_IMPORTABLE = ("*.py", "*.pyc", "*.so", "__pycache__/", "*/__init__.*", "*.dist-info/", "*.egg-info/")


class Shares:
    """Create it before the claim, because resolving these paths takes time."""

    def __init__(self, image: Image, home: Path, state: Path) -> None:
        self._image, self._home, self._state = image, places.real(home), state
        package = (Path(__file__).parents[1], shipped("guest"), shipped("snapshots"))
        own = (os.path.realpath(str(each)) for each in (sys.prefix, sys.base_prefix, *package))
        # The kernel's environment, Jupyter's, and this package, which may be an editable install.
        self._environments = sorted({*image.prefixes, *own})
        self._on_path = sorted({os.path.realpath(entry) for entry in (*image.on_path, *sys.path)})

    def lay_out(self, claim: Claim, machine: Machine, scratch: Path) -> Layout:
        image, project, notes = self._image, claim.project, list(self._image.notes)
        if not image.root:
            places.check_unseen((*image.system, *image.environment), self._state, claim.environ)
        persisted, store = self._persisted(claim, notes)
        covered = [each.target for each in persisted]
        own, setup = machine.attach_scratch(private_directory(scratch), claim.policy.disk, covered)
        shares = []
        if project:
            writable, protect = claim.policy.project_mode != "ro", self._host_code(project)
            shares.append(Share(project, project, "project", writable, protect=protect))
        asked = [Mount.read(each) for each in claim.policy.mounts]
        caches = {
            each.path for each in asked if places.cache_name(Path(each.path), self._home, claim.environ)
        }
        editable = self._editable(claim, notes)
        served = mounts.served(asked, editable, project, claim.policy.project_mode, notes, caches)
        for mount, read_only in served.items():
            protect = self._host_code(mount.path, places.user_file(claim.environ)) if mount.writable else ()
            path = os.path.realpath(mount.path)
            shares.append(
                Share(path, mount.path, "mount", mount.writable, protect=protect, read_only=read_only)
            )
            if mount in asked and not mount.writable:
                shares += self._mirror(mount.path, claim, scratch)
        targets, in_image = [each.target for each in shares], (*image.system, *image.environment)
        aliases = mounts.aliases(
            [each.path for each in asked], claim.spellings, targets, self._home, in_image
        )
        disk = [os.open(scratch / scratch_disk.NAME, os.O_PATH)] if setup.size else []
        every = shares + own + persisted
        saved = {each.target: each.path for each in shares + own if each.area == "scratch"}
        saved |= {scratch_disk.NAME: str(scratch / scratch_disk.NAME)} if setup.size else {}
        paths = list(image.environment)
        return Layout(every, setup, self._environments, aliases, store, paths, notes, disk, saved)

    def _mirror(self, path: str, claim: Claim, scratch: Path) -> list[Share]:
        """The scratch space in which a tool finds its cache, if ``path`` is one."""
        if (name := places.cache_name(Path(path), self._home, claim.environ)) is None:
            return []
        folder = private_directory(scratch / "caches" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16])
        target = f"{HOME}/.cache/{name}"
        if target == path:  # The user's home has the same path as the guest's, so that place is taken.
            target += ".scratch"
        return [Share(str(folder), target, "scratch", True, mirrors=path)]

    def _editable(self, claim: Claim, notes: list[str]) -> list[str]:
        sources = []
        for source in self._image.editable:
            if reason := refusal(Path(source), home=self._home, state=self._state, environ=claim.environ):
                notes.append(f"{source} is on this Python's path, but is not shared: {reason}.")
            elif os.path.exists(source):
                sources.append(source)
        return sources

    def _persisted(self, claim: Claim, notes: list[str]) -> tuple[list[Share], str | None]:
        policy = claim.policy
        if policy.persist and not claim.project:
            notes.append(
                'Nothing persists, because `persist` belongs to a project and project_mode is "none".'
            )
        if not policy.persist or not claim.project:
            return [], None
        about = persist.describe(claim.project, policy.project_mode, self._image, policy.image)
        store, note = persist.provide(self._state, about, policy.persist, self._image)
        notes += filter(None, [note])
        return [
            Share(str(store.path / part), persist.TARGETS[part], "scratch", True, persists=True)
            for part in policy.persist
        ], store.name

    def _host_code(self, root: str, *policy_files: Path) -> tuple[str, ...]:
        """Patterns for a share's folders on sys.path, and for its files that decide what a sandbox gets."""
        inside = [Path(each).relative_to(root) for each in self._on_path if within(each, [root])]
        patterns = [
            f"{literal(each) if each.parts else ''}/{name}" for each in inside for name in _IMPORTABLE
        ]
        files = (*catalog.files(self._state), *policy_files)
        return *patterns, *(literal(each) for path in files for each in places.deciding(path, Path(root)))
