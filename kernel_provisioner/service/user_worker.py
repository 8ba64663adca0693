"""A worker's process. It has the caller's rights, and takes requests from the service's user alone."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from ..backends import obstacles
from ..backends.cgroups import Cgroup
from ..ipc.link import Link, LinkClosed
from ..policy import PolicyError, bounds, places, refusal
from ..policy.mounts import Mount
from ..policy.project import mount_refusal
from ..protocol.base import Done
from ..protocol.launch import Claim
from ..protocol.worker import DropUnused, FindObstacles, KillGuest, LayOut, Lines, ToWorker, WorkerRequest
from ..system import logs
from ..system.paths import private_directory, remove_tree
from ..warden.worker import LocalWorker

WORK = "work"  # In the state directory: for each supervisor, its sandboxes' ports and scratch space.


def run(state: Path, connection: socket.socket) -> None:
    link: Link[ToWorker] = Link(connection, "service", ToWorker)
    worker = LocalWorker(state, Cgroup(""))  # This process is in the sandbox's cgroup already.

    def handle(request: WorkerRequest) -> Done:
        if isinstance(request, LayOut):
            logs.serve_kernel(request.claim.id, request.claim.debug)
            _check_folders(request.claim, Path(os.environ["HOME"]), state)
        elif isinstance(request, DropUnused):
            for folder in private_directory(state / WORK).iterdir():
                if not (state / "run" / folder.name).exists():
                    remove_tree(folder)
        elif isinstance(request, FindObstacles):
            return Lines(obstacles.explain(in_service=True))
        return worker.handle(request)

    with suppress(LinkClosed):
        while True:
            if isinstance(request := link.receive(), KillGuest):
                worker.kill_guest()
            else:
                link.answer(request, handle)


def _check_folders(claim: Claim, home: Path, state: Path) -> None:
    """Repeat the checks of an honest client, with the service's mounts."""
    anchored = claim.ceilings.keys() & {"project", "mounts"}
    if anchored and not places.passwd_home(os.geteuid()) and home.stat().st_uid != os.geteuid():
        raise PolicyError(f"HOME is {home}, which is not yours.")
    state = state.parent.parent
    reasons = [
        (mount.path, mount_refusal(mount, home=home, state=state, environ=claim.environ))
        for mount in map(Mount.read, claim.policy.mounts)
    ]
    if claim.project:
        reasons.insert(
            0, (claim.project, refusal(Path(claim.project), home=home, state=state, environ=claim.environ))
        )
    for folder, reason in reasons:
        if not os.access(folder, os.R_OK | os.X_OK) or not os.path.isdir(folder):
            reason = "you cannot read it, or the machine's service does not have it"
        elif os.path.realpath(folder) != folder:
            reason = "its path leads through a link"
        if reason:
            raise PolicyError(f"{folder} cannot be shared: {reason}.")
    if claim.project:
        bounds.check_project(claim.ceilings, Path(claim.project))
        if ((status := os.stat(claim.project)).st_dev, status.st_ino) != claim.place:
            raise PolicyError(
                f"{claim.project} cannot be shared: the machine's service has another folder at that "
                "path. Move the notebook to a volume that both have."
            )
