"""The guest's side of the ports gate: what is listening, and the host's streams to those servers."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress
from functools import partial
from typing import Callable, NamedTuple

from . import processes
from .machine import Message
from .network.loop import WRITE, Loop
from .network.relay import Relay

_MAX_LISTED = 256  # protocol/agent.py has the same two limits.
_MAX_COMMAND = 200
_LISTEN = "0A"
_LOOPBACK = "127.0.0.1"
_WILDCARDS = {"0.0.0.0": _LOOPBACK, "::": "::1"}


class _Listener(NamedTuple):
    address: str
    port: int
    inode: int


class Ports:
    def __init__(self, dial: Callable[[], socket.socket], loop: Callable[[], Loop]) -> None:
        self._dial, self._loop = dial, loop
        self._kernel = 0
        self._builtin: set[tuple[str, int]] = set()
        self._commands: dict[int, str | None] = {}  # By a listener's inode. None marks one of the agent's.

    def kernel_started(self, pid: int) -> None:
        """Leave out of the list what ipykernel listens on for itself."""
        self._kernel = pid
        self._builtin = {each[:2] for each in _listeners()}

    def listening(self) -> Message:
        ports = {each.inode: each.port for each in _listeners() if each[:2] not in self._builtin}
        known = {inode: command for inode, command in self._commands.items() if inode in ports}
        self._commands = known | self._identify(ports.keys() - known.keys())
        found = {ports[inode]: command for inode, command in self._commands.items() if command is not None}
        return {"ports": [{"port": port, "command": found[port]} for port in sorted(found)[:_MAX_LISTED]]}

    def _identify(self, inodes: set[int]) -> dict[int, str | None]:
        commands: dict[int, str | None] = dict.fromkeys(inodes, "")
        wanted = {f"socket:[{inode}]": inode for inode in inodes}
        for pid in sorted(processes.listed()) if wanted else ():
            for target in wanted.keys() & processes.open_files(pid) if wanted else ():
                commands[wanted.pop(target)] = None if pid == os.getpid() else self._command(pid)
        return commands

    def _command(self, pid: int) -> str:
        if pid == self._kernel:
            return "kernel"
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            words = file.read(4096).decode(errors="replace").split("\0")
            words[:2] = map(os.path.basename, words[:2])  # The interpreter and its script.
            return " ".join(" ".join(words).split())[:_MAX_COMMAND]
        return ""

    def connect(self, port: int | str, ticket: str) -> None:
        """Begin to connect to ``port``, and return at once. The outcome goes to the host on a new stream."""
        if isinstance(port, str):
            return self._join(self._dial(), port, ticket)
        self._try(self._dial(), port, ticket, [_LOOPBACK], searched=False)

    def _join(self, gate: socket.socket, name: str, ticket: str) -> None:
        """Connect to a call's socket. Its name is abstract, so no link can send the agent elsewhere."""
        call = socket.socket(socket.AF_UNIX)
        call.setblocking(False)
        try:
            call.connect(f"\0jupyter-sandbox/{name}")
            gate.sendall(f"{ticket}+".encode())
        except OSError:
            with call, gate, suppress(OSError):
                gate.sendall(f"{ticket}-".encode())
            return
        Relay(self._loop(), call, gate)

    def _try(self, gate: socket.socket, port: int, ticket: str, addresses: list[str], searched: bool) -> None:
        if not addresses and not searched:
            bound = [_WILDCARDS.get(each.address, each.address) for each in _listeners() if each.port == port]
            addresses, searched = bound, True
        if not addresses:
            with gate, suppress(OSError):
                gate.sendall(f"{ticket}-".encode())
            return
        following = partial(self._try, gate, port, ticket, addresses[1:], searched)
        server = socket.socket(socket.AF_INET6 if ":" in addresses[0] else socket.AF_INET)
        server.setblocking(False)
        loop = self._loop()

        def settled() -> None:
            loop.forget(server.fileno())
            try:
                server.getpeername()
            except OSError:
                server.close()
                return following()
            with suppress(OSError):  # The relay finds out that the gate has gone.
                gate.sendall(f"{ticket}+".encode())
            Relay(loop, server, gate)

        try:
            server.connect((addresses[0], port))
        except BlockingIOError:
            pass
        except OSError:
            server.close()
            return following()
        loop.watch(server.fileno(), WRITE, settled)


def _listeners() -> list[_Listener]:
    found = []
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as file:
            for fields in map(str.split, file):
                if fields[3] == _LISTEN:
                    address, _, port = fields[1].partition(":")
                    words = struct.unpack(f"!{len(address) // 8}I", bytes.fromhex(address))
                    packed = struct.pack(f"={len(words)}I", *words)  # Each word is printed as a number.
                    found.append(_Listener(socket.inet_ntop(family, packed), int(port, 16), int(fields[9])))
    return found
