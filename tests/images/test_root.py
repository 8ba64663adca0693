"""Finding an image's Python without running it, and making a sandbox's root of the image."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernel_provisioner.backends.base import Shape
from kernel_provisioner.backends.gvisor import spec, stage
from kernel_provisioner.backends.snapshots import kernel_environment
from kernel_provisioner.errors import SandboxError
from kernel_provisioner.images import disk
from kernel_provisioner.images.host import LAYER, TOOLS
from tests.images.samples import file, folder, link, pretend_python

ELF = b"\x7fELF"
DEBIAN = [
    *pretend_python(prefix="usr", name="python3.11"),
    link("bin", "usr/bin"),
    file("usr/lib/python3.11/site.py", b"'dist-packages'"),
    file("usr/lib/python3/dist-packages/numpy/__init__.py"),
]


def venv(python, more=b""):
    config = file("venv/pyvenv.cfg", b"home = /usr/bin\n" + more)
    return [*DEBIAN, config, python, folder("venv/lib/python3.11/site-packages/ipykernel")]


def sites(image):
    (text,) = [content for name, content in image.files.items() if name.endswith(".pth")]
    return [line.split("'")[1] if "'" in line else line for line in text.decode().splitlines()]


@pytest.mark.parametrize(
    ("members", "config", "python", "prefix", "expected"),
    [
        pytest.param(
            pretend_python("ipykernel"),
            {},
            *("/usr/local/bin/python3.12", "/usr/local", ["/usr/local/lib/python3.12/site-packages"]),
            id="official",
        ),
        pytest.param(
            [*DEBIAN, folder("usr/local/lib/python3.11/dist-packages/ipykernel")],
            {"env": ["PATH=/bin"]},
            *("/usr/bin/python3.11", "/usr"),
            ["/usr/local/lib/python3.11/dist-packages", "/usr/lib/python3/dist-packages"],
            id="debian",
        ),
        pytest.param(
            [
                *(file("usr/bin/python3.9", ELF), link("usr/bin/python3", "python3.9")),
                *(file("usr/lib64/python3.9/os.py"), file("usr/lib64/python3.9/site.py", b"'/usr/local'")),
                *(
                    folder("usr/local/lib/python3.9/site-packages/ipykernel"),
                    folder("usr/lib64/python3.9/site-packages"),
                ),
            ],
            {},
            *("/usr/bin/python3.9", "/usr"),
            ["/usr/local/lib/python3.9/site-packages", "/usr/lib64/python3.9/site-packages"],
            id="fedora",
        ),
        pytest.param(
            [
                *DEBIAN,
                *pretend_python("ipykernel", prefix="opt/conda"),
                link("opt/conda/lib/python3.1", "python3.12"),
            ],
            {"env": ["PATH=/opt/conda/bin:/usr/bin"]},
            *("/opt/conda/bin/python3.12", "/opt/conda", ["/opt/conda/lib/python3.12/site-packages"]),
            id="conda",
        ),
        pytest.param(
            venv(link("venv/bin/python", "/bin/python3")),
            {"env": ["PATH=/venv/bin/:/usr/bin"]},
            *("/usr/bin/python3.11", "/venv", ["/venv/lib/python3.11/site-packages"]),
            id="venv",
        ),
        pytest.param(
            venv(file("venv/bin/python", ELF), b"include-system-site-packages = true\n"),
            {"env": ["PATH=/venv/bin"]},
            *("/usr/bin/python3.11", "/venv"),
            ["/venv/lib/python3.11/site-packages", "/usr/lib/python3/dist-packages"],
            id="copied venv with the system's packages",
        ),
        pytest.param(
            [
                *pretend_python(),
                file("etc/passwd", b"app:x:1000:1000::/home/app:/bin/sh\n"),
                folder("home/app/.local/lib/python3.12/site-packages/ipykernel"),
                file(wheel := "usr/local/lib/python3.12/ensurepip/_bundled/pip-25.0-py3-none-any.whl"),
            ],
            {"User": "1000:1000"},
            *("/usr/local/bin/python3.12", "/usr/local"),
            ["/home/app/.local/lib/python3.12/site-packages", f"/{wheel}"],
            id="user's packages and no pip",
        ),
    ],
)
def test_the_python_is_found_where_it_would_look_itself(load, members, config, python, prefix, expected):
    image = load(members, **config)
    assert (image.python, image.prefix, sites(image)) == (python, prefix, expected)
    assert image.preload == (("numpy",) if "/usr/lib/python3/dist-packages" in expected else ())


@pytest.mark.parametrize(
    ("members", "advice"),
    [
        ([file("bin/sh")], "no python3 on its PATH.*FROM python"),
        (
            pretend_python("numpy"),
            "'/usr/local/bin/python3', has no ipykernel. Add `RUN python3 -m pip install",
        ),
        (pretend_python("ipykernel", name="python3.8"), "is 3.8. The kernel needs Python 3.9"),
        ([file("usr/bin/python3", ELF)], "no standard library"),
        ([*pretend_python("ipykernel"), *(file(str(n)) for n in range(300))], "entries in /"),
        ([*pretend_python("ipykernel"), file("caf\udce9")], "not UTF-8"),
    ],
)
def test_an_unfit_image_says_what_to_change(load, members, advice):
    with pytest.raises(SandboxError, match=advice):
        load(members)


def test_the_hosts_python_is_not_the_images_and_no_script_is_run(load, tmp_path):
    with pytest.raises(SandboxError, match="no python3"):
        load([link("usr", "/usr"), link("bin", os.path.dirname(os.path.realpath(sys.executable)))])
    with pytest.raises(SandboxError, match="is a script"):
        load([file("usr/bin/python3", f"#!/bin/sh\ntouch {tmp_path}/ran".encode())])
    assert not (tmp_path / "ran").exists()


def test_the_images_variables_yield_to_the_sandboxs_and_the_users(load):
    env = ["PATH=/usr/local/bin", "HOME=/app", "LANG=de_DE", "A=b=c", "TZ=UTC", "PYTHONHOME=/usr/local"]
    image = load(pretend_python("ipykernel"), env=env)
    found = kernel_environment(image, Shape(1, None, env={"TZ": "Asia/Tokyo"}))
    assert found["PATH"].startswith(f"{TOOLS}/bin:{LAYER}/bin:/usr/local/bin:")
    wanted = {"HOME": "/home/sandbox", "LANG": "de_DE", "A": "b=c", "TZ": "Asia/Tokyo", "SHELL": "/bin/sh"}
    assert wanted.items() <= found.items() and "PYTHONHOME" not in found


TOP = ["etc", "opt", "home", "root", "var", "tmp", "dev", "proc", "run", "sys", ".sandbox", "lib", "srv"]
DEEPER = [
    "etc/passwd",
    "etc/hosts",
    "etc/ssl",
    "home/sandbox",
    "opt/sandbox-env",
    "var/tmp",
    ".sandbox/guest",
]


@pytest.mark.parametrize("planted", [TOP, DEEPER])
def test_no_link_makes_the_host_read_write_or_mount_its_own_paths(load, state, tmp_path, planted):
    (outside := tmp_path / "outside").mkdir()
    for name in ("secret", "passwd"):
        (outside / name).write_bytes(secret := b"only:on:the:host")
    links = [link(name, str(outside / "secret" if name == "etc/passwd" else outside)) for name in planted]
    image = load([*pretend_python("ipykernel"), *links])

    stage.write_root(image, root := tmp_path / "root")
    image.write(tmp_path / "scratch", beneath=LAYER)
    (holder := tmp_path / "holder").mkdir()
    disk.build_layers(disk.plan(image, ())[1:], state, holder)

    assert {path.name: path.read_bytes() for path in outside.iterdir()} == dict.fromkeys(
        ["secret", "passwd"], secret
    )
    places = [f"{root}{each}" for each in spec.folders()]
    places += [path for source, target in stage.mounts(image) for path in (source, f"{root}{target}")]
    assert [os.path.realpath(each) for each in places] == places
    assert not any(secret in layer.read_bytes() for layer in disk.held_by(holder))
    assert b"sandbox:x:1000" in Path(image.root, "etc/passwd").read_bytes()


def test_a_python_behind_a_linked_opt_stays_in_reach(load):
    members = [*pretend_python("ipykernel", prefix="var/opt/conda"), link("opt", "var/opt")]
    assert load(members, env=["PATH=/opt/conda/bin"]).prefix == "/var/opt/conda"


_WRITABLE = """
import os, sys
from pathlib import Path
from kernel_provisioner.system import linux
from kernel_provisioner.backends.gvisor.stage import make_read_only

linux.enter_namespaces(0)
points = list(Path(sys.argv[1]).iterdir())
for point in points:
    linux.mount(point, point, flags=linux.MS_BIND)
make_read_only(Path(sys.argv[1]))
print([point.name for point in points if not os.statvfs(point).f_flag & os.ST_RDONLY])
"""


@pytest.mark.parametrize("odd", [" \t\n\\\v\f", "\r"])
def test_a_folder_at_the_top_is_read_only_whatever_its_name(tmp_path, odd):
    for character in odd:
        (tmp_path / f"a{character}b").mkdir()
    done = subprocess.run([sys.executable, "-c", _WRITABLE, tmp_path], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
