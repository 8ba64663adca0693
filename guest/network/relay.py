"""Carries one connection between a program in the guest and the gate, in frames."""

from __future__ import annotations

import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from .loop import READ, WRITE, Loop

_UP = 1 << 18  # The largest frame that the gate takes.
_BUFFER = memoryview(bytearray(1 << 20))  # All relays share this, and copy only what they cannot send.
_MAX_PIECES = 512  # Under Linux's limit for one sendmsg.

active: set[Relay] = set()


def abort(connection: socket.socket) -> None:
    """Close with a reset, so that the program does not take a cut connection for a finished one."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Frames:
    """Parses the gate's frames incrementally, and returns their data without copying it."""

    def __init__(self) -> None:
        self.ended = False
        self._header = b""
        self._left = 0

    def feed(self, data: memoryview) -> list[memoryview]:
        pieces = []
        while data and not self.ended:
            if self._left:
                pieces.append(data[: self._left])
                data, self._left = data[self._left :], self._left - len(pieces[-1])
                continue
            wanted = 4 - len(self._header)
            self._header, data = self._header + data[:wanted], data[wanted:]
            if len(self._header) == 4:
                self._left, self._header = int.from_bytes(self._header, "big"), b""
                self.ended = not self._left
        return pieces


class Relay:
    """Reads from one side only while the other has taken everything, so a stalled peer holds one buffer.

    Pass ``refused`` if the gate has not answered yet. It is called if the gate refuses the connection.
    """

    def __init__(
        self,
        loop: Loop,
        program: socket.socket,
        gate: socket.socket,
        done: Callable[[], None] | None = None,
        refused: Callable[[], None] | None = None,
    ) -> None:
        self._loop, self._program, self._gate, self._done = loop, program, gate, done
        self._refused = refused
        self._frames = Frames()
        self._up = self._down = memoryview(b"")
        self._program_ended = self._program_told = False
        program.setblocking(False)
        if program.family != socket.AF_UNIX:
            program.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        gate.setblocking(False)
        active.add(self)
        self._program_ready()

    def _await(self) -> None:
        program = (0 if self._up or self._program_ended else READ) | (WRITE if self._down else 0)
        gate = (0 if self._down else READ) | (WRITE if self._up else 0)
        self._loop.watch(self._program.fileno(), program, self._program_ready)
        self._loop.watch(self._gate.fileno(), gate, self._gate_ready)

    def _program_ready(self) -> None:
        self._step(self._write_down, self._read_up)

    def _gate_ready(self) -> None:
        self._step(self._write_up, self._read_down)

    def _step(self, *moves: Callable[[], None]) -> None:
        for move in moves:
            try:
                move()
            except BlockingIOError:
                pass
            except (OSError, EOFError):
                self.close()
                return
        self._await()

    def _read_up(self) -> None:
        if not self._up and not self._program_ended:
            count = self._program.recv_into(_BUFFER[:_UP])
            self._program_ended = not count
            self._up = memoryview(count.to_bytes(4, "big") + _BUFFER[:count])
            self._write_up()

    def _write_up(self) -> None:
        try:
            if self._up:
                self._up = self._up[self._gate.send(self._up) :]
        except ConnectionError:  # The gate's last bytes, which say how it ended, are still to be read.
            self._up, self._program_ended = memoryview(b""), True

    def _read_down(self) -> None:
        if self._down:
            return
        count = self._gate.recv_into(_BUFFER)
        if not count:
            raise EOFError
        start, self._refused = len(b"+") if self._refused else 0, None
        pieces, sent = self._frames.feed(_BUFFER[start:count]), 0
        with suppress(BlockingIOError):
            sent = self._program.sendmsg(pieces[:_MAX_PIECES]) if pieces else 0
        rest = []
        for piece in pieces:
            rest.append(piece[sent:])
            sent = max(0, sent - len(piece))
        self._down = memoryview(b"".join(rest))
        self._pass_on_end()

    def _write_down(self) -> None:
        if self._down:
            self._down = self._down[self._program.send(self._down) :]
            self._pass_on_end()

    def _pass_on_end(self) -> None:
        if self._frames.ended and not self._down and not self._program_told:
            self._program_told = True
            self._program.shutdown(socket.SHUT_WR)

    @property
    def is_open(self) -> bool:
        """Whether the program could still use this connection."""
        return not (self._program_ended and self._program_told)

    def close(self, cut: bool = False) -> None:
        active.discard(self)
        self._loop.forget(self._program.fileno())
        self._loop.forget(self._gate.fileno())
        self._gate.close()
        if self._refused:
            self._refused()
        if self._program_told and not cut:
            self._program.close()
        else:
            abort(self._program)
        if self._done:
            self._done()


def connect(loop: Loop, gate: socket.socket, answered: Callable[[bytes], None]) -> None:
    """Wait for the gate's answer, which is empty unless it has connected ``gate`` to the destination."""

    def readable() -> None:
        try:
            connected = gate.recv(1)
        except ConnectionError:
            connected = b""
        loop.forget(gate.fileno())
        if not connected:
            gate.close()
        answered(connected)

    gate.setblocking(False)
    loop.watch(gate.fileno(), READ, readable)
