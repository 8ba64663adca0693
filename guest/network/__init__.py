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
from collections.abc import Callable
from typing import Any

from . import device, files
from .host import Host
from .loop import Loop
from .refusals import Refusals
from .resolver import Names, Resolver
from .shortcuts import Shortcuts
from .switch import Switch

_host: Host | None = None
_loop: Loop | None = None
_generation: queue.SimpleQueue[int] = queue.SimpleQueue()  # Passes the claim's generation to the thread.


def start(dial: Callable[[], socket.socket]) -> None:
    """Called once at boot, before the snapshot. ``dial`` reaches the gate, once the guest is restored."""
    global _host
    _host = Host(dial)
    files.prepare()


def wake() -> None:
    """Make the device and the listeners, which gVisor cannot save. Calling it early makes `claim` quicker."""
    global _loop
    if _loop is None:
        assert _host is not None
        loop, names = Loop(), Names()
        shortcuts = Shortcuts(loop, _host)
        Switch(loop, _host, device.create(), names, shortcuts)
        Resolver(loop, _host, names, shortcuts)
        Refusals(loop, _host)
        _host.on_change = [shortcuts.clear]
        _loop = loop
        threading.Thread(target=_serve, args=(_host, loop), name="network", daemon=True).start()


def running_loop() -> Loop:
    """The loop that every relay must run on, because they share one buffer. It runs from the claim on."""
    assert _loop is not None
    return _loop


def _serve(host: Host, loop: Loop) -> None:
    host.watch(loop, _generation.get(), files.write)
    loop.run()


def claim(config: dict[str, Any]) -> None:
    """Start serving. ``config`` comes from the gate, which sends it again whenever the rules change."""
    wake()
    files.write(config)
    _generation.put(config.get("generation", 0))
