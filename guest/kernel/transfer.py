"""Moves a file or a folder over a stream to the caller. ``api/archive.py`` describes the format."""

from __future__ import annotations

import errno
import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

_HEAD = struct.Struct("!cI")
_BLOCK = 1 << 18


def open_regular(path: str, flags: int) -> int:
    """Open only a regular file, because a FIFO would block the cell until its timeout."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "", path)
    return descriptor


def send(connection: socket.socket, root: str, folders: bool, limit: int) -> None:
    def frame(kind: bytes, body: bytes = b"") -> None:
        connection.sendall(_HEAD.pack(kind, len(body)) + body)

    pending = [(root, "", stat.S_IFDIR if folders and os.path.isdir(root) else stat.S_IFREG)]
    while pending:
        path, name, mode = pending.pop()
        if stat.S_ISDIR(mode):
            frame(b"D", os.fsencode(name))
            for each in sorted(os.listdir(path), reverse=True):
                inner = os.path.join(path, each)
                with suppress(FileNotFoundError):
                    pending.append((inner, os.path.join(name, each), os.lstat(inner).st_mode))
        elif stat.S_ISLNK(mode):
            frame(b"L", os.fsencode(f"{name}\0{os.readlink(path)}"))
        elif stat.S_ISREG(mode):
            with open(path, "rb", buffering=0, opener=open_regular) as file:
                status = os.fstat(file.fileno())
                if status.st_size > limit:  # The host would find that out only after `limit` bytes.
                    raise OSError(errno.EFBIG, "", path)
                frame(b"X" if status.st_mode & stat.S_IXUSR else b"F", os.fsencode(name))
                while data := file.read(_BLOCK):
                    frame(b"B", data)
        else:
            frame(b"S", os.fsencode(name))
    frame(b"E")


def _frames(stream: BinaryIO) -> Iterator[tuple[bytes, bytes]]:
    def read(count: int) -> bytes:
        if len(data := stream.read(count)) < count:
            raise OSError(errno.ECONNABORTED, "")
        return data

    while True:
        kind, length = _HEAD.unpack(read(_HEAD.size))
        if kind == b"E":
            return
        yield kind, read(length)


def receive(connection: socket.socket, root: str) -> None:
    """Lay what comes over what is at ``root``, as ``cp`` does."""
    file: BinaryIO | None = None
    try:
        with connection.makefile("rb") as stream:
            for kind, body in _frames(stream):
                if kind == b"B" and file:
                    file.write(body)
                    continue
                if file:
                    file.close()
                file = _make(kind, root, *os.fsdecode(body).split("\0"))
    finally:
        if file:
            file.close()


def _make(kind: bytes, root: str, name: str, target: str = "") -> BinaryIO | None:
    path = os.path.join(root, name) if name else root
    if not name and not os.path.lexists(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)
    if kind == b"D":
        os.makedirs(path, exist_ok=True)
    elif kind == b"L":
        if os.path.lexists(path):
            os.unlink(path)
        os.symlink(target, path)
    elif kind in (b"F", b"X"):
        file = open(path, "wb", opener=open_regular)  # noqa: SIM115
        if kind == b"X":
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            os.fchmod(file.fileno(), mode | (mode & 0o444) >> 2)
        return file
    return None
