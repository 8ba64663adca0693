"""The client of the network gate. The protocol is described in kernel_provisioner/gates/network/wire.py."""

from __future__ import annotations

import json
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from .loop import READ, Loop


class Host:
    def __init__(self, dial: Callable[[], socket.socket]) -> None:
        self.on_change: list[Callable[[], None]] = []
        self._dial = dial
        self._questions: socket.socket | None = None
        self._links: WeakSet[socket.socket] = WeakSet()

    def hang_up(self) -> None:
        for link in list(self._links):
            link.close()
        self._questions = None

    def open(self, **request: Any) -> socket.socket:
        """Dial the gate and send one request."""
        self._links.add(link := self._dial())
        try:
            if link.gettimeout() is not None:
                link.setblocking(True)
            link.sendall(_line(request))
        except OSError:
            link.close()
            raise
        return link

    def ask(self, **question: Any) -> dict[str, Any]:
        """Wait for the answer, which the gate gives without any I/O. It is empty if the gate is gone."""
        try:
            if self._questions is None:
                self._questions = self.open(**question)
            else:
                self._questions.sendall(_line(question))
            return _read_line(self._questions)
        except OSError:
            if self._questions is not None:
                self._questions.close()
                self._questions = None
            return {}

    def watch(self, loop: Loop, generation: int, apply: Callable[[dict[str, Any]], None]) -> None:
        """Call ``apply`` with each new configuration. The next watch request tells the gate it is applied."""
        try:
            link = self.open(op="watch", generation=generation)
        except OSError:
            return

        def changed() -> None:
            loop.forget(link.fileno())
            with link, suppress(ConnectionError):
                config = _read_line(link)
                for callback in self.on_change:
                    callback()
                apply(config)
                self.watch(loop, config["generation"], apply)

        loop.watch(link.fileno(), READ, changed)


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _read_line(link: socket.socket) -> dict[str, Any]:
    data = b""
    while not data.endswith(b"\n"):
        more = link.recv(1 << 16)
        if not more:
            raise ConnectionError("the gate has gone")
        data += more
    message: dict[str, Any] = json.loads(data)
    return message
