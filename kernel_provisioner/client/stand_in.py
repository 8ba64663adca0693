"""Answers for a kernel whose restart could not start a sandbox, and tells each cell why.

Jupyter's server cannot recover from a restart that raises: its clients show "Restarting" for ever, and it
drops the kernel without cleaning up. With a stand-in the kernel lives on, scratch space and all, until the
next restart. The stand-in runs no code.
"""

import logging
import threading
import uuid
from typing import Any

import zmq
from jupyter_client.session import Session

from .endpoints import PORT_NAMES, Endpoints

_POLL = 100  # Milliseconds between looks at whether it should stop.
_LINGER = 200  # Milliseconds for the last reply to leave.
_KINDS = {"iopub_port": zmq.PUB, "hb_port": zmq.REP}
_REPLIES: dict[str, dict[str, Any]] = {
    "kernel_info": {
        "protocol_version": "5.3",
        "implementation": "jupyter-sandbox",
        "implementation_version": "",
        "language_info": {"name": "python", "mimetype": "text/x-python", "file_extension": ".py"},
    },
    "comm_info": {"comms": {}},
    "history": {"history": []},
    "is_complete": {"status": "unknown"},
    "interrupt": {},
    "shutdown": {"restart": True},
}

_log = logging.getLogger(__name__)


class StandIn:
    def __init__(self, endpoints: Endpoints, session: Session, reason: str) -> None:
        self.id = uuid.uuid4().hex
        self.message = f"{reason} Put that right, and restart the kernel."
        self._session = Session(key=session.key, signature_scheme=session.signature_scheme)
        self._stopping = threading.Event()
        self._context = zmq.Context()
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        for name, listener in zip(PORT_NAMES, endpoints.served, strict=True):
            self._sockets[name] = self._context.socket(_KINDS.get(name, zmq.ROUTER))
            listener.lend_to(self._sockets[name])
        self._thread = threading.Thread(target=self._serve, name="jupyter-sandbox stand-in", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        """When this returns, the listeners are free for the next sandbox."""
        self._stopping.set()
        self._thread.join()

    def _serve(self) -> None:
        poller = zmq.Poller()
        for name in ("shell_port", "control_port", "hb_port"):
            poller.register(self._sockets[name], zmq.POLLIN)
        try:
            while not self._stopping.is_set():
                for socket, _ in poller.poll(_POLL):
                    if socket is self._sockets["hb_port"]:
                        socket.send_multipart(socket.recv_multipart())
                    else:
                        self._answer(socket)
        finally:
            self._context.destroy(_LINGER)

    def _answer(self, socket: "zmq.Socket[bytes]") -> None:
        try:
            sender, request = self._session.recv(socket)
        except (ValueError, TypeError, LookupError):
            _log.debug("Dropped a message that is not signed or not whole.")
            return
        if request is None:
            return

        def publish(kind: str, content: dict[str, Any]) -> None:
            self._session.send(self._sockets["iopub_port"], kind, content, request)

        kind, _, suffix = str(request["msg_type"]).rpartition("_")
        error = {
            "ename": "SandboxError",
            "evalue": self.message,
            "traceback": [f"SandboxError: {self.message}"],
        }
        reply: dict[str, Any] = (
            {"status": "ok", **_REPLIES[kind]} if kind in _REPLIES else {"status": "error", **error}
        )
        publish("status", {"execution_state": "busy"})
        if kind == "execute":
            publish("error", error)
            reply["execution_count"] = None
        elif kind == "kernel_info":
            reply["banner"] = self.message
        if suffix == "request":
            self._session.send(socket, f"{kind}_reply", reply, request, sender)
        publish("status", {"execution_state": "idle"})
        if kind == "shutdown":
            self._stopping.set()
