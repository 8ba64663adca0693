"""The guest's side of the network gate. It decides nothing: it asks the host, which does not trust it.

- The *device* is where the default route leads. Its packets come to this process, not to a network.
- The *resolver* answers DNS with a made-up address for each name that the host allows.
- The *switch* holds each connection's first packet while the host decides and dials. Then it either resets
  the connection, so that `connect` fails, or redirects its packets to a listener in the agent.
- A *relay* carries one accepted connection to the host.
- A *shortcut* is a NAT rule that lets a destination's packets bypass the device, which is slow under gVisor.
- A *refusal* is a connection to a port of the guest's own loopback on which nothing listens.

One thread does all of it, so a flood of connections costs no threads.
"""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from . import device, files, lingering, relay
from .host import Host
from .loop import Loop
from .refusals import Refusals
from .resolver import Names, Resolver
from .shortcuts import Shortcuts
from .switch import Switch

_SETTLE = 0.01  # Seconds for the resets of cut connections to reach their programs.
_MAX_SETTLE = 1.0

_host: Host | None = None
_network: _Network | None = None
_names = Names()  # Programs remember these addresses, so they outlast the device.


class _Network:
    """The device and the listeners, which gVisor cannot save, and the thread that serves them."""

    def __init__(self, host: Host) -> None:
        self.loop = loop = Loop()
        self.generation: queue.SimpleQueue[int] = queue.SimpleQueue()  # The thread waits for the claim's.
        self._host = host
        self._shortcuts = shortcuts = Shortcuts(loop, host)
        self._switch = Switch(loop, host, device.create(), _names, shortcuts)
        self._parts = self._switch, Resolver(loop, host, _names, shortcuts), Refusals(loop, host)
        host.on_change = [shortcuts.clear]
        self._start(self._serve)

    def _start(self, target: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=target, name="network", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._host.watch(self.loop, self.generation.get(), files.write)
        self.loop.run()

    def connections(self) -> int:
        relayed = self._switch.connecting + sum(each.is_open for each in list(relay.active))
        return max(relayed, lingering.connections())

    def _settle(self) -> None:
        deadline = time.monotonic() + _MAX_SETTLE
        while self.loop.step(_SETTLE) and time.monotonic() < deadline:
            pass

    def close(self, cut: bool) -> None:
        self.loop.stop()
        self._thread.join()
        if not cut and self.connections():
            self._start(self.loop.run)
            raise RuntimeError("it has an open connection")
        self._shortcuts.close()
        if relay.active:
            for each in list(relay.active):
                each.close(cut=True)
            self._settle()
        while relay.active:  # These were accepted meanwhile.
            relay.active.pop().close(cut=True)
        self._switch.refuse_all()
        lingering.end_all(self._settle)
        for part in self._parts:
            part.close()
        self._host.hang_up()
        self.loop.close()


def start(dial: Callable[[], socket.socket]) -> None:
    """Called once at boot, before the snapshot. ``dial`` reaches the gate, once the guest is restored."""
    global _host
    _host = Host(dial)
    files.prepare()


def wake() -> _Network:
    """Calling it early makes `claim` quicker."""
    global _network
    assert _host is not None
    _network = _network or _Network(_host)
    return _network


def running_loop() -> Loop:
    """The loop that every relay must run on, because they share one buffer. It runs from the claim on."""
    return wake().loop


def claim(config: dict[str, Any]) -> None:
    """Start serving. ``config`` comes from the gate, which sends it again whenever the rules change."""
    network = wake()
    files.write(config)
    network.generation.put(config.get("generation", 0))


def connections() -> int:
    return wake().connections()


def sleep(cut: bool) -> None:
    """Close all of it, for a checkpoint. Without ``cut``, this fails if a connection is open."""
    global _network
    wake().close(cut)
    _network = None
    for each in lingering.on_device():  # A restored gVisor would not have that address.
        raise RuntimeError(
            f"a {each.protocol} socket (port {each.port}) uses the sandbox's outward address. Close it, or "
            "bind it to 127.0.0.1 or 0.0.0.0"
        )


def resume(config: dict[str, Any] | None) -> None:
    """Serve again, unless `sleep` has failed. A restored guest gets its new gate's ``config``."""
    if _network is None:
        claim(config or {"generation": -1})  # The gate answers an unknown generation with the present one.
