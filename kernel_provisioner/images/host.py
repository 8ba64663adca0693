"""The ``host`` image: a description of what a sandbox sees of this machine. Nothing is copied."""

import glob
import hashlib
import os
import subprocess
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from ..errors import SandboxError
from ..system.atomic import write_file
from ..system.paths import private_directory, shipped
from . import etc, stamps
from .checksums import Watched

USER = "sandbox"
HOME = f"/home/{USER}"
LAYER = "/opt/sandbox-env"
"""A virtual environment on top of the host's. It is scratch space, and is where pip installs."""
TOOLS = "/run/sandbox-tools"
"""In the guest's memory, and so one kernel's own: launchers, and what a claim brings. See guest/tools/."""
MATPLOTLIB = "/run/kernel/matplotlib"

_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_OLDEST_PYTHON = [3, 9]
_PROBE_TIMEOUT = 120  # Seconds: an environment on a network disk can be slow to list.
_MAX_LINKS = 40  # As in Linux.


class Image(msgspec.Struct, frozen=True):
    """All paths are absolute. In the ``host`` image they are the same in the guest as on the host."""

    python: str
    """The interpreter's real path, which runs the agent."""
    prefix: str
    system: tuple[str, ...]
    """The real paths of the system's programs. In a Docker image, each top-level folder and file."""
    environment: tuple[str, ...]
    """The Python environment: real paths of folders and files. Some may lie beneath ``system``."""
    links: dict[str, str]
    """Symbolic links to make: those that lead to the paths above, and those of ``LAYER``."""
    files: dict[str, bytes]
    """Files to make: /etc, and ``LAYER`` as it starts out. Those in a ``bin`` folder are executable."""
    editable: tuple[str, ...]
    """The sources of editable installs. They are not in the image, but are shared through the files gate."""
    on_path: tuple[str, ...]
    """Those sources that are on ``sys.path`` themselves."""
    prefixes: tuple[str, ...]
    """The folders from which the host runs Python."""
    preload: tuple[str, ...]
    """What ``preload = "auto"`` means here."""
    stamps: stamps.Stamps
    """These stamps change when a package is installed, upgraded or removed."""
    unused: tuple[str, ...] = ()
    """Beneath ``environment``, and not worth copying: the packages of a virtual environment's base Python."""
    root: str = ""
    """The folder on the host where a Docker image is unpacked.

    Only paths from ``system`` may be joined to it. Any other path may pass through the image's symbolic
    links, which could lead anywhere on the host.
    """
    id: str = "host"
    """A Docker image's digest."""
    env: dict[str, str] = {}
    """A Docker image's variables."""
    notes: tuple[str, ...] = ()
    """Warnings for the first cell that this image may be out of date."""
    checksums: dict[str, str] = {}
    """Those of the files among ``stamps``."""

    def agent_env(self) -> dict[str, str]:
        """The variables that the agent starts with. Its Python may need the image's to find libraries."""
        loader = {name: value for name, value in self.env.items() if name == "LD_LIBRARY_PATH"}
        return {"PATH": "/usr/bin:/bin", "HOME": "/root", **loader}

    def digest(self) -> str:
        """A hash of the image's layout. It stays the same when packages change."""
        layout = msgspec.structs.replace(self, stamps={}, checksums={}, notes=())
        return hashlib.sha256(msgspec.json.encode(layout)).hexdigest()

    def write(self, root: Path, beneath: str = "/") -> None:
        """Make the ``files`` and ``links`` that lie beneath one guest folder in the new folder ``root``."""
        for name in (*self.files, *self.links):
            if not within(name, [beneath]):
                continue
            path = root / os.path.relpath(name, beneath)
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in self.links:
                path.symlink_to(self.links[name])
            else:
                path.write_bytes(self.files[name])
                path.chmod(0o755 if path.parent.name == "bin" else 0o644)


class _Facts(msgspec.Struct):
    """What snapshots/probe.py prints."""

    version: list[int]
    executable: str
    base_executable: str
    prefix: str
    base_prefix: str
    path: list[str]
    sites: list[str]
    possible_sites: list[str]
    editable: list[str]
    pip: list[str]
    purelib: str
    installed: dict[str, str]


def load(python: str, home: str, state: Path) -> Image:
    """Return the image for an interpreter. The interpreter is run only if its environment has changed."""
    name = hashlib.sha256(os.fsencode(f"{python}\0{home}\0{__file__}")).hexdigest()[:24]
    kept = state / "images" / f"host-{name}.json"
    with suppress(OSError, msgspec.DecodeError):
        image = msgspec.json.decode(kept.read_bytes(), type=Image)
        if not stamps.first_change(image.stamps):
            return image
    began = stamps.now()
    image = _describe(_probe(python, home), home)
    if not stamps.changed_since(image.stamps, began):
        private_directory(kept.parent)
        write_file(kept, msgspec.json.encode(image))
    return image


@cache
def _recipe() -> dict[str, list[str]]:
    return tomllib.loads((shipped("snapshots") / "host.toml").read_text())


def preloadable() -> list[str]:
    return _recipe()["preload"]


def _probe(python: str, home: str) -> _Facts:
    wanted = ["ipykernel", *(name.partition(".")[0] for name in _recipe()["preload"])]
    try:
        result = subprocess.run(
            [python, shipped("snapshots") / "probe.py", *wanted],
            env={"HOME": home, "PATH": os.environ.get("PATH", os.defpath), "LANG": "C.UTF-8"},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(
            f"Cannot run the kernel's Python, {python}: {error}. If that environment has moved, write the "
            "kernel again with `jupyter sandbox install`."
        ) from error
    try:
        facts = msgspec.json.decode(result.stdout.rstrip().rpartition(b"\n")[2], type=_Facts)
    except msgspec.DecodeError:
        said = result.stderr.decode(errors="replace").strip()[-500:]
        raise SandboxError(
            f"{python} could not describe its environment. The kernel needs Python 3.9 or later. {said}"
        ) from None
    if facts.version < _OLDEST_PYTHON:
        raise SandboxError(f"{python} is too old. The kernel needs Python 3.9 or later.")
    if "ipykernel" not in facts.installed:
        raise SandboxError(f"{python} has no ipykernel. Run `{python} -m pip install ipykernel`.")
    return facts


def within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def outermost(paths: Iterable[str]) -> tuple[str, ...]:
    """The paths that lie beneath no other, sorted."""
    kept: list[str] = []
    for path in sorted(set(paths)):
        if not within(path, kept):
            kept.append(path)
    return tuple(kept)


def _follow(path: str, links: dict[str, str]) -> str:
    """Resolve ``path``, and add each link that it passes to ``links``, so that the guest gets them too."""
    reached, ahead, followed = "/", path.split("/"), 0
    while ahead:
        step = os.path.normpath(os.path.join(reached, ahead.pop(0)))
        if os.path.islink(step) and followed < _MAX_LINKS:
            target = links[step] = os.readlink(step)
            ahead[:0] = target.split("/")
            reached, followed = "/" if target.startswith("/") else reached, followed + 1
        else:
            reached = step
    return reached


def _describe(facts: _Facts, home: str) -> Image:
    recipe = _recipe()
    links: dict[str, str] = {}

    def mirrored(paths: Iterable[str]) -> tuple[str, ...]:
        return outermost(_follow(path, links) for path in paths if os.path.exists(path))

    prefixes = outermost({facts.prefix, facts.base_prefix} - set(_SYSTEM_PREFIXES))
    parts = [f"{prefix}/{part}" for prefix in {facts.prefix, facts.base_prefix} for part in recipe["prefix"]]
    # With a Python installed in ~/.local, this part is where programs keep their keyrings and tokens.
    parts = [part for part in parts if os.path.realpath(part) != os.path.realpath(f"{home}/.local/share")]
    system = mirrored(path for pattern in recipe["system"] for path in etc.matches(pattern))
    standard = [entry for entry in facts.path if within(os.path.realpath(entry), system)]
    environment = mirrored(
        [facts.executable, facts.base_executable, *facts.sites, *facts.pip, *standard]
        + [part for part in parts if within(part, prefixes)]
    )
    inside = (*system, *environment)
    outside = [each for each in (*facts.path, *facts.editable) if not within(os.path.realpath(each), inside)]
    on_path = tuple(each for each in facts.path if each in outside)
    settings = etc.collect(recipe["settings"], recipe["administration"], without=inside)
    etc_files, etc_links = _etc(recipe)
    etc_files = {name: data for name, data in settings.files.items() if name not in etc_links} | etc_files
    etc_links = {name: to for name, to in settings.links.items() if name not in etc_files} | etc_links
    layer_files, layer_links = layer(
        facts.base_executable, facts.version, facts.purelib, facts.sites, facts.pip, on_path
    )
    base_site = os.path.realpath(f"{facts.base_prefix}/{facts.purelib}")
    used = map(os.path.realpath, (*facts.path, *facts.sites, *facts.editable))
    paths = [
        *(__file__, *(str(shipped("snapshots") / name) for name in ("host.toml", "probe.py"))),
        *(facts.executable, f"{facts.prefix}/pyvenv.cfg", "/etc/ld.so.cache", "/opt", "/usr/local"),
        *(etc.__file__, *settings.watched),
        *(*recipe["copied"], *recipe["certificates"], *facts.possible_sites),
        *(path for site in facts.sites for path in glob.glob(f"{glob.escape(site)}/*.pth")),
    ]
    watched = Watched.take(paths)
    return Image(
        python=facts.base_executable,
        prefix=facts.prefix,
        system=system,
        environment=environment,
        links={name: links[name] for name in sorted(links) if not within(name, inside)}
        | etc_links
        | layer_links,
        files=etc_files | layer_files,
        editable=outermost(outside),
        on_path=on_path,
        prefixes=outermost(map(os.path.realpath, (*prefixes, *facts.sites))),
        preload=tuple(
            name
            for name in recipe["preload"]
            if (place := facts.installed.get(name.partition(".")[0]))
            and within(os.path.realpath(place), inside)
        ),
        stamps=watched.stamps,
        checksums=watched.checksums,
        unused=() if any(within(each, [base_site]) for each in used) else (base_site,),
    )


def generated_etc() -> tuple[dict[str, bytes], dict[str, str]]:
    """The files and links that every image gets: the kernel's user, and DNS through the network gate."""
    generated = {
        "passwd": f"root:x:0:0:root:/root:/bin/sh\n{USER}:x:1000:1000:Sandbox:{HOME}:/bin/sh\n"
        "nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
        "group": f"root:x:0:\n{USER}:x:1000:\nnogroup:x:65534:\n",
        "hostname": "sandbox\n",
        "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
        "resolv.conf": "nameserver 127.0.0.1\noptions no-aaaa\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
    }
    files = {f"/etc/{name}": text.encode() for name, text in generated.items()}
    return files, {"/etc/mtab": "/proc/mounts", "/var/tmp": "/tmp"}


def certificates() -> bytes:
    """The bundle of public certificate authorities that this machine trusts."""
    found = next(filter(os.path.isfile, _recipe()["certificates"]), None)
    return Path(found).read_bytes() if found else b""


def _etc(recipe: dict[str, list[str]]) -> tuple[dict[str, bytes], dict[str, str]]:
    files, links = generated_etc()
    for name in recipe["copied"]:
        with suppress(OSError):
            files[name] = Path(name).read_bytes()
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    files[bundle] = certificates()
    links["/etc/gitconfig"] = f"{TOOLS}/gitconfig"
    return files, {name: bundle for name in recipe["certificates"] if name != bundle} | links


def layer(
    python: str,
    version: Sequence[int],
    purelib: str,
    sites: list[str],
    wheels: list[str],
    on_path: Iterable[str] = (),
) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return the files and links of ``LAYER``, the virtual environment that pip installs into.

    pip changes nothing outside its own environment, so a package upgraded here shadows the host's copy.
    """
    major, minor = version[:2]
    sites = [f"import site; site.addsitedir({folder!a})" for folder in sites]
    # A plain .pth line is skipped if its folder is missing, as these are when the snapshot is taken.
    sites += [f"import sys; {folder!a} in sys.path or sys.path.append({folder!a})" for folder in on_path]
    pip = f'#!/bin/sh\nexec {LAYER}/bin/python -m pip "$@"\n'
    texts = {
        "pyvenv.cfg": f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n",
        # Last in the alphabet, so that what is installed here comes first on sys.path.
        f"{purelib}/~host.pth": "\n".join([*sites, *wheels]) + "\n",
        "bin/pip": pip,
        "bin/pip3": pip,
    }
    links = {
        "bin/python": python,
        f"bin/python{major}": "python",
        f"bin/python{major}.{minor}": "python",
        "lib64": "lib",
    }
    return (
        {f"{LAYER}/{name}": os.fsencode(text) for name, text in texts.items()},
        {f"{LAYER}/{name}": target for name, target in links.items()},
    )
