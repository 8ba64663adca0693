"""Bind-mounts the shares: the project at its own path, scratch space at /tmp and the home."""

from __future__ import annotations

import errno
import itertools
import os
import stat

from . import linux
from .machine import IMAGE, SHARES, Machine

_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC


def _bind(source: str, target: str, machine: Machine) -> None:
    linux.mount(source, target, flags=linux.MS_BIND | (linux.MS_REC if machine.nested_root else 0))


def keep_image(machine: Machine) -> None:
    os.makedirs(IMAGE, exist_ok=True)
    _bind("/", IMAGE, machine)


def rehearse(folder: str, machine: Machine) -> None:
    os.path.lexists(f"{SHARES}/0")
    _make_mount_point(folder, IMAGE, machine.kernel_owner, set())
    _bind(folder, IMAGE, machine)
    linux.unmount(IMAGE)


def bind_all(
    binds: list[tuple[str, str]], aliases: list[tuple[str, str]], image_paths: list[str], machine: Machine
) -> None:
    """Bind each source at its target, outer ones first, and then make the root read-only.

    A part of the image that a bind would cover, such as an environment inside the project, is put back.
    The sources of ``aliases`` lie in the other binds, so they come last. One that is hidden is left out.
    """
    targets = [target for _, target in binds]
    covered = [path for path in image_paths if any(path.startswith(target + "/") for target in targets)]
    replicas: list[str] = []
    checked: set[str] = set()
    ordered = sorted(binds + [(IMAGE + path, path) for path in covered], key=lambda each: each[1])
    for source, target in itertools.chain(ordered, (each for each in aliases if os.path.isdir(each[0]))):
        try:
            _make_mount_point(source, target, machine.kernel_owner, checked)
        except OSError as error:
            if not (machine.nested_root and error.errno == errno.EROFS):
                raise
            replicas.append(_replicate(os.path.dirname(error.filename), machine))
            _make_mount_point(source, target, machine.kernel_owner, checked)
        _bind(source, target, machine)
        checked = {path for path in checked if not path.startswith(target + "/")}
    for root in ("/", IMAGE, *covered, *replicas):
        # A user namespace may not clear these flags. statvfs uses the same bits as mount.
        kept = os.statvfs(root).f_flag & _LOCKED_FLAGS if machine.nested_root else 0
        linux.mount("", root, flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY | kept)


def _replicate(folder: str, machine: Machine) -> str:
    """Cover a read-only folder with a writable one that has the same entries, and return its path."""
    folder = os.path.realpath(folder)
    covered = os.open(folder, os.O_RDONLY)
    linux.mount("tmpfs", folder, "tmpfs", data="mode=755")
    for name in os.listdir(covered):
        source, target = f"/proc/self/fd/{covered}/{name}", f"{folder}/{name}"
        if os.path.islink(source):
            os.symlink(os.readlink(source), target)
        else:
            os.mkdir(target) if os.path.isdir(source) else open(target, "x").close()
            _bind(source, target, machine)
    os.close(covered)
    return folder


def _make_mount_point(source: str, target: str, owner: int, checked: set[str]) -> None:
    path = ""
    for name in target.split("/")[1:]:
        path += "/" + name
        if path in checked:
            continue
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            if path != target or os.path.isdir(source):
                os.mkdir(path)
            else:
                open(path, "x").close()
            if owner:
                os.chown(path, owner, owner)
            continue
        # Scratch space outlives a restart, so an earlier kernel may have left a link in this path. Only
        # the image's own links are trusted.
        if stat.S_ISLNK(status.st_mode) and not _same_link(path, IMAGE + path):
            raise OSError(
                f"{path} is a link, in the way of {target}. Shut the kernel down and start it again"
            )
        checked.add(path)


def _same_link(one: str, other: str) -> bool:
    return os.path.islink(other) and os.readlink(one) == os.readlink(other)
