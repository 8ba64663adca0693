"""Firecracker's API: JSON over HTTP, on one connection."""

import json
import socket
import struct
from typing import Any

import h11

from ...errors import SandboxError

_MAX_REPLY = 1 << 16  # Replies are empty, a few figures, or one line that names a fault.


class Refused(SandboxError):
    """Firecracker has answered a request with an error."""


class Api:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_REPLY)

    def close(self) -> None:
        self._socket.close()

    def fileno(self) -> int:
        """Between requests it becomes readable only when Firecracker has ended."""
        return self._socket.fileno()

    def server_pid(self) -> int:
        credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        return int(struct.unpack("3i", credentials)[0])

    def call(self, method: str, path: str, body: dict[str, Any] | None, timeout: float) -> bytes:
        """Make a request. Raises SandboxError unless Firecracker carries it out."""
        data = b"" if body is None else json.dumps(body).encode()
        headers = [("Host", "vmm"), ("Content-Type", "application/json"), ("Content-Length", str(len(data)))]
        events = h11.Request(method=method, target=path, headers=headers), h11.Data(data), h11.EndOfMessage()
        try:
            self._socket.settimeout(timeout)
            self._socket.sendall(b"".join(self._http.send(event) or b"" for event in events))
            status, reply = self._read_reply()
            self._http.start_next_cycle()
        except TimeoutError:
            raise SandboxError(f"Firecracker did not answer {method} {path} in {timeout:g} s.") from None
        except (OSError, h11.ProtocolError) as error:
            raise SandboxError(f"Firecracker failed during {method} {path}: {error}.") from None
        if status >= 300:
            raise Refused(f"Firecracker refused {method} {path}: {reply.decode(errors='replace')!r}.")
        return reply

    def _read_reply(self) -> tuple[int, bytes]:
        status, reply, received = 0, b"", 0
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                if not (data := self._socket.recv(4096)):
                    raise ConnectionError("it closed the connection")
                if (received := received + len(data)) > _MAX_REPLY:
                    raise ConnectionError(f"its reply is over {_MAX_REPLY} bytes")
                self._http.receive_data(data)
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                reply += event.data
        return status, reply
