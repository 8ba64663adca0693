"""What the calls that start a command or move a file share: the environment, and streams to the caller."""

from __future__ import annotations

import os
import shutil
import socket

# ipykernel sets these so that a notebook shows colours. A program that reads the output wants none.
_COLOURS = {"FORCE_COLOR": "1", "CLICOLOR": "1", "CLICOLOR_FORCE": "1", "TERM": "xterm-color"}
_PAGERS = {"PAGER": "cat", "GIT_PAGER": "cat"}
_PATIENCE = 120.0  # Seconds for the caller to connect. It may have died since it sent the cell.

chosen: set[str] = set()  # The variables that the policy or the host has set.


def environment(given: dict[str, str], terminal: bool = False) -> dict[str, str]:
    """The kernel's variables, without those that ipykernel set for a notebook, and then ``given``."""
    dropped = {**_COLOURS, **(_PAGERS if terminal else {})}
    kept = {name: value for name, value in os.environ.items() if name in chosen or dropped.get(name) != value}
    return {"TERM": "dumb", **kept, **given}


def argv(command: str | list[str]) -> list[str]:
    return [shutil.which("bash") or "/bin/sh", "-c", command] if isinstance(command, str) else command


def address(name: str) -> str:
    """Where the agent connects the caller's streams of that name. guest/ports.py has the same prefix."""
    return f"\0jupyter-sandbox/{name}"


def listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address(name))
        listener.listen(64)
    except OSError:
        listener.close()
        raise
    listener.settimeout(_PATIENCE)
    return listener


def accept(listener: socket.socket) -> socket.socket:
    connection = listener.accept()[0]
    connection.settimeout(None)  # A cell may have set a default.
    return connection
