"""Answers DNS on 127.0.0.1. No query leaves: the host only says whether a name is allowed."""

from __future__ import annotations

import socket
import struct
import time
from typing import NamedTuple

from .host import Host
from .loop import READ, Loop
from .shortcuts import Shortcuts

NO_ERROR, FORMAT_ERROR, SERVER_FAILURE, NO_SUCH_NAME = 0, 1, 2, 3
_A, _AAAA = 1, 28
_MAX_NAME = 255  # DNS's own limit, in bytes on the wire.
_MAX_NAMES = 1 << 16  # The size of 198.19.0.0/16. After that the oldest addresses are reused.
_SAME_LOOKUP = 0.5  # Seconds within which an AAAA query that follows an A query is the same lookup.
_PLAIN = frozenset(range(0x21, 0x7F)) - set(b".\\")


class Question(NamedTuple):
    name: str
    kind: int
    wire: bytes


def parse(query: bytes) -> Question | None:
    """The one question of a standard query, or None if it is anything else."""
    if len(query) < 12 or query[2] & 0xF8 or query[4:6] != b"\0\1":
        return None
    labels, at = [], 12
    while at < min(len(query), 12 + _MAX_NAME) and 0 < query[at] < 64:
        label = query[at + 1 : at + 1 + query[at]]
        labels.append("".join(chr(byte) if byte in _PLAIN else f"\\{byte:03}" for byte in label))
        at += 1 + query[at]
    if at + 5 > len(query) or at >= 12 + _MAX_NAME or query[at]:
        return None
    return Question(".".join(labels).lower(), query[at + 1] << 8 | query[at + 2], query[12 : at + 5])


def reply(query: bytes, question: Question | None, code: int, address: bytes = b"") -> bytes:
    flags = 0x8480 | (query[2] & 1) << 8 | code
    head = query[:2] + struct.pack("!5H", flags, question is not None, bool(address), 0, 0)
    # The TTL is 0, so that a change of the rules applies to the next lookup.
    answer = struct.pack("!HHHIH", 0xC00C, _A, 1, 0, 4) + address if address else b""
    return head + (question.wire if question else b"") + answer


class Names:
    """Assigns a synthetic address to each name, and maps the addresses back to names."""

    def __init__(self) -> None:
        self._addresses: dict[str, bytes] = {}
        self._names: dict[bytes, str] = {}

    def address_of(self, name: str) -> bytes:
        if name not in self._addresses:
            if len(self._names) < _MAX_NAMES - 1:
                address = b"\xc6\x13" + struct.pack("!H", len(self._names) + 1)
            else:
                address = self._addresses.pop(next(iter(self._addresses)))
            self._addresses[name], self._names[address] = address, name
        return self._addresses[name]

    def host_of(self, address: bytes) -> str:
        family = socket.AF_INET if len(address) == 4 else socket.AF_INET6
        return self._names.get(address) or socket.inet_ntop(family, address)


class Resolver:
    def __init__(self, loop: Loop, host: Host, names: Names, shortcuts: Shortcuts) -> None:
        self._host, self._names, self._shortcuts = host, names, shortcuts
        self._last = "", 0.0, NO_ERROR
        self._own_name = socket.gethostname().lower()
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.bind(("127.0.0.1", 53))
        loop.watch(self._socket.fileno(), READ, self._serve)

    def close(self) -> None:
        self._socket.close()

    def _serve(self) -> None:
        query, client = self._socket.recvfrom(4096)
        if len(query) >= 12 and not query[2] & 0x80:
            question = parse(query)
            code, address = self._answer(question) if question else (FORMAT_ERROR, b"")
            self._socket.sendto(reply(query, question, code, address), client)

    def _answer(self, question: Question) -> tuple[int, bytes]:
        name = question.name
        if name.rpartition(".")[2] == "localhost" or name == self._own_name:
            return NO_ERROR, b"\x7f\0\0\1" if question.kind == _A else b""
        last_name, when, code = self._last
        self._last = "", 0.0, NO_ERROR
        if question.kind == _AAAA and name == last_name and time.monotonic() - when < _SAME_LOOKUP:
            return code, b""
        answer = self._host.ask(op="lookup", name=name, type=question.kind)
        code = SERVER_FAILURE if not answer else NO_ERROR if answer["allowed"] else NO_SUCH_NAME
        if question.kind != _A:
            return code, b""
        self._last = name, time.monotonic(), code
        if code != NO_ERROR:
            return code, b""
        address = self._names.address_of(name)
        for port, listening in answer["ports"]:
            self._shortcuts.set(address, port, name, listening)
        return code, address
