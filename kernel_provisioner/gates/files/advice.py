"""The remedies in the files gate's notes: the line of settings that would let the code go on."""

import os
from pathlib import Path

from ...policy import Policy, patterns, places, remedy
from ...policy.mounts import Mount, with_entry
from ...policy.project import mount_refusal
from ...protocol.gates import ClaimFiles
from ...system.symlinks import relative
from . import dotenv_note
from .guards.base import HIDDEN, Refusal, quoted
from .guards.rules import NOTEBOOK
from .tree import Share

_MAX_PATH = 200  # A longer path gets no pattern of its own in a note.
_MAX_LINKS = 1000  # Links that are looked into for one sandbox.


class Advice:
    def __init__(self, claim: ClaimFiles) -> None:
        self._policy: Policy = claim.policy
        self._home, self._state = places.real(claim.home or "/"), Path(claim.state)
        self._visible = [*claim.environments, *(each.path for each in claim.shares.values())]
        self._links: set[tuple[Share, str]] = set()

    def for_refusal(self, share: Share, path: str, refusal: Refusal) -> str | None:
        if refusal.rule == "project_mode":
            return remedy("project_mode", "rw", purpose="To allow it")
        if refusal.rule == "mounts":
            return self._for_read_only(os.path.join(share.path, path))
        if refusal.setting is None:
            return None
        in_force, path = getattr(self._policy, refusal.setting), refusal.path or path
        if refusal.rule in in_force and refusal.rule != NOTEBOOK:
            return (
                f"To lift it, remove that entry from `{refusal.setting}` in the file that "
                "`jupyter sandbox policy` names, then restart the kernel."
            )
        if not path.isprintable() or not 0 < len(path) <= _MAX_PATH:
            return f"A pattern with `!` in the setting `{refusal.setting}` can lift it."
        return remedy(
            refusal.setting, [*in_force, "!" + patterns.literal(Path(path))], purpose="To lift that"
        )

    def for_dotenv(self, share: Share, path: str, refusal: Refusal) -> str | None:
        return dotenv_note.advice(share, path, self._policy) if refusal.reason == HIDDEN else None

    def for_link(self, share: Share, path: str) -> str | None:
        """A note for a link of the user's that leads to something which could be mounted, and is not."""
        if share.area == "scratch" or (share, path) in self._links or len(self._links) >= _MAX_LINKS:
            return None
        self._links.add((share, path))
        target = os.path.realpath(os.path.join(share.path, path))
        if any(relative(target, each) is not None for each in self._visible) or not os.path.exists(target):
            return None
        folder = target if os.path.isdir(target) else os.path.dirname(target)
        if not (line := self._to_mount(Mount(folder))):
            return None
        return f"{quoted(share.shown(path))} is a link to {quoted(target)}, which is not shared. {line}"

    def _for_read_only(self, path: str) -> str | None:
        folders = [Mount.read(each).path for each in self._policy.mounts]
        holding = [each for each in folders if relative(path, each) is not None]
        return self._to_mount(Mount(max(holding, key=len), writable=True)) if holding else None

    def _to_mount(self, mount: Mount) -> str | None:
        environ = {"HOME": str(self._home)}
        if mount_refusal(mount, home=self._home, state=self._state, environ=environ):
            return None
        value = with_entry(self._policy.mounts, mount, self._home)
        return remedy(
            "mounts", value, purpose=f"To {'write' if mount.writable else 'read'} there", granted=[str(mount)]
        )
