"""gVisor's trace of the commands that a guest runs, turned into audit records. No I/O.

The trace comes from gVisor's kernel, which the guest cannot reach, but its strings are the guest's. gVisor
drops an event whose strings are not UTF-8, or that is too large for the socket. So we also ask for the end
of each exec call, which holds only numbers: a call that succeeded and was not described is still logged.
The end of each fork call shows when the limit on processes has refused one.
"""

import errno
import platform
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import GuestFault

HANDSHAKE = b"\x08\x01"  # Protocol version 1.
MAX_PACKET = 1 << 20  # Above what gVisor's socket can send.

_HEADER = struct.Struct("<HHI")  # Its own size, the message's type, and how many were dropped so far.
_EXEC, _RAW_SYSCALL = 3, 6
_EXEC_CALLS = {"x86_64": (59, 322), "aarch64": (221, 281)}  # execve and execveat
_FORK_CALLS = {"x86_64": (56, 57, 58, 435), "aarch64": (220, 435)}  # clone, fork, vfork and clone3
_MAX_DESCRIBED = 1 << 16  # Threads between the two events of an exec: no more than a guest has.

_Fields = dict[int, list[Any]]


def session(endpoint: Path) -> dict[str, Any]:
    """The content of runsc's --pod-init-config."""
    ids = ["thread_id", "group_id"]
    points = [{"name": "sentry/execve", "context_fields": [*ids, "cwd"]}]
    points += [
        {"name": f"syscall/sysno/{number}/exit"}
        for number in (*_EXEC_CALLS[platform.machine()], *_FORK_CALLS[platform.machine()])
    ]
    # The event at a call's end has the context fields that were asked for at its start.
    points += [
        {"name": f"syscall/sysno/{number}/enter", "context_fields": ids}
        for number in _EXEC_CALLS[platform.machine()]
    ]
    # With endless retries, a slow reader slows the guest and loses nothing.
    config = {"endpoint": str(endpoint), "retries": 2**31 - 1, "backoff_max": "1ms"}
    return {
        "trace_session": {
            "name": "Default",
            "points": points,
            "sinks": [{"name": "remote", "config": config}],
        }
    }


class Trace:
    def __init__(self) -> None:
        self._described: set[int] = set()

    def record(self, packet: bytes) -> tuple[str, dict[str, Any]] | None:
        """The type and fields of the record that one packet stands for, if it stands for one."""
        try:
            size, kind, _ = _HEADER.unpack_from(packet)
            message = _decode(packet[size:])
            context = _decode(_last(message, 1, b""))
            thread, pid = _last(context, 2, 0), _last(context, 4, 0)
            if kind == _EXEC:
                if len(self._described) >= _MAX_DESCRIBED:
                    self._described.clear()
                self._described.add(thread)
                return "exec", {
                    "argv": [_text(each) for each in message.get(3, [])],
                    "path": _text(_last(message, 2, b"")),
                    "cwd": _text(_last(context, 8, b"")),
                    "pid": pid,
                }
            if kind != _RAW_SYSCALL or 2 not in message:
                return None
            call, failed = _last(message, 4, 0), _last(_decode(_last(message, 2, b"")), 2, 0)
        except (struct.error, ValueError, IndexError, TypeError) as error:
            raise GuestFault(f"gVisor's trace of commands is malformed ({error}).") from error
        if call not in _EXEC_CALLS[platform.machine()]:
            return ("limit", {"limit": "processes", "action": "refused"}) if failed == errno.EAGAIN else None
        described = thread in self._described
        self._described.discard(thread)
        if failed or described:
            return None
        why = "its arguments or environment are not UTF-8, or are too long for gVisor's trace"
        return "exec", {"argv": [], "path": None, "cwd": None, "pid": pid, "unreadable": why}


def _text(value: bytes) -> str:
    return str(value, errors="surrogateescape")


def _last(fields: _Fields, number: int, default: Any) -> Any:
    value = fields.get(number, [default])[-1]
    if type(value) is not type(default):
        raise TypeError(f"field {number} has the wrong type")
    return value


def _decode(data: bytes) -> _Fields:
    """One level of a protocol buffer. The few fields that we read do not warrant generated code."""
    fields: _Fields = {}
    for number, value in _each_field(data):
        fields.setdefault(number, []).append(value)
    return fields


def _each_field(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        if key & 7 == 0:
            value, at = _varint(data, at)
            yield key >> 3, value
            continue
        if key & 7 == 2:
            length, at = _varint(data, at)
        elif not (length := {1: 8, 5: 4}.get(key & 7, 0)):
            raise ValueError("unknown wire type")
        if at + length > len(data):
            raise ValueError("a field runs past the end")
        yield key >> 3, data[at : at + length]
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        value, at = value | (byte & 0x7F) << shift, at + 1
        if byte < 0x80:
            return value, at
    raise ValueError("a number is too long")
