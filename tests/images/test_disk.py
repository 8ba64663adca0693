"""What goes on a microVM's disk, and the cache of layers. tests/microvm has Linux read them."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kernel_provisioner.errors import SandboxError
from kernel_provisioner.images import disk, host
from kernel_provisioner.images.disk import contents
from kernel_provisioner.images.disk.libraries import add_libraries, read_needs
from kernel_provisioner.images.disk.tree import Tree
from kernel_provisioner.images.host import Image
from tests.environments import relink, rewrite

CURL = os.path.realpath(shutil.which("curl"))


@pytest.fixture
def packages(tmp_path):
    folder = tmp_path / "env/lib/site-packages"
    for name in ("big", "small"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(name * (1000 if name == "big" else 1))
    return folder


@pytest.fixture
def image(tmp_path, packages):
    return Image(
        python=sys.executable,
        prefix=str(tmp_path / "env"),
        system=("/usr/bin", "/usr/lib"),
        environment=(str(tmp_path / "env"),),
        links={"/var/tmp": "/tmp"},
        files={"/etc/hostname": b"sandbox\n"},
        editable=(),
        on_path=(),
        prefixes=(),
        preload=(),
        stamps={},
    )


def whole(image, programs=()):
    return {path: entry for tree in disk.plan(image, programs) for path, entry in tree.items()}


def build(trees, state, name="one", progress=None):
    holder = state / "snapshots/key" / name
    holder.mkdir(parents=True)
    disk.build_layers(trees, state, holder, progress)
    return [link.resolve() for link in disk.held_by(holder)]


def mirrored(folder):
    tree = Tree()
    tree.mirror(str(folder))
    return tree


def test_the_disk_has_the_tools_and_not_the_rest_of_the_system(image, packages):
    files = whole(image)
    for name in ("sh", "ls", "git", "curl"):
        assert os.path.realpath(shutil.which(name)) in files
    assert str(packages / "small/__init__.py") in files
    assert files["/etc/hostname"].content == b"sandbox\n"
    assert "/.sandbox/guest/microvm/__init__.py" in files
    assert os.path.realpath(shutil.which("tabs")) not in files
    assert not {"/etc/shadow", "/etc/ssl/private", "/usr/share/doc"} & files.keys()


def test_a_link_in_the_environment_brings_a_system_file_and_nothing_else(image, packages, tmp_path):
    (tmp_path / "secret").write_text("key")
    (packages / "secret").symlink_to(tmp_path / "secret")
    (packages / "folder").symlink_to("/usr/share/doc")
    (packages / "tool").symlink_to(tool := os.path.realpath(shutil.which("tabs")))
    files = whole(image)
    assert stat.S_ISLNK(files[str(packages / "secret")].mode)
    assert str(tmp_path / "secret") not in files and "/usr/share/doc" not in files
    assert tool in files


def test_the_packages_of_a_base_python_are_left_out_unless_they_are_linked_to(image, packages, tmp_path):
    base = tmp_path / "env/base/site-packages"
    for name in ("linked", "other"):
        (base / name).mkdir(parents=True)
        (base / name / "__init__.py").touch()
    (packages / "linked").symlink_to(base / "linked")
    files = whole(replace(image, unused=(str(base),)))
    assert str(base / "linked/__init__.py") in files and str(base / "other") not in files


@pytest.mark.parametrize("options", [[], ["--system-site-packages"]])
def test_they_count_as_unused_only_where_python_does_not_see_them(tmp_path, options):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *options, tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "ipykernel.py").touch()
    base = os.path.realpath(Path(sys.base_prefix, site.relative_to(tmp_path / "env")))
    unused = host.load(str(tmp_path / "env/bin/python"), str(tmp_path), tmp_path / "state").unused
    assert unused == (() if options and os.path.isdir(base) else (base,))


def test_programs_come_with_their_interpreters_and_are_on_the_path(image, tmp_path):
    script = tmp_path / "report"
    script.write_text("#!/usr/bin/env tabs\n")
    script.chmod(0o700)
    files = whole(image, [str(script)])
    assert files["/usr/local/bin/report"].content == bytes(script)
    assert os.path.realpath(shutil.which("tabs")) in files
    with pytest.raises(SandboxError, match="`programs` names 'no-such-program'"):
        whole(image, ["no-such-program"])


def test_a_program_comes_with_what_the_recipe_says_that_it_needs(image, tmp_path, monkeypatch):
    (plugin := tmp_path / "plugins-7/png.so").parent.mkdir()
    plugin.touch()
    needs = [f"{tmp_path}/{{plugins,lacking}}-*", "tabs", "no-such-program"]
    monkeypatch.setitem(contents._recipe(), "companions", [{"programs": ["curl"], "needs": needs}])
    wanted = {str(plugin), os.path.realpath(shutil.which("tabs"))}
    assert wanted <= whole(image, [CURL]).keys() and not wanted & whole(image).keys()


def test_every_library_that_the_loader_opens_is_found():
    tree = Tree()
    add_libraries(tree, [CURL])
    with os.popen(f"ldd {CURL}") as listing:
        loaded = [word for word in listing.read().split() if word.startswith("/")]
    assert len(loaded) > 5
    assert {os.path.realpath(path) for path in loaded} <= tree.keys()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, 900), st.integers(0, 255), max_size=30), st.integers(0, 5000))
def test_a_damaged_program_is_no_error(tmp_path_factory, changes, length):
    with open(CURL, "rb") as file:
        data = bytearray(file.read(5000))
    for offset, value in changes.items():
        data[offset] = value
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(data[:length])
    needs = read_needs(str(path))
    assert needs is None or all(len(name) <= 4096 for name in needs.names)


def test_modes_are_readable_by_the_kernel_and_carry_no_privilege(tmp_path):
    for name, mode in {"private": 0o600, "setuid": 0o4700}.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(mode)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    tree = mirrored(tmp_path)
    assert [stat.S_IMODE(tree[str(tmp_path / name)].mode) for name in ("private", "setuid")] == [0o644, 0o755]
    assert str(tmp_path / "pipe") not in tree
    assert tree.follow(str(tmp_path / "loop")) is None


def test_installing_a_package_leaves_the_other_layers_alone(image, packages, monkeypatch):
    monkeypatch.setattr(contents, "LARGE_PACKAGE", 2000)
    before = disk.plan(image, ())
    (packages / "new.py").write_text("")
    changed = [
        new for old, new in zip(before, disk.plan(image, ()), strict=True) if old.digest() != new.digest()
    ]
    assert len(changed) == 1
    assert str(packages / "new.py") in changed[0] and str(packages / "big") not in changed[0]


def test_a_layer_is_built_once_with_progress(packages, tmp_path):
    seen = []
    first = build([mirrored(packages)], tmp_path / "state", "one", lambda *figures: seen.append(figures))
    assert seen[-1] == (3005, 3005)
    seen.clear()
    assert (
        build([mirrored(packages)], tmp_path / "state", "two", lambda *figures: seen.append(figures)) == first
    )
    assert not seen


def test_a_damaged_layer_is_built_again_to_the_same_bytes(packages, tmp_path):
    (layer,) = build([mirrored(packages)], tmp_path / "state")
    good = layer.read_bytes()
    layer.chmod(0o644)
    layer.write_bytes(bytes(len(good)))
    build([mirrored(packages)], tmp_path / "state", "two")
    assert layer.read_bytes() == good


def test_a_layer_outlasts_a_hard_link_and_not_a_write_that_keeps_size_and_time(packages, tmp_path):
    state, file = tmp_path / "state", packages / "small/__init__.py"
    (layer,) = build([mirrored(packages)], state, "one")
    inode = layer.stat().st_ino
    relink(file)
    assert disk.holds(state / "snapshots/key/one", [mirrored(packages)])
    assert build([mirrored(packages)], state, "two")[0].stat().st_ino == inode
    rewrite(file, "SMALL")
    assert not disk.holds(state / "snapshots/key/one", [mirrored(packages)])
    assert b"SMALL" in build([mirrored(packages)], state, "three")[0].read_bytes()


def test_a_write_during_the_build_that_keeps_size_and_time_leaves_no_layer(packages, tmp_path):
    file = packages / "small/__init__.py"
    with pytest.raises(SandboxError, match=r"small/__init__\.py changed"):
        build([mirrored(packages)], tmp_path / "state", progress=lambda *_: rewrite(file, "SMALL"))
    assert not list((tmp_path / "state").rglob("*.squashfs"))


def test_a_hard_link_to_a_program_leaves_the_disk_what_it_was(tmp_path):
    (program := tmp_path / "tool").write_text("#!/bin/sh\n")
    identity = disk.identity([str(program)])
    relink(program)
    assert disk.identity([str(program)]) == identity
    program.write_text("#!/bin/bash\n")
    assert disk.identity([str(program)]) != identity


@pytest.mark.parametrize("change", ["grows", "becomes a link"])
def test_a_file_that_changes_during_the_build_leaves_no_layer(packages, tmp_path, change):
    tree, file = mirrored(packages), packages / "small/__init__.py"
    (tmp_path / "secret").write_text("12345")
    file.unlink()
    file.write_text("longer now") if change == "grows" else file.symlink_to(tmp_path / "secret")
    with pytest.raises(SandboxError, match="small/__init__"):
        build([tree], tmp_path / "state")
    assert not list((tmp_path / "state").rglob("*.squashfs"))


def test_only_layers_that_no_snapshot_holds_are_removed(packages, tmp_path):
    state = tmp_path / "state"
    kept = build([mirrored(packages / "big")], state, "one")
    dropped = build([mirrored(packages / "small")], state, "two")
    shutil.rmtree(state / "snapshots/key/two")
    assert disk.remove_unused(state) == dropped
    assert {path.stem for path in (state / "images/layers").iterdir()} == {kept[0].stem, "lock"}
