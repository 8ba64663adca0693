"""Finding gVisor's ``runsc``, and getting one for ``setup``.

``runtimes/runsc`` in the state directory is a link to the runsc in use. The link is replaced atomically, and
only by one to a program that runs and is new enough. The old target is kept, as a sandbox may still use it.
"""

import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
from collections.abc import Callable
from datetime import date
from pathlib import Path

from ..errors import SandboxError
from ..system.atomic import replacing
from ..system.locks import locked
from ..system.paths import remove_tree, shipped
from . import distribution, page_size
from .download import Progress, fetch, file_digest

SOURCES = ("path", "distribution", "release")  # In the order in which "auto" tries them.

OLDEST_RELEASE = date(2024, 7, 29)  # The oldest that is known to restore our snapshots.
OLD_AFTER_DAYS = 365  # gVisor makes no security releases for past versions.
VERSION_TIMEOUT = 30.0


def find_runsc(state: Path) -> Path:
    """The runsc that ``setup`` installed or chose, else the one on PATH."""
    chosen = state / "runtimes" / "runsc"
    if os.path.isfile(chosen) and os.access(chosen, os.X_OK):
        return chosen.resolve()
    if found := shutil.which("runsc"):
        return Path(found).resolve()
    raise SandboxError("gVisor's runsc is not installed. Run `jupyter sandbox setup`, which needs no root.")


def runsc_release(runsc: Path) -> date | None:
    """Return the release date of ``runsc``, or None for a build without one. Raises if it is too old."""
    try:
        done = subprocess.run(
            [runsc, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=VERSION_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"{runsc} does not run ({getattr(error, 'strerror', 'no answer')})") from None
    first_line = done.stdout.partition(b"\n")[0].decode(errors="replace")
    if done.returncode or not first_line.startswith("runsc version"):
        raise SandboxError(f"{runsc} does not answer --version as runsc does")
    try:
        release = date.fromisoformat(re.findall(r"(?:release-|~)(20[0-9]{6})", first_line)[0])
    except (IndexError, ValueError):
        return None
    if release < OLDEST_RELEASE:
        raise SandboxError(f"{runsc} dates from {release}, and {OLDEST_RELEASE} is the oldest that works")
    return release


def is_old(release: date | None, today: date) -> bool:
    return release is not None and (today - release).days > OLD_AFTER_DAYS


def install_runsc(
    state: Path, source: str = "auto", say: Callable[[str], None] = print, progress: Progress | None = None
) -> Path:
    """Make a runsc from one of ``SOURCES`` the one in use. "auto" keeps a working earlier choice."""
    page_size.check("gvisor")
    runtimes = state / "runtimes"
    link = runtimes / "runsc"
    failures = []
    with locked(runtimes / "runsc.lock"):
        for leftover in runtimes.glob(".runsc-*"):  # A setup that was killed left these behind.
            remove_tree(leftover)
        if source == "auto" and link.exists():
            try:
                runsc_release(link)
                return link.resolve()
            except SandboxError as error:
                say(f"Replacing runsc: {error}.")
        for name in SOURCES if source == "auto" else (source,):
            with tempfile.TemporaryDirectory(dir=runtimes, prefix=".runsc-") as folder:
                work = Path(folder)
                try:
                    runsc = _get(name, work, say, progress)
                except SandboxError as error:
                    failures.append(f"  {name}: {str(error).replace(f'{work}/', '')}")
                    continue
                with replacing(link, draft=work / "link") as draft:
                    draft.symlink_to(os.path.relpath(runsc, runtimes) if name != "path" else runsc)
                return link.resolve()
    raise SandboxError(
        "\n".join(["Cannot get gVisor's runsc.", *failures])
        + "\nInstall it as https://gvisor.dev/docs/user_guide/install/ says, then run setup again."
    )


def _get(source: str, work: Path, say: Callable[[str], None], progress: Progress | None) -> Path:
    if source == "path":
        if not (found := shutil.which("runsc")):
            raise SandboxError("there is no runsc on PATH")
        runsc_release(Path(found))
        return Path(found).absolute()  # Not resolved, so that it follows the machine's upgrades.
    if source == "distribution":
        archive = distribution.this_machine()
        say(f"Downloading the distribution's runsc from {archive.suites[0]}")
        return _keep(distribution.unpack("runsc", archive, work) / "usr/bin", work.parent, source)
    release, url, checksum = pinned_release()
    say(f"Downloading gVisor {release} from {url}")
    fetch(url, checksum, work / "gvisor.tar.bz2", progress)
    _unpack_release(work / "gvisor.tar.bz2", work / "files")
    return _keep(work / "files", work.parent, source)


def pinned_release() -> tuple[str, str, str]:
    """The name, URL and checksum of the pinned upstream gVisor release for this machine."""
    pin = tomllib.loads((shipped("snapshots") / "runsc.toml").read_text())
    machine = platform.machine()
    if machine not in pin["checksums"]:
        raise SandboxError(f"gVisor is made for {' and '.join(pin['checksums'])}, not for {machine}")
    url = pin["url"].format(release=pin["release"], machine=machine)
    return pin["release"], url, pin["checksums"][machine]


def _unpack_release(archive: Path, folder: Path) -> None:
    """Take runsc, and the programs that it runs from ``gvisor-bin`` beside it."""
    (folder / "gvisor-bin").mkdir(parents=True)
    with tarfile.open(archive, "r|bz2") as tar:
        for member in tar:
            name = member.name.removeprefix("./")
            wanted = member.isfile() and re.fullmatch(r"runsc|gvisor-bin/\w[\w.-]*", name)
            if wanted and (content := tar.extractfile(member)):
                with open(folder / name, "wb") as file:
                    shutil.copyfileobj(content, file)


def _keep(folder: Path, runtimes: Path, source: str) -> Path:
    """Move an unpacked runsc to a folder named for its source and contents, unless it is there already."""
    for each in (folder, *folder.rglob("*")):
        each.chmod(0o755)  # runsc starts parts of itself as another user.
    runsc_release(folder / "runsc")
    digest = file_digest(folder / "runsc", "sha256")
    target = runtimes / f"runsc-{source}-{digest[:12]}"
    if not (target / "runsc").is_file() or file_digest(target / "runsc", "sha256") != digest:
        remove_tree(target)
        folder.rename(target)
    return target / "runsc"
