"""Firecracker, its jailer and a guest kernel: the pinned downloads, or the user's own files.

They are kept in ``runtimes/firecracker/``. Each pair (Firecracker and its jailer; the kernel and its initrd)
has an ``.origin`` file, so that ``setup`` follows a new pin but leaves the user's own files alone.
"""

import os
import shutil
import tarfile
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..errors import SandboxError
from ..system.atomic import write_file
from ..system.locks import locked
from ..system.paths import shipped
from . import firecracker_versions
from .download import Progress, fetch
from .firecracker_versions import BadRuntime, Versions, check

_OWN = "own"
_PROGRAMS = ("firecracker", "jailer")
_PARTS = {"release": _PROGRAMS, "kernel": ("kernel", "initrd")}
_VERSIONS_FORMAT = 1


class Runtime(NamedTuple):
    firecracker: Path
    jailer: Path | None  # Only root uses it.
    kernel: Path
    initrd: Path | None  # Only for a kernel whose drivers are modules.

    def identity(self) -> list[tuple[str, int, int]]:
        """A value that changes when any of the files is replaced."""
        return [(path.name, (status := path.stat()).st_size, status.st_mtime_ns) for path in self if path]


def find_runtime(state: Path) -> Runtime:
    """Raises BadRuntime for files that must not be used, whichever release of ours installed them."""
    folder = _folder(state)
    firecracker, jailer, kernel, initrd = (folder / name for name in Runtime._fields)
    needed = {"Firecracker": firecracker, "A guest kernel": kernel}
    if os.geteuid() == 0:
        needed["Firecracker's jailer"] = jailer
    for what, path in needed.items():
        if not path.is_file():
            raise SandboxError(f"{what} is not installed. Run `jupyter sandbox setup`.")
    runtime = Runtime(
        firecracker, jailer if jailer.is_file() else None, kernel, initrd if initrd.is_file() else None
    )
    try:
        check(versions_of(runtime))
    except BadRuntime as error:
        raise BadRuntime(f"{error} {remedy(folder)}") from None
    return runtime


def versions_of(runtime: Runtime) -> Versions:
    """They are kept beside the files, so that a start runs no further program."""
    file, jailer = runtime.firecracker.with_name("versions.json"), _jailer_in_use(runtime)
    subject = repr([_VERSIONS_FORMAT, runtime.identity(), bool(jailer)])
    with suppress(OSError, msgspec.DecodeError):
        known, versions = msgspec.json.decode(file.read_bytes(), type=tuple[str, Versions])
        if known == subject:
            return versions
    versions = firecracker_versions.read(runtime.firecracker, jailer, runtime.kernel)
    with suppress(OSError):  # Under the machine's service the folder is root's.
        write_file(file, msgspec.json.encode((subject, versions)))
    return versions


def _jailer_in_use(runtime: Runtime) -> Path | None:
    return runtime.jailer if os.geteuid() == 0 else None


def install_runtime(
    state: Path,
    *,
    firecracker: Path | None = None,
    jailer: Path | None = None,
    kernel: Path | None = None,
    initrd: Path | None = None,
    progress: Progress | None = None,
) -> Runtime:
    """Install the given files, and download whatever is missing or out of date. It is safe to repeat.

    Nothing is replaced unless the files that would result may be used together.
    """
    if jailer and not firecracker:
        raise SandboxError("A jailer works only with the Firecracker of its own release. Give both.")
    if initrd and not kernel:
        raise SandboxError("An initrd works only with the guest kernel that it was made for. Give both.")
    folder = _folder(state)
    with locked(folder / "lock"), tempfile.TemporaryDirectory(dir=folder) as temporary:
        work = Path(temporary)
        origins = {part: _OWN for part, given in zip(_PARTS, (firecracker, kernel), strict=True) if given}
        for name, source in zip(Runtime._fields, (firecracker, jailer, kernel, initrd), strict=True):
            if source:
                _copy(source, work / name, name)
        if not firecracker and (pin := _pin_to_download(folder, "release", "firecracker")):
            fetch(pin["url"], pin["checksum"], work / "archive", progress)
            for name in _PROGRAMS:
                _copy(_extract(work / "archive", pin[name]), work / name, name)
            origins["release"] = pin["checksum"]
        if not kernel and (pin := _pin_to_download(folder, "kernel", "kernel")):
            fetch(pin["url"], pin["checksum"], work / "download", progress)
            _copy(work / "download", work / "kernel", "kernel")
            origins["kernel"] = pin["checksum"]
        if origins:
            _check_new(folder, *(work if part in origins else folder for part in _PARTS))
        for part, origin in origins.items():
            _install_part(folder, work, part, origin)
    return find_runtime(state)


def _check_new(folder: Path, release: Path, kernel: Path) -> None:
    jailer = release / "jailer" if (release / "jailer").is_file() else None
    try:
        check(firecracker_versions.read(release / "firecracker", jailer, kernel / "kernel"))
    except BadRuntime as error:
        raise BadRuntime(f"{error} Nothing was installed. {remedy(folder)}") from None


def remedy(folder: Path) -> str:
    """How to get other files than those in ``folder``."""
    return (
        f"For the pinned Firecracker and guest kernel, remove {folder} and run `jupyter sandbox setup`. "
        "Or give `setup` other files of your own."
    )


def read_pins() -> dict[str, Any]:
    return tomllib.loads((shipped("snapshots") / "firecracker.toml").read_text())


def _folder(state: Path) -> Path:
    return state / "runtimes" / "firecracker"


def _pin_to_download(folder: Path, part: str, file: str) -> dict[str, str] | None:
    """The pin to download, unless this part is the user's own or is up to date."""
    note = folder / f"{part}.origin"
    origin = note.read_text() if note.is_file() and (folder / file).is_file() else None
    if origin == _OWN:
        return None
    machine = os.uname().machine
    if machine not in (pins := read_pins()):
        raise SandboxError(f"Firecracker does not run on {machine}. Use gVisor on this machine.")
    pin: dict[str, str] = pins[machine][part]
    return None if origin == pin["checksum"] else pin


def _extract(archive: Path, member: str) -> Path:
    target = archive.with_name(f"extracted-{os.path.basename(member)}")
    with tarfile.open(archive) as tar, open(target, "wb") as file:
        if member not in tar.getnames() or (source := tar.extractfile(member)) is None:
            raise SandboxError(f"Firecracker's release archive lacks {member}. Give `setup` your own files.")
        shutil.copyfileobj(source, file)
    return target


def _install_part(folder: Path, work: Path, part: str, origin: str) -> None:
    """Move the files of one part out of ``work``, and remove those that it now lacks."""
    (folder / f"{part}.origin").unlink(missing_ok=True)
    for name in _PARTS[part]:
        if (work / name).exists():
            (work / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
    (folder / f"{part}.origin").write_text(origin)


def _copy(source: Path, target: Path, name: str) -> None:
    """Not a link, because root runs these programs and a link's target could change later."""
    try:
        shutil.copyfile(source, target)
        status = source.stat()
    except OSError as error:
        raise SandboxError(f"Cannot take {source} as the {name}: {error.strerror or error}.") from None
    # With the source's times, installing the same file again leaves `Runtime.identity` and snapshots valid.
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    target.chmod(0o755 if name in _PROGRAMS else 0o644)  # A jailed VMM runs as another user.
