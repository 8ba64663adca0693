"""One client's connection: each request goes to the guest on a stream of its own, and its answer back."""

import asyncio
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import h11

from ..network.streams import SocketStream, Stream, together
from ..network.wire import Malformed
from . import headers
from .guest import GuestStreams
from .site import Admitted, Answer, Site

MAX_HEAD = 64 << 10  # Of a request or a response. Bodies and WebSockets have no limit, and are never held.
MAX_INTERIM = 8  # Responses such as 103 before the real one. They are dropped.
IDLE = 60  # Seconds that a client has to send a request's head.
_LINGER = 2  # Seconds to read on after our last answer. Closing with unread bytes could destroy it.


@dataclass
class Usage:
    requests: int = 0
    sent: int = 0  # By the guest, in bodies and WebSockets.
    received: int = 0


class _ClientLeft(Exception):
    """The client hung up or broke the protocol, so nobody waits for the answer."""


class _Side:
    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], stream: Stream) -> None:
        self.http = h11.Connection(role, max_incomplete_event_size=MAX_HEAD)
        self.stream = stream

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            data = await self.stream.read()
            if self.http.their_state in (h11.IDLE, h11.SEND_RESPONSE):
                # h11 applies its limit only to a head that is still incomplete.
                room = max(1, MAX_HEAD + 1 - len(self.http.trailing_data[0]))
                self.stream.unread(data[room:])
                data = data[:room]
            self.http.receive_data(data)
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.write(self.http.send(event) or b"")


class Exchanges:
    def __init__(self, site: Site, client: SocketStream, streams: GuestStreams, usage: Usage) -> None:
        self._site, self._streams, self._usage = site, streams, usage
        self._socket, self._client = client.socket, _Side(h11.SERVER, client)

    async def serve(self) -> None:
        http = self._client.http
        self._reset_on_close(True)  # An answer that is cut short must not look complete.
        with suppress(_ClientLeft):
            while await self._exchange() and http.our_state is http.their_state is h11.DONE:
                http.start_next_cycle()
            if http.our_state is not h11.SEND_BODY:
                self._reset_on_close(False)
                await self._client.stream.end()
                async with asyncio.timeout(_LINGER):
                    while await self._client.stream.read():
                        pass

    def _reset_on_close(self, wanted: bool) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))

    async def _exchange(self) -> bool:
        """Returns whether there was a request."""
        request = None
        try:
            if request := await self._next_request():
                await self._pass_on(request, self._site.admit(request))
        except Answer as answer:
            await self._answer(answer, has_body=not request or request.method != b"HEAD")
        return request is not None

    async def _next_request(self) -> h11.Request | None:
        try:
            async with asyncio.timeout(IDLE):
                event = await self._client.receive()
        except TimeoutError:
            return None
        except h11.RemoteProtocolError as error:
            text = f"This is not an HTTP/1 request with a head of at most {MAX_HEAD >> 10} KiB."
            raise Answer(error.error_status_hint, text) from None
        return event if isinstance(event, h11.Request) else None

    async def _answer(self, answer: Answer, has_body: bool) -> None:
        if self._client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return  # The guest's answer has begun, so all that is left is to cut it off.
        body = f"{answer.text}\n".encode() if answer.text else b""
        fields = dict(headers.protection(self._site)) | dict(answer.headers)
        fields |= {
            b"Cache-Control": b"no-store",
            b"Connection": b"close",
            b"Content-Length": b"%d" % len(body),
        }
        fields |= {b"Content-Type": b"text/plain; charset=utf-8", b"X-Content-Type-Options": b"nosniff"}
        reason = HTTPStatus(answer.status).phrase
        await self._client.send(
            h11.Response(status_code=answer.status, headers=[*fields.items()], reason=reason)
        )
        if body and has_body:
            await self._client.send(h11.Data(body))
        await self._client.send(h11.EndOfMessage())

    async def _pass_on(self, request: h11.Request, admitted: Admitted) -> None:
        port = self._site.guest_port
        self._usage.requests += 1
        try:
            async with self._streams.open(port) as stream:
                server = _Side(h11.CLIENT, stream)
                await server.send(headers.for_server(self._site, request, admitted))
                if self._client.http.they_are_waiting_for_100_continue:
                    await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
                await together(self._upload(server), self._download(server, admitted), first=True)
                if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
                    await together(
                        self._tunnel(self._client, server), self._tunnel(server, self._client), first=True
                    )
                elif server.http.our_state is not h11.SEND_BODY:
                    await _hang_up(stream)
        except ConnectionRefusedError:
            raise Answer(502, f"Nothing listens on port {port} in the sandbox. Start its server.") from None
        except TimeoutError:
            raise Answer(504, f"The server on port {port} in the sandbox takes no connection.") from None
        except (OSError, h11.ProtocolError, Malformed):
            text = f"The server on port {port} in the sandbox hung up, or its answer is not plain HTTP/1"
            raise Answer(502, f"{text} with a head of at most {MAX_HEAD >> 10} KiB.") from None

    async def _upload(self, server: _Side) -> None:
        """Send the request's body, and then watch for the client's leaving. This never returns."""
        listens = True
        while self._client.http.their_state is h11.SEND_BODY:
            try:
                event = await self._client.receive()
            except (OSError, h11.RemoteProtocolError):
                raise _ClientLeft from None
            try:
                if listens and isinstance(event, h11.Data):
                    self._usage.received += len(event.data)
                    await server.send(event)
                elif listens:
                    await server.send(h11.EndOfMessage())
            except OSError:  # A server may answer without reading all of the request.
                listens = False
        if not await self._client.stream.peek():
            raise _ClientLeft
        await asyncio.Event().wait()

    async def _download(self, server: _Side, admitted: Admitted) -> None:
        for _ in range(MAX_INTERIM + 1):
            head = await server.receive()
            if not isinstance(head, h11.InformationalResponse) or head.status_code == 101:
                break
        else:
            raise Malformed("too many interim responses")
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            raise Malformed("no response")
        await self._client.send(headers.for_client(self._site, head, admitted))
        if isinstance(head, h11.Response):
            while isinstance(event := await server.receive(), h11.Data):
                self._usage.sent += len(event.data)
                await self._client.send(event)
            await self._client.send(h11.EndOfMessage())

    async def _tunnel(self, source: _Side, sink: _Side) -> None:
        """A WebSocket's frames are not read. It is over when either side ends."""
        source.stream.unread(source.http.trailing_data[0])
        while data := await source.stream.read():
            if source is self._client:
                self._usage.received += len(data)
            else:
                self._usage.sent += len(data)
            await sink.stream.write(data)


async def _hang_up(stream: Stream) -> None:
    """Without this the server would see a reset, which many print as an error."""
    with suppress(OSError):
        async with asyncio.timeout(_LINGER):
            await stream.end()
