"""Layers and archives made on the spot, with no engine and no registry."""

import gzip
import hashlib
import importlib.metadata
import io
import json
import os
import platform
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

from packaging.requirements import Requirement

from kernel_provisioner.images.disk.libraries import add_libraries
from kernel_provisioner.images.disk.tree import Tree

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"
BASE, VENV = "/opt/python", "/srv/venv"
SITE = f"{VENV}/lib/{PYTHON}/site-packages"
ENV = [f"PATH={VENV}/bin:/usr/bin:/bin", f"LD_LIBRARY_PATH={BASE}/lib"]

_PROGRAMS = ("/bin/sh", "cat", "env", "grep", "id", "ls", "mkdir", "rm", "sleep", "whoami")
_OPTIONAL = {"debugpy", "jedi"}  # Large, and ipykernel starts without them.
_UNNEEDED = {"site-packages", "test", "tests", "idlelib", "lib2to3", "tkinter", "ensurepip", "sample_data"}


def member(name, kind=tarfile.REGTYPE, content=b"", **fields):
    """One entry of a layer. A link's ``content`` is its target."""
    info = tarfile.TarInfo(name)
    info.type, info.mode = kind, 0o755
    if kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
        info.linkname, content = content, b""
    info.size = len(content)
    for field, value in fields.items():
        setattr(info, field, value)
    return info, content


def file(name, content=b"", **fields):
    return member(name, tarfile.REGTYPE, content, **fields)


def folder(name, **fields):
    return member(name, tarfile.DIRTYPE, **fields)


def link(name, target):
    return member(name, tarfile.SYMTYPE, target)


def hard_link(name, target):
    return member(name, tarfile.LNKTYPE, target)


def layer(*members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for info, content in members:
            tar.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def configuration(layers, env=ENV, architecture=ARCHITECTURE, **config):
    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    described = {"architecture": architecture, "os": "linux", "config": {"Env": env, **config}}
    return json.dumps(described | {"rootfs": rootfs}).encode()


def docker_archive(layers, **config):
    """As ``docker save`` writes one."""
    names = [f"{number}/layer.tar" for number in range(len(layers))]
    manifest = json.dumps([{"Config": "config.json", "Layers": names}]).encode()
    settings = file("config.json", configuration(layers, **config))
    return layer(*map(file, names, layers), settings, file("manifest.json", manifest))


def oci_blobs(layers, compress=gzip.compress, **config):
    """The descriptor of an image's manifest, and each of its blobs by digest."""
    blobs = {}

    def add(kind, content):
        blobs[digest(content)] = content
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": digest(content), "size": len(content)}

    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add("config.v1+json", configuration(layers, **config)),
        "layers": [add("layer.v1.tar+gzip", compress(each)) for each in layers],
    }
    return add("manifest.v1+json", json.dumps(manifest).encode()), blobs


def oci_archive(manifests, blobs):
    index = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
    stored = (file(f"blobs/{name.replace(':', '/')}", content) for name, content in blobs.items())
    return layer(file("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'), file("index.json", index), *stored)


def python_layer(*packages):
    """This machine's Python in ``BASE``, a virtual environment with ``packages``, and a few programs."""
    real = os.path.realpath(sys._base_executable)
    sources = {f"{BASE}/bin/{PYTHON}": real}
    _gather(sources, Path(sysconfig.get_path("stdlib")), f"{BASE}/lib/{PYTHON}")
    for name, source in _distributions(packages).items():
        _gather(sources, source, f"{SITE}/{name}")
    system = Tree()
    programs = [system.follow(shutil.which(name, path=os.defpath)) for name in _PROGRAMS]
    add_libraries(system, [*programs, real, *(each for each in sources.values() if ".so" in each)])
    for path, _ in system.host_files():
        if "/libpython" in path:
            sources[f"{BASE}/lib/{os.path.basename(path)}"] = path
        elif path.startswith(("/usr/", "/lib", "/bin/")) and "-packages/" not in path:
            sources[path] = path
    made = [
        *(
            link(path, os.readlink(path))
            for path in system.links()
            if path.startswith(("/usr", "/lib", "/b"))
        ),
        *(link(f"{VENV}/bin/{name}", f"{BASE}/bin/{PYTHON}") for name in ("python", "python3")),
        file(f"{VENV}/pyvenv.cfg", f"home = {BASE}/bin\n".encode()),
        file("/etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n"),
    ]
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", dereference=True, format=tarfile.GNU_FORMAT) as tar:
        for name, source in sources.items():
            tar.add(source, name)
        for info, content in made:
            info.name = info.name.lstrip("/")
            tar.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def _gather(sources, source, target):
    if source.is_file() and ".opt-" not in source.name:
        sources[target] = str(source)
    elif source.is_dir() and source.name not in _UNNEEDED and not source.name.startswith("config-"):
        for child in source.iterdir():
            _gather(sources, child, f"{target}/{child.name}")


def _distributions(packages):
    found, wanted, seen = {}, list(packages), set(_OPTIONAL)
    while wanted:
        distribution = importlib.metadata.distribution(wanted.pop())
        if distribution.name.lower() not in seen:
            seen.add(distribution.name.lower())
            for name in {each.parts[0] for each in distribution.files} - {"..", "__pycache__"}:
                found[name] = Path(distribution.locate_file(name))
            needs = map(Requirement, distribution.requires or [])
            wanted += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def pretend_python(*packages, prefix="usr/local", name="python3.12"):
    """The members of a layer that looks like a Python installation, and cannot run."""
    return [
        file(f"{prefix}/bin/{name}", b"\x7fELF"),
        link(f"{prefix}/bin/python3", name),
        file(f"{prefix}/lib/{name}/os.py"),
        *(file(f"{prefix}/lib/{name}/site-packages/{package}/__init__.py") for package in packages),
    ]
