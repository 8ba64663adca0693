"""QEMU, two arm64 kernels and a disk with Debian, fetched into a cache outside the checkout."""

import compileall
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernel_provisioner.runtimes.distribution import this_machine
from kernel_provisioner.system.locks import locked
from tests.initrd import copy_modules
from tests.kernels import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jupyter-sandbox-tests", "arm64-1")
TOOLS = CACHE / "tools"
KERNELS = {"4k": CACHE / "arm64", "16k": CACHE / "arm64-16k"}  # By page size. Each has its flavour's name.
SITE_PACKAGES = "opt/venv/lib/python3.11/site-packages"

_REQUIREMENTS = ROOT / "requirements-dev.txt"
_PACKAGES = """
    apt base-files bash ca-certificates coreutils curl dash diffutils dpkg e2fsprogs findutils git grep gzip
    iproute2 libc-bin libstdc++6 mawk mount ncurses-bin netbase procps python3 python3-venv runc
    runsc/bookworm-backports sed shellcheck tar tzdata util-linux
"""
SYSTEM = CACHE / f"system-{hashlib.sha256(_PACKAGES.encode() + _REQUIREMENTS.read_bytes()).hexdigest()[:12]}"

_MODULES = "virtio_mmio virtio_blk crc32c_generic ext4 fuse overlay tun veth"
_UNUSED = ("jupyterlab", "playwright", "ruff", "librt")  # Large, and for browsers or linting alone.
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def environment():
    """This process's environment, with the fetched programs within reach."""
    return {
        **os.environ,
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin:{TOOLS}/usr/bin",
        "LD_LIBRARY_PATH": f"{TOOLS}/usr/lib/x86_64-linux-gnu:{TOOLS}/lib/x86_64-linux-gnu",
    }


def fetch():
    """Fill the cache. Safe to repeat, and to run twice at once."""
    steps = {TOOLS: _tools, **dict.fromkeys(KERNELS.values(), _kernel), SYSTEM: _system}
    with locked(CACHE / "lock"):
        for target, step in steps.items():
            if not target.exists():
                print(f"Fetching {target}", flush=True)
                with tempfile.TemporaryDirectory(dir=CACHE) as work:
                    made = Path(work, target.name)
                    made.mkdir()
                    step(Path(work), made)
                    made.rename(target)


def make_disk(folder, disk, size):
    subprocess.run(["mke2fs", "-qFt", "ext4", "-d", folder, disk, size], env=environment(), check=True)


def _apt(work, architecture, program, *arguments):
    """Run apt with sources, lists and downloads of its own. For arm64, it takes nothing to be installed."""
    state = CACHE / f"apt-{architecture}"
    for folder in (work / "archives/partial", state / "lists/partial"):
        folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "Dir::Etc::sourcelist": state / "sources.list",
        "Dir::Etc::sourceparts": "-",
        "Dir::State::lists": state / "lists",
        "Dir::Cache": work,
        "Debug::NoLocking": "true",
        "APT::Sandbox::User": "root",
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        **({"Dir::State::status": os.devnull} if architecture == "arm64" else {}),
    }
    options = [f"-o{name}={value}" for name, value in settings.items()]
    if not (work / "updated").exists():
        source = f"deb [signed-by={_KEYRING}] {this_machine().mirrors[0]}"
        (state / "sources.list").write_text(f"{source} bookworm main\n{source} bookworm-backports main\n")
        subprocess.run(["apt-get", "-qq", *options, "update"], check=True)
        (work / "updated").touch()
    command = [program, *options, *arguments]
    return subprocess.run(command, cwd=work, check=True, stdout=subprocess.PIPE, text=True).stdout


def _unpack(work, target):
    for package in work.rglob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, target], check=True)


def _unpack_with_dependencies(work, architecture, target, *wanted):
    flags = ["--yes", "--download-only", "--reinstall", "--no-install-recommends"]
    _apt(work, architecture, "apt-get", "install", *flags, *wanted)
    _unpack(work, target)


def _tools(work, made):
    wanted = ["qemu-system-arm", "qemu-system-common", "qemu-system-data"]
    _unpack_with_dependencies(work, "amd64", made, "-t", "bookworm-backports", *wanted)


def _kernel(work, made):
    """A Debian kernel, BusyBox, and ``_MODULES`` with their dependencies in loading order."""
    newest = ("-t", "bookworm-backports")
    depends = _apt(work, "arm64", "apt-cache", *newest, "depends", f"linux-image-{made.name}")
    _apt(work, "arm64", "apt-get", "download", depends.split("Depends:")[1].split()[0], "busybox-static")
    _unpack(work, work / "tree")
    shutil.copy(next(work.glob("tree/boot/vmlinuz-*")), made / "vmlinuz")
    shutil.copy(work / "tree/bin/busybox", made)
    copy_modules(work, made, _MODULES)


def _system(work, made):
    """No package's scripts can run here, so the little that the tests need of them is done by hand."""
    root = work / "root"
    _unpack_with_dependencies(work, "arm64", root, *_PACKAGES.split())
    for name in ("bin", "sbin", "lib"):
        shutil.copytree(root / name, root / "usr" / name, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(root / name)
        (root / name).symlink_to(f"usr/{name}")
    (root / "usr/bin/awk").symlink_to("mawk")
    authorities = root.glob("usr/share/ca-certificates/mozilla/*.crt")
    files = {
        "etc/passwd": "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
        "etc/group": "root:x:0:\nnogroup:x:65534:\n",
        "etc/hosts": "127.0.0.1 localhost arm64\n::1 localhost\n",
        "etc/resolv.conf": "",
        "etc/ssl/certs/ca-certificates.crt": "".join(path.read_text() for path in authorities),
        "opt/venv/pyvenv.cfg": "home = /usr/bin\ninclude-system-site-packages = false\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    _environment(work, root)
    for folder in ("usr/lib/python3.11", SITE_PACKAGES):  # The emulated machine would take minutes.
        compileall.compile_dir(root / folder, quiet=2, stripdir=root, prependdir="/")
    make_disk(root, made / "disk", "12G")


def _environment(work, root):
    lines = _REQUIREMENTS.read_text().splitlines(keepends=True)
    (work / "wanted.txt").write_text("".join(line for line in lines if line.split("==")[0] not in _UNUSED))
    target = ["--python-platform", "aarch64-manylinux_2_36", "--target", root / SITE_PACKAGES]
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--link-mode", "copy"]
    subprocess.run([*install, *target, "--requirements", work / "wanted.txt"], check=True)
    for name in ("bin", "share", "etc"):
        (root / SITE_PACKAGES / name).rename(root / "opt/venv" / name)
    for script in (root / "opt/venv/bin").iterdir():
        if (code := script.read_bytes()).startswith(b"#!"):
            script.write_bytes(b"#!/opt/venv/bin/python\n" + code.partition(b"\n")[2])
    for name in ("python", "python3"):
        (root / "opt/venv/bin" / name).symlink_to("/usr/bin/python3.11")
