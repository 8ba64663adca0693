"""Puts the shares where they belong: the project at its own path, scratch space at /tmp and the home."""

from __future__ import annotations

import os
import stat

from . import linux
from .machine import IMAGE


def keep_image() -> None:
    os.makedirs(IMAGE, exist_ok=True)
    linux.mount("/", IMAGE, flags=linux.MS_BIND)


def bind_all(binds: list[tuple[str, str]], image_paths: list[str], owner: int) -> None:
    """Bind each source at its target, outer ones first, and then make the root read-only.

    A part of the image that a bind would cover, such as an environment inside the project, is put back.
    """
    targets = [target for _, target in binds]
    covered = [path for path in image_paths if any(path.startswith(target + "/") for target in targets)]
    for source, target in sorted(binds + [(IMAGE + path, path) for path in covered], key=lambda b: b[1]):
        _make_mount_point(target, os.path.isdir(source), owner)
        linux.mount(source, target, flags=linux.MS_BIND)
    for root in ("/", IMAGE, *covered):
        linux.mount("", root, flags=linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY)


def _make_mount_point(target: str, is_folder: bool, owner: int) -> None:
    path = ""
    for name in target.split("/")[1:]:
        path += "/" + name
        try:
            status = os.lstat(path)
        except FileNotFoundError:
            if is_folder or path != target:
                os.mkdir(path)
            else:
                open(path, "x").close()
            if owner:
                os.chown(path, owner, owner)
            continue
        # Scratch space outlives a restart, so an earlier kernel may have left a link on the way. The links
        # of the image itself are ours.
        if stat.S_ISLNK(status.st_mode) and not _same_link(path, IMAGE + path):
            raise OSError(
                f"{path} is a link, in the way of {target}. Shut the kernel down and start it again"
            )


def _same_link(one: str, other: str) -> bool:
    return os.path.islink(other) and os.readlink(one) == os.readlink(other)
