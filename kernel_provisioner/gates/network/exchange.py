"""One HTTP request and its reply.

Both are parsed and written anew, so the server reads exactly the request that was judged. Bodies stream.
"""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import h11

from ...policy.hosts import PIP, Address, bracketed, reserved_kind
from .journal import Journal
from .mask import Mask
from .pip_index import INSTALLER_HEADERS, Page
from .reply import Body, Unreadable
from .rules import NO_PROXY, UNCHECKED, Denied, Destination, Rules, same_server
from .secrets import Headers, Secret, replacements
from .sniff import authority_host
from .streams import Stream, copy, together

MAX_HEAD = 1 << 16  # Of a request or a reply. Most servers take 8 KiB.
HEAD = 20  # Seconds from a request's first byte to the end of its head.

_OVERRIDES = {
    b"x-http-method-override",
    b"x-http-method",
    b"x-method-override",
    b"x-original-url",
    b"x-rewrite-url",
}
_ECHOING = ("TRACE", "TRACK")  # These ask a server to send the headers back.
_ABSOLUTE = re.compile(rb"(?i)https?://([^/?#]*)(.*)")


@dataclass
class Route:
    """What the exchanges of one connection share."""

    to: Destination
    guest: Stream
    server: Stream
    address: Address | None
    forwarding: Headers | None = None
    tls: bool = False  # The server was asked to prove that it is `to.host`,
    verified: bool = False  # and did.


class Exchange:
    def __init__(self, number: int, route: Route, rules: Rules, secrets: list[Secret], journal: Journal):
        self._number, self._route, self._rules = number, route, rules
        self._secrets, self._journal = secrets, journal
        self._guest = h11.Connection(h11.SERVER, MAX_HEAD)
        self._server = h11.Connection(h11.CLIENT, MAX_HEAD)
        self._pip = rules.pip
        self._origin = rules.pip.serves(*route.to) if rules.pip else None
        self._masked = replacements(secrets)
        self._method = self._path = self._rule = ""
        self._used: list[str] = []
        self._is_page = self._teaches = self._logged_in = False
        self._unreported = self._sent_whole = self._reusable = False

    async def run(self) -> bool:
        """Returns whether the connection can carry another exchange."""
        if not await self._route.guest.peek():
            return False
        try:
            try:
                async with asyncio.timeout(HEAD):
                    request = await _next(self._guest, self._route.guest)
                assert isinstance(request, h11.Request)
                onward = self._judge(request)
            except (h11.ProtocolError, TimeoutError):
                raise Denied(
                    "it is not well-formed HTTP/1.1, which is all that can be checked", advice=UNCHECKED
                ) from None
        except Denied as denial:
            self._rule, self._unreported = denial.rule, True
            self.report("denied", error=str(denial))
            what = f"{self._method[:20]} {self._route.to}{self._path[:100]}".strip()
            await self._refuse(HTTPStatus.FORBIDDEN, self._journal.blocked(what, denial))
            return False
        self._unreported = True
        try:
            await self._route.server.write(self._server.send(onward))
            await together(self._pass_reply(request), self._pass_body(), first=True)
        except (h11.ProtocolError, Unreadable) as error:
            why = str(error) if isinstance(error, Unreadable) else "the exchange was malformed or cut short"
            self.report(error=why)
            silent = not any(self._server.trailing_data[0]) and self._server.trailing_data[1]
            if silent or self._guest.our_state is not h11.SEND_RESPONSE:
                raise ConnectionAbortedError(why) from None
            await self._refuse(HTTPStatus.BAD_GATEWAY, f"The sandbox cannot pass on {self._route.to}: {why}.")
            return False
        finally:
            self.report(error="no reply")
        if self._guest.our_state is h11.SWITCHED_PROTOCOL:
            await together(copy(self._route.guest, self._route.server), self._pass_switched())
            return False
        return self._reusable and self._sent_whole

    def report(self, verdict: str = "allowed", status: int | None = None, error: str | None = None) -> None:
        """Record the request, once: when its reply begins, or sooner if it is asked for."""
        if self._unreported:
            self._unreported = False
            self._journal.record(
                "request",
                *self._route.to,
                verdict,
                self._rule,
                connection=self._number,
                method=self._method or None,
                path=self._path or None,
                status=status,
                secrets=self._used or None,
                error=error,
            )

    def _judge(self, request: h11.Request) -> h11.Request:
        """The request to send on. Raises Denied."""
        route, target, fields = self._route, request.target, dict(request.headers)
        authority = fields.get(b"host") or str(route.to).encode()
        if absolute := _ABSOLUTE.fullmatch(target):
            target = absolute[2] if absolute[2].startswith(b"/") else b"/" + absolute[2]
        self._method, self._path = request.method.decode(), target.partition(b"?")[0].decode("latin-1")
        try:
            named = authority_host(authority)
            if absolute and not same_server(route.to.host, authority_host(absolute[1])):
                raise Denied("it asks that server to act as a proxy", advice=NO_PROXY)
        except ValueError:
            raise Denied("its Host header is not a host") from None
        if self._method.upper() == "CONNECT":
            raise Denied("it asks that server to act as a proxy", advice=NO_PROXY)
        if self._method.upper() in _ECHOING and route.forwarding:
            raise Denied("it would have the host's proxy repeat its login")
        if not request.http_version.startswith(b"1.") or not (target.startswith(b"/") or target == b"*"):
            raise h11.RemoteProtocolError("version or target")
        if b"transfer-encoding" in fields and b"content-length" in fields:
            raise h11.RemoteProtocolError("two lengths")
        self._rules.name(route.to, named)

        headers = _without(request.headers.raw_items(), b"host")
        if any(name == b"upgrade" and re.search(rb"(?i)h2|tls|spdy", each) for name, each in request.headers):
            # Requests would go on where we cannot read them. An upgrade is an offer, so HTTP/1.1 carries on.
            headers = _without(headers, b"upgrade", b"http2-settings")
        carries = _carries(self._method, {name.lower(): value for name, value in headers})
        self._rule = self._rules.request(route.to, route.address, self._method, self._path, carries)

        if self._rule == PIP:
            headers = [(name, value) for name, value in headers if name.lower() in INSTALLER_HEADERS]
        if same_server(route.to.host, named):
            headers = self._with_secrets(headers, bool(carries))
            headers = self._with_login(headers, b"?" in target, bool(carries))
        if self._teaches:  # The mirror may repeat this port in its links.
            port = "" if route.to.port == (443 if route.tls else 80) else f":{route.to.port}"
            authority = f"{bracketed(named)}{port}".encode()
        if self._masked or self._is_page:
            headers = _without(headers, b"accept-encoding", b"te", b"sec-websocket-extensions")
            headers.append((b"Accept-Encoding", b"identity"))
        if route.forwarding is not None:
            target = f"http://{route.to}".removesuffix(":80").encode() + target
            headers = _without(headers, b"proxy-authorization") + route.forwarding
        return h11.Request(method=request.method, target=target, headers=[(b"Host", authority), *headers])

    def _with_secrets(self, headers: Headers, carries: bool) -> Headers:
        to, method = self._route.to, self._method
        for secret in self._secrets:
            if (filled := secret.put_into(headers)) == headers:
                continue
            unsent = f"{secret.name} was not sent to {to}:"
            if not self._route.verified:
                self._journal.note(f"{unsent} secrets go only over verified TLS. Use an https:// address.")
            elif method.upper() in _ECHOING or not secret.is_for_request(to, method, self._path, carries):
                self._journal.note(
                    f"{unsent} it is not for that method and path. To send it, widen its `hosts`."
                    " `jupyter sandbox policy` names the file."
                )
            else:
                headers = filled
                self._used.append(secret.name)
        return headers

    def _with_login(self, headers: Headers, has_query: bool, carries: bool) -> Headers:
        origin = self._origin
        if not origin or origin.tls != self._route.tls or carries or self._method not in ("GET", "HEAD"):
            return headers
        plain = not has_query and all(name.lower() in INSTALLER_HEADERS for name, _ in headers)
        self._is_page = plain and origin.is_page(self._path)
        self._teaches = self._is_page or (plain and origin.is_download(self._path))
        if self._is_page:  # An answer of "not modified" would hide its links from us.
            headers = _without(headers, b"if-none-match", b"if-modified-since", b"range")
        if login := origin.authorization(self._path):
            self._logged_in, self._masked = True, self._masked | origin.replacements()
            headers = [*_without(headers, b"authorization"), (b"Authorization", login)]
        return headers

    async def _pass_body(self) -> None:
        """Never returns: the exchange ends with its reply."""
        guest, server = self._route.guest, self._route.server
        while not isinstance(event := await _next(self._guest, guest), h11.EndOfMessage):
            assert isinstance(event, h11.Data)
            if not await _offer(server, self._server.send(event)):
                break
        else:
            guest.unread(self._guest.trailing_data[0])
            self._sent_whole = await _offer(server, self._server.send(h11.EndOfMessage()))
            if not await guest.peek():
                await server.end()
        await asyncio.Event().wait()

    async def _pass_reply(self, request: h11.Request) -> None:
        guest, server, mask = self._route.guest, self._route.server, Mask(self._masked)
        while isinstance(head := await _next(self._server, server), h11.InformationalResponse):
            if request.http_version == b"1.1":
                headers = self._reply_headers(head, mask)
                early = h11.InformationalResponse(
                    status_code=head.status_code, reason=mask.whole(head.reason), headers=headers
                )
                await guest.write(self._guest.send(early))
            if head.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                server.unread(self._server.trailing_data[0])
                return self.report(status=head.status_code)
        if not isinstance(head, h11.Response):
            raise ConnectionAbortedError("the server closed the connection")
        self.report(status=head.status_code)

        fields, headers = dict(head.headers), self._reply_headers(head, mask)
        empty = self._method == "HEAD" or head.status_code in (204, 304)
        body = Body() if empty else self._body(head, mask)
        if body.resizes:
            headers = _without(headers, b"content-length", b"content-encoding")
        sized = b"content-length" in fields and b"transfer-encoding" not in fields
        delimited = empty or sized or b"transfer-encoding" in fields
        self._reusable = delimited and _keeps_alive(request) and _keeps_alive(head)
        if not self._reusable:
            headers = [*_without(headers, b"connection"), (b"Connection", b"close")]
        reply = h11.Response(status_code=head.status_code, reason=mask.whole(head.reason), headers=headers)
        await guest.write(self._guest.send(reply))

        if sized and not empty and not body:
            # Downloads: h11 would copy each chunk three more times.
            server.unread(self._server.trailing_data[0])
            return await _copy_exactly(server, guest, int(fields[b"content-length"]))
        while isinstance(event := await _next(self._server, server), h11.Data):
            for piece in body.feed(bytes(event.data)):
                await guest.write(self._guest.send(h11.Data(data=piece)))
                await asyncio.sleep(0)
        last = self._guest.send(h11.Data(data=rest)) if (rest := body.flush()) else b""
        await guest.write(last + self._guest.send(h11.EndOfMessage()))
        server.unread(self._server.trailing_data[0])

    def _reply_headers(self, head: h11.Response | h11.InformationalResponse, mask: Mask) -> Headers:
        headers = []
        for name, value in head.headers.raw_items():
            if name.lower() == b"set-cookie" and self._logged_in:
                continue  # A session is as good as the login.
            if name.lower() == b"location" and self._teaches and self._pip and self._origin:
                value = self._pip.follow(value, self._origin, self._reach(), redirect=True)
            headers.append((mask.whole(name), mask.whole(value)))
        return headers

    def _body(self, head: h11.Response, mask: Mask) -> Body:
        fields, page = dict(head.headers), None
        if self._pip and self._origin and head.status_code == HTTPStatus.OK:
            if self._is_page:
                page = Page(
                    self._pip, self._origin, self._reach(), b"json" in fields.get(b"content-type", b"")
                )
            elif not self._secrets and self._origin.is_download(self._path):
                return Body()  # Its hash must match, and it is the same file for everyone.
        encodings = [value for name, value in head.headers if name == b"content-encoding"]
        return Body(mask, page, b",".join(encodings))

    def _reach(self) -> str | None:
        return reserved_kind(self._route.address or self._route.to.host)

    async def _pass_switched(self) -> None:
        mask = Mask(self._masked)
        while data := await self._route.server.read():
            # The server may say no more until the guest has all of this message.
            await self._route.guest.write(mask.feed(data) + mask.release())
        await self._route.guest.write(mask.flush())
        await self._route.guest.end()

    async def _refuse(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n"
        head = f"HTTP/1.1 {status.value} {status.phrase} (sandbox)\r\nContent-Type: text/plain\r\n"
        head += f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        await self._route.guest.write((head if self._method == "HEAD" else head + body).encode())


async def _next(parser: h11.Connection, stream: Stream) -> object:
    while (event := parser.next_event()) is h11.NEED_DATA:
        data = await stream.read()
        if parser.their_state in (h11.IDLE, h11.SEND_RESPONSE) and len(data) > MAX_HEAD:
            # h11 bounds only a head that is incomplete.
            stream.unread(data[MAX_HEAD:])
            data = data[:MAX_HEAD]
        parser.receive_data(data)
    return event


async def _offer(server: Stream, data: bytes) -> bool:
    """A server may stop reading a request in order to refuse it, and its reply should still be passed on."""
    with suppress(OSError):
        await server.write(data)
        return True
    return False


async def _copy_exactly(source: Stream, sink: Stream, count: int) -> None:
    while count:
        if not (data := await source.read()):
            raise ConnectionAbortedError("the reply was cut short")
        source.unread(data[count:])
        await sink.write(data[:count])
        count -= min(count, len(data))


def _without(headers: Headers, *names: bytes) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in names]


def _keeps_alive(message: h11.Request | h11.Response) -> bool:
    closes = any(name == b"connection" and b"close" in value.lower() for name, value in message.headers)
    return message.http_version == b"1.1" and not closes


def _carries(method: str, fields: dict[bytes, bytes]) -> str:
    if b"upgrade" in fields:
        return "a change of protocol"
    if _OVERRIDES & {name.replace(b"_", b"-") for name in fields}:
        return "a header that overrides its method or path"
    has_body = b"transfer-encoding" in fields or int(fields.get(b"content-length", 0))
    return "a body" if has_body and method in ("GET", "HEAD") else ""
