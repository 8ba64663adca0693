"""Hands a command to the spawner, and starts that first if it is not running."""

from __future__ import annotations

import base64
import errno
import json
import os
import shlex
import socket
import subprocess
import sys
from typing import Any

from . import commands, spawner

_NAME = "processes"

# It is read now, because a reinstall on the host removes the file.
with open(spawner.__file__, "rb") as _file:
    _SPAWNER = _file.read()

_started: list[subprocess.Popen[bytes]] = []


def spawn(
    command: str | list[str],
    folder: str,
    id: str,
    max_output: int,
    variables: dict[str, str],
    data: memoryview | None,
) -> dict[str, Any]:
    shown = command if isinstance(command, str) else shlex.join(command)
    request = {
        "op": "spawn",
        "id": id,
        "command": shown.encode(errors="replace").decode(),
        "argv": commands.argv(command),
        "cwd": folder,
        # Python would otherwise hold back what a server prints until it exits.
        "env": {"PYTHONUNBUFFERED": "1", **commands.environment({"PWD": folder, **variables})},
        "umask": _umask(),
        "max_output": max_output,
        "stdin": None if data is None else base64.b64encode(data).decode(),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)
        if connection.connect_ex(commands.address(_NAME)):
            _start_spawner()
            connection.connect(commands.address(_NAME))
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile("rb") as stream:
            answer = json.loads(stream.readline() or json.dumps({"errno": errno.EIO, "path": ""}))
    if "errno" in answer:
        raise OSError(answer["errno"], "", os.fsdecode(bytes.fromhex(answer["path"])) or None)
    state: dict[str, Any] = answer["value"]
    return state


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def _start_spawner() -> None:
    with commands.listen(_NAME) as listener:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-", "spawner", str(listener.fileno())],
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    _started[:] = [process]
    assert process.stdin
    with process.stdin:
        process.stdin.write(_SPAWNER)
