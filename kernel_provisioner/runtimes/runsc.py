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
from collections.abc import Callable, Iterable, Iterator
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
_LAST_WITH_SENTRY_INSIDE = date(2026, 8, 31)  # Later ones do not start without their gvisor-bin folder.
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


def _ask(runsc: Path, *question: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(
            [runsc, *question], stdin=subprocess.DEVNULL, capture_output=True, timeout=VERSION_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"{runsc} does not run ({getattr(error, 'strerror', 'no answer')})") from None


def runsc_release(runsc: Path) -> date | None:
    """Return the release date of ``runsc``, or None for a build without one. Raises if it cannot work."""
    done = _ask(runsc, "--version")
    first_line = done.stdout.partition(b"\n")[0].decode(errors="replace")
    if done.returncode or not first_line.startswith("runsc version"):
        raise SandboxError(f"{runsc} does not answer --version as runsc does")
    try:
        release = date.fromisoformat(re.findall(r"(?:release-|~)(20[0-9]{6})", first_line)[0])
    except (IndexError, ValueError):
        release = None
    if release and release < OLDEST_RELEASE:
        raise SandboxError(f"{runsc} dates from {release}, and {OLDEST_RELEASE} is the oldest that works")
    if not os.access(sentry(runsc), os.X_OK) and _needs_sentry(runsc, release):
        raise SandboxError(
            f"{runsc} needs the gvisor-bin folder of its release to be copied beside it: there is no "
            f"{sentry(runsc)}"
        )
    return release


def working_release(runsc: Path) -> date | None:
    """As ``runsc_release``, with the remedy in each error."""
    try:
        return runsc_release(runsc)
    except SandboxError as error:
        raise SandboxError(f"{error}. Run `jupyter sandbox setup`, which gets one that works.") from None


def sentry(runsc: Path) -> Path:
    """Current releases keep gVisor's kernel in a program of its own."""
    return runsc.resolve().with_name("gvisor-bin") / "gvisor_sentry"


def _needs_sentry(runsc: Path, release: date | None) -> bool:
    if release:
        return release > _LAST_WITH_SENTRY_INSIDE
    said = _ask(runsc, "flags")
    return b"-sidecar-usage-policy" in said.stdout + said.stderr


def is_old(release: date | None, today: date) -> bool:
    return release is not None and (today - release).days > OLD_AFTER_DAYS


def recency(runsc: Path) -> date:
    """For sorting. A build with no date is somebody's own, and counts as the newest."""
    return runsc_release(runsc) or date.max


def installed(state: Path) -> Iterator[Path]:
    """Each working runsc: the one in use, the one on PATH, and those that ``setup`` kept, newest first."""

    def works(runsc: Path) -> bool:
        try:
            runsc_release(runsc)
        except SandboxError:
            return False
        return True

    named = (state / "runtimes/runsc", shutil.which("runsc"))
    first = dict.fromkeys(Path(each).resolve() for each in named if each)
    yield from filter(works, first)
    kept = {each.resolve() for each in state.glob("runtimes/runsc-*/runsc")} - first.keys()
    yield from sorted(filter(works, sorted(kept)), key=recency, reverse=True)


def driver_numbers(version: str) -> tuple[int, ...]:
    """NVIDIA writes 550.78 where runsc writes 550.78.00."""
    return (*map(int, version.split(".")), 0)[:3]


def listed_drivers(runsc: Path) -> dict[tuple[int, ...], str]:
    """The versions of NVIDIA's driver that ``runsc`` supports, oldest first, by their numbers."""
    said = _ask(runsc, "nvproxy", "list-supported-drivers").stdout.decode(errors="replace")
    versions = re.findall(r"(?m)^[0-9]+(?:\.[0-9]+){1,2}$", said)
    return dict(sorted((driver_numbers(each), each) for each in versions))


def install_runsc(
    state: Path,
    source: str = "auto",
    say: Callable[[str], None] = print,
    progress: Progress | None = None,
    driver: str | None = None,
) -> Path:
    """Make a runsc from one of ``SOURCES`` the one in use. "auto" keeps a working earlier choice.

    With the version of NVIDIA's ``driver``, "auto" tries each source until it has a runsc that lists it.
    """
    page_size.check("gvisor")
    runtimes = state / "runtimes"
    link = runtimes / "runsc"
    failures: dict[str, str] = {}

    def fetched(names: Iterable[str]) -> Iterator[Path]:
        for name in names:
            with tempfile.TemporaryDirectory(dir=runtimes, prefix=".runsc-") as folder:
                try:
                    runsc = _get(name, Path(folder), say, progress)
                except SandboxError as error:
                    failures[name] = f"  {name}: {str(error).replace(f'{folder}/', '')}"
                    continue
            yield runsc

    with locked(runtimes / "runsc.lock"):
        for leftover in runtimes.glob(".runsc-*"):  # A setup that was killed left these behind.
            remove_tree(leftover)
        current = None
        if source == "auto" and link.exists():
            try:
                runsc_release(link)
                current = link.resolve()
            except SandboxError as error:
                say(f"Replacing runsc: {error}.")
        if source == "auto" and driver:
            runsc = _for_driver(state, driver, current, fetched)
        else:
            runsc = current or next(fetched(SOURCES if source == "auto" else (source,)), None)
        if runsc and runsc != current:
            is_ours = runsc.resolve().is_relative_to(runtimes.resolve())
            with replacing(link, draft=runtimes / ".runsc-link") as draft:
                draft.symlink_to(os.path.relpath(runsc.resolve(), runtimes.resolve()) if is_ours else runsc)
        if runsc:
            for name, failure in failures.items():
                if name != "path" or shutil.which("runsc"):
                    say(f"Passed over the source {failure.strip()}.")
            return link.resolve()
    raise SandboxError(
        "\n".join(["Cannot get gVisor's runsc.", *failures.values()])
        + "\nInstall it as https://gvisor.dev/docs/user_guide/install/ says, then run setup again."
    )


def _for_driver(
    state: Path, driver: str, current: Path | None, fetched: Callable[[Iterable[str]], Iterator[Path]]
) -> Path | None:
    """The first runsc that lists ``driver``, or else the newest, which is likeliest to work with it.

    An older one never replaces ``current``. It stays beside it, where only kernels with a GPU find it.
    """
    seen: list[Path] = []

    def candidates() -> Iterator[Path]:
        yield from filter(None, [current])
        yield from fetched(["path"])
        yield from installed(state)
        # The distribution's comes last, because it is old and lists the fewest drivers.
        if date.fromisoformat(pinned_release()[0][:8]) not in map(runsc_release, seen):
            yield from fetched(["release"])
        yield from fetched(["distribution"])

    for runsc in candidates():
        if driver_numbers(driver) in listed_drivers(runsc):
            return current if current and recency(runsc) < recency(current) else runsc
        seen.append(runsc)
    return max(seen, key=recency, default=None)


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
