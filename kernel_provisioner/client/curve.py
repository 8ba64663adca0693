"""CurveZMQ for a kernel's clients.

The channels gate speaks ZeroMQ without encryption. So libzmq serves the kernel's public listeners here, in
the process that started the kernel, and relays each message to a private listener that the gate serves.
The keys never leave this process and its connection file, and libzmq reads only what the gate has rebuilt.

A relay serves one sandbox, from the end of its start. One that outlasted it would hand the next sandbox
the requests that came too late, such as the request to shut down that begins a restart.
"""

import os
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import zmq

from ..errors import SandboxError
from ..ipc import sockets
from .listener import Listener

_BACKLOG = 100_000  # Messages that wait for one slow client, which then misses some. ipykernel keeps 1,000.
_LINGER = 200  # Milliseconds for the last replies to leave.


class Keys(NamedTuple):
    public: bytes
    secret: bytes


def keys_for(manager: Any) -> Keys | None:
    """Make keys as ``transport_encryption`` asks, and leave them with the manager for its clients.

    With "required", the manager has refused a kernelspec that does not offer CurveZMQ.
    """
    mode = getattr(manager, "transport_encryption", "disabled")  # Older releases of jupyter_client lack it.
    is_wanted = mode == "required" or (mode == "auto" and manager._kernel_supports_curve_encryption())
    if is_wanted and not manager.curve_publickey:
        manager.curve_publickey, manager.curve_secretkey = zmq.curve_keypair()
    if not getattr(manager, "curve_publickey", None):
        return None
    keys = Keys(manager.curve_publickey, manager.curve_secretkey or b"")
    with suppress(ValueError, zmq.ZMQError):
        if zmq.curve_public(keys.secret) == keys.public:
            return keys
    raise SandboxError(
        "The curve_publickey and curve_secretkey of the kernel's manager are not a pair. Give it neither, "
        "or both from zmq.curve_keypair()."
    )


def listen_privately(opened: ExitStack) -> Listener:
    """The socket's file is removed at once, so that only this process's descriptor leads to it."""
    with tempfile.TemporaryDirectory(prefix="jupyter-sandbox-") as folder:
        listening = opened.enter_context(sockets.listen(Path(folder, "socket")))
        opened.callback(os.close, file := os.open(Path(folder, "socket"), os.O_PATH))
    return Listener(listening, f"ipc:///proc/self/fd/{file}")


class Relay:
    """``private`` has a listener for each of ``public``. ``iopub`` is that channel's place in both."""

    def __init__(
        self, keys: Keys, public: Sequence[Listener], private: Sequence[Listener], iopub: int
    ) -> None:
        self._context = zmq.Context()
        pairs = []
        try:
            for number, listener in enumerate(public):
                outer = self._context.socket(zmq.XPUB if number == iopub else zmq.ROUTER)
                inner = self._context.socket(zmq.XSUB if number == iopub else zmq.DEALER)
                _serve(outer, keys, listener)
                _dial(inner, private[number].url)
                pairs.append((outer, inner))
        except BaseException:
            self._context.destroy(0)
            raise
        for pair in pairs:
            threading.Thread(target=_relay, args=pair, name="jupyter-sandbox curve", daemon=True).start()

    def close(self) -> None:
        self._context.term()  # This ends the threads, and waits until they have closed their sockets.


def _serve(outer: "zmq.Socket[bytes]", keys: Keys, listener: Listener) -> None:
    outer.curve_publickey, outer.curve_secretkey = keys
    outer.curve_server = True
    outer.sndhwm, outer.linger = _BACKLOG, _LINGER
    # Each new subscriber gets its welcome, and a client that connects again keeps its identity.
    outer.setsockopt(zmq.XPUB_VERBOSE if outer.type == zmq.XPUB else zmq.ROUTER_HANDOVER, 1)
    listener.lend_to(outer)


def _dial(inner: "zmq.Socket[bytes]", url: str) -> None:
    inner.identity = b"curve"  # The gate sends a prompt to the stdin socket with the shell's identity.
    inner.linger = 0
    inner.handshake_ivl = 0  # Once the sandbox has ended nothing answers, and to dial again would not help.
    inner.connect(url)


def _relay(outer: "zmq.Socket[bytes]", inner: "zmq.Socket[bytes]") -> None:
    with outer, inner, suppress(zmq.ContextTerminated):
        zmq.proxy(outer, inner)
