"""The store of snapshots: each is built once, and restored only while all that it loaded is unchanged.

    snapshots/KEY/lock             held while building
    snapshots/KEY/BUILD/           the backend's files
    snapshots/KEY/BUILD/checksums  of the loaded files; read only when a stamp in the manifest differs
    snapshots/KEY/BUILD/warmed     checksums of what the last cold start loaded, for the next one to reuse
    snapshots/KEY/BUILD/manifest   written last; each sandbox holds a shared lock on it

A build that was killed has no manifest. A stale one stays until its last sandbox has ended.
A *cold* build holds no saved guest: each of its sandboxes boots, and is then warmed.
"""

import hashlib
import logging
import os
import platform
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from ..errors import Code, SandboxError
from ..images import stamps
from ..images.checksums import Watched
from ..images.host import HOME, LAYER, MATPLOTLIB, TOOLS, USER, Image, within
from ..ipc.link import Link
from ..protocol.agent import Warm
from ..system import locks
from ..system.atomic import write_file
from ..system.logs import ignoring
from ..system.paths import private_directory, remove_tree, shipped
from .base import Backend, Shape

_log = logging.getLogger(__name__)

_FORMAT = 2
_ATTEMPTS = 3  # Builds to try while the environment keeps changing under them.
_WARM_FACTOR = 5  # Importing heavy packages takes several times a backend's patience.
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")
_UNUSED = 14 * 24 * 3600  # Seconds after which `gc` drops a snapshot that nothing has restored.
_CHANGING = "The Python environment keeps changing. Try again once the install has ended."


class ImageChanged(SandboxError):
    """The environment is no longer as the image describes it. A caller may load the image again."""


class _Manifest(msgspec.Struct):
    loaded: stamps.Stamps  # Host files that the snapshot holds a copy of, or has open.
    own: stamps.Stamps  # The snapshot's own files: a damaged snapshot is stale too.


class Snapshot:
    """A finished build, which is kept on the disk for as long as this object's process lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warmed = Watched()
        self._file = open(folder / "manifest", "rb")  # noqa: SIM115
        try:
            if not locks.acquire(self._file, shared=True, timeout=0):
                raise BlockingIOError("the snapshot is being removed")
            self._manifest = msgspec.json.decode(self._file.read(), type=_Manifest)
        except BaseException:
            self.close()
            raise

    def is_stale(self) -> bool:
        if stamps.first_change(self._manifest.own) or self._warmed.first_change():
            return True
        if not stamps.first_change(self._manifest.loaded):
            return False
        loaded = Watched.load(self.folder / "checksums")
        if loaded is None or loaded.first_change(self.folder / "checksums"):
            return True
        self._manifest.loaded = loaded.stamps
        return False

    def loaded(self) -> Watched:
        """The host's files that the guest holds, as they were when it loaded them."""
        return (Watched.load(self.folder / "checksums") or Watched(self._manifest.loaded)) | self._warmed

    def warm(self, backend: Backend, image: Image, shape: Shape, control: socket.socket) -> None:
        """For a cold start: bring the guest to where a restored one is. It goes stale as a snapshot does."""
        known = Watched.load(self.folder / "warmed")
        self._warmed = Watched.take(_warm(backend, image, shape, control), known)
        if self._warmed != known:
            with ignoring(_log, "save the checksums of a cold start", OSError):
                self._warmed.save(self.folder / "warmed")

    def discard(self) -> None:
        """Never restore this one again. The manifest stays, empty, because its locks keep files in use."""
        with suppress(FileNotFoundError):
            os.truncate(self.folder / "manifest", 0)

    def close(self) -> None:
        self._file.close()


def home_of(backend: Backend, image: Image, shape: Shape, state: Path) -> Path:
    return state / "snapshots" / f"{backend.name}-{_key(backend, image, shape)}"


def checkpoint_key(backend: Backend, image: Image, shape: Shape) -> str:
    """A checkpoint can be restored only where this is the same. More memory may be why one is wanted."""
    sizeless = replace(shape, memory=None, microvm_memory=None)
    return _key(backend, image, shape if backend.fixes_memory else sizeless)


def is_ready(home: Path) -> bool:
    """Whether ``ensure`` would return without building."""
    if found := _find(home):
        found.close()
    return bool(found)


def ensure(backend: Backend, image: Image, shape: Shape, state: Path) -> Snapshot:
    """A fresh snapshot. Builds one, or waits for whoever is building it, if there is none."""
    home = home_of(backend, image, shape, state)
    if found := _find(home):
        return found
    with locks.locked(home / "lock"):
        seen = Watched()
        for _ in range(_ATTEMPTS):
            if found := _find(home):
                return found
            if Watched(image.stamps, image.checksums).first_change():  # Any build of it would be stale.
                raise ImageChanged(_CHANGING)
            _drop_builds(home, keep_fresh=True)
            _log.debug("Building a snapshot in %s.", home)
            seen = _build(backend, image, shape, home / f"{time.time_ns():x}", seen)
        if found := _find(home):
            return found
    raise SandboxError(_CHANGING)


def collect(state: Path) -> list[Path]:
    """Remove the snapshots that are stale, unfinished or long unused. Returns their folders."""
    dropped = []
    for home in state.glob("snapshots/*"):
        with ignoring(_log, f"clean {home}", OSError), open(home / "lock", "a") as lock:
            if locks.acquire(lock, timeout=0):
                dropped += _drop_builds(home, keep_fresh=time.time() - home.stat().st_mtime < _UNUSED)
    return dropped


def _key(backend: Backend, image: Image, shape: Shape) -> str:
    with open("/proc/cpuinfo", "rb") as file:
        first_cpu = file.read(8192).partition(b"\n\n")[0].splitlines()
    facts = (b"vendor", b"cpu family", b"model", b"stepping", b"microcode", b"flags", b"Features", b"CPU ")
    cpu = [line for line in first_cpu if line.startswith(facts)]
    parts = [_FORMAT, backend.identity(image, shape), image.digest(), shape, cpu, platform.release()]
    return hashlib.sha256(msgspec.json.encode([*parts, str(shipped("guest"))])).hexdigest()[:24]


def _open_fresh(folder: Path) -> Snapshot | None:
    with suppress(OSError, msgspec.DecodeError):
        snapshot = Snapshot(folder)
        if not snapshot.is_stale():
            return snapshot
        snapshot.close()
    return None


def _find(home: Path) -> Snapshot | None:
    for manifest in sorted(home.glob("*/manifest"), reverse=True):
        if snapshot := _open_fresh(manifest.parent):
            os.utime(home)
            return snapshot
    return None


def _drop_builds(home: Path, keep_fresh: bool) -> list[Path]:
    """Called with the builder's lock held, so a build without a manifest is an abandoned one."""
    dropped = []
    for folder in filter(Path.is_dir, list(home.iterdir())):
        if keep_fresh and (snapshot := _open_fresh(folder)):
            snapshot.close()
            continue
        with open(folder / "manifest", "a") as manifest:
            if locks.acquire(manifest, timeout=0):
                remove_tree(folder)
                dropped.append(folder)
    return dropped


def kernel_environment(image: Image, shape: Shape) -> dict[str, str]:
    """The variables that the kernel's process starts with."""
    if image.root:
        folders = [*image.env["PATH"].split(":"), f"{HOME}/.local/bin"]
    else:
        folders = [f"{image.prefix}/bin", f"{HOME}/.local/bin", *_SYSTEM_PATH]
    return {
        "SHELL": "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh",
        "LANG": "C.UTF-8",
        **image.env,
        "PATH": ":".join(dict.fromkeys([f"{TOOLS}/bin", f"{LAYER}/bin", *folders])),
        "HOME": HOME,
        "USER": USER,
        "LOGNAME": USER,
        "VIRTUAL_ENV": LAYER,
        "MPLCONFIGDIR": MATPLOTLIB,  # Keeps the font cache in the snapshot.
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PYDEVD_DISABLE_FILE_VALIDATION": "1",
        "UV_PROJECT_ENVIRONMENT": f"{TOOLS}/environment",  # It stands for LAYER: see guest/tools/uv.py.
        "UV_LINK_MODE": "copy",  # uv's cache is on another mount than LAYER.
        # The guest's inotify never hears of the host's edits. guest/kernel/startup.py handles other watchers.
        "WATCHFILES_FORCE_POLLING": "true",
        "CHOKIDAR_USEPOLLING": "true",
        "WATCHPACK_POLLING": "true",
        **shape.env,
    }


def _warm(backend: Backend, image: Image, shape: Shape, control: socket.socket) -> list[str]:
    """Have a guest that has just booted start its kernel. Returns the host's files that it has loaded."""
    env = kernel_environment(image, shape)
    for name, folder in backend.search_paths.items():
        env[name] = ":".join(filter(None, (folder, env.get(name))))
    link: Link[None] = Link(control, "guest", descriptors=False)
    try:
        request = Warm(f"{LAYER}/bin/python", image.prefix, env, shape.preload)
        warmed = link.call(request, backend.patience * _WARM_FACTOR)
    except SandboxError as error:
        if error.code is Code.FAILED:
            raise SandboxError(f"ipykernel did not start in the sandbox: {error}.") from error
        raise SandboxError(f"{backend.title} did not start.") from error
    if image.root:  # A Docker image never changes, and its paths mean nothing on the host.
        return []
    mirrored = (*image.system, *image.environment)
    return [name for name in warmed.files if within(os.path.realpath(name), mirrored)]


def _build(backend: Backend, image: Image, shape: Shape, folder: Path, before: Watched) -> Watched:
    """Try one build. Returns the files that it loaded, which the next attempt gets as ``before``.

    A file whose change time moves during a build may have been written after the guest read it. The build
    is kept only if that file has the checksum that it had just before, which a first attempt cannot know.
    """
    loaded: list[str] = []

    def warm(control: socket.socket) -> None:
        loaded.extend(_warm(backend, image, shape, control))

    began = stamps.now()
    private_directory(folder)
    try:
        backend.build(image, shape, folder, warm)
        files = Watched.take([*loaded, *backend.sources(shape), *map(str, shipped("guest").rglob("*.py"))])
        for name in stamps.changed_since(files.stamps, began):
            if name not in before.checksums or before.checksums[name] != files.checksums.get(name):
                remove_tree(folder)
                return files
        own = [str(path) for path in (*folder.glob("*"), *folder.glob("*/*")) if path.is_file()]
        for name in own:
            with open(name, "rb") as file:
                os.fdatasync(file)  # After a power cut, the manifest must not vouch for lost pages.
        watched = Watched(image.stamps, image.checksums) | files
        watched.save(folder / "checksums")
        write_file(folder / "manifest", msgspec.json.encode(_Manifest(watched.stamps, stamps.take(own))))
        return files
    except BaseException:
        remove_tree(folder)
        raise
