"""One connection of the guest, from its request to its last record."""

import asyncio
import socket
import ssl
import time
from contextlib import suppress

from ...policy.hosts import PIP, WEB_PORTS, Host, HostRule
from . import sniff
from .asking import AllowedOnce, Asking
from .claim import Claim
from .dialer import Upstream, describe
from .exchange import Exchange, Route
from .journal import Journal
from .rules import UNCHECKED, Denied, Destination, same_server
from .sniff import Kind
from .streams import CHUNK, SocketStream, Stream, TlsStream, copy, together
from .wire import Frames, Malformed

OPENING = 20  # Seconds for the rest of a ClientHello.
_UNSURE = 1  # Seconds for the rest of what may be a request line, before it is taken for another protocol.
_LINGER = 5  # Seconds for which the guest may go on sending to a server that has finished.
_PIP = HostRule(PIP)
_REVOKED = "its rule was revoked"


class Connection:
    def __init__(self, number: int, to: Destination, guest: SocketStream, claim: Claim, journal: Journal):
        self.to = to
        self.guest = Frames(guest)
        self._number, self._link, self._claim, self._journal = number, guest, claim, journal
        self._rules = claim.rules
        guest.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)  # Room for a whole frame.
        self._secrets = [secret for secret in claim.secrets if secret.is_for(to)]
        self._task = asyncio.current_task()
        self._started = time.monotonic()
        self._rule = ""
        self._granted: set[HostRule] = set()
        self._upstream: Upstream | None = None
        self._exchange: Exchange | None = None
        self._counted = 0, 0
        self._server_name: Host | None = None
        self._denied_address: Host | None = None
        self._cut: str | None = None

    async def run(self, asking: Asking) -> None:
        verdict, error, clean = "allowed", None, False
        try:
            try:
                self._rule = self._rules.connect(self.to)
            except Denied as denial:
                self._rules = await asking.hold(self._number, self._rules, self.to, denial)
                self._rule = self._rules.connect(self.to)
            self.review()
            upstream = await self._dial()
            self._record("open")
            await self._link.write(b"1" if isinstance(self._rules, AllowedOnce) else b"+")
            await self._carry(upstream)
            clean = True
        except Denied as denial:
            verdict, self._rule, error = "denied", denial.rule, str(denial)
            self._denied_address = denial.address
            self._journal.blocked(str(self.to), denial)
        except (OSError, EOFError, Malformed) as failure:
            error = describe(failure)
        except asyncio.CancelledError:
            error = self._cut or "the sandbox ended"
            if self._cut:
                self._journal.note(f"Closed the connection to {self.to}: {error}.")
            raise
        finally:
            if self._upstream:
                self._upstream.socket.close(abort=not clean)
            self._record("closed", verdict, error)
        if clean:
            with suppress(OSError, Malformed):
                async with asyncio.timeout(_LINGER):
                    while await self.guest.read():
                        pass

    def cut(self, why: str) -> None:
        self._cut = why
        if self._task:
            self._task.cancel()

    def review(self) -> None:
        """Close it if it has lost its rule. What is in flight may rest on any rule that ever applied."""
        if not self._rule:  # It is held.
            return None
        now = self._rules.allowing(self.to)
        try:
            self._rules.connect(self.to)
            if self._upstream and self._upstream.address:
                self._rules.address(self.to, self._upstream.address)
        except Denied:
            return self.cut(_REVOKED)
        if self._rules.pip and self._rules.pip.serves(*self.to):
            now.append(_PIP)
        self._granted.update(now)
        if self._granted != set(now) and all(rule.narrowed or rule == _PIP for rule in now):
            self.cut(_REVOKED)

    def report(self) -> None:
        """Record what has happened since the last record."""
        if self._exchange:
            self._exchange.report()
        if self._upstream and self._counted != (self._upstream.socket.sent, self._upstream.socket.received):
            self._record("running")

    def _record(self, state: str, verdict: str = "allowed", error: str | None = None) -> None:
        upstream, before = self._upstream, self._counted
        address = upstream.address if upstream else self._denied_address
        if upstream:
            self._counted = upstream.socket.sent, upstream.socket.received
        self._journal.record(
            "connect",
            *self.to,
            verdict,
            self._rule,
            connection=self._number,
            state=state,
            address=str(address) if address else None,
            proxy=upstream.proxy if upstream else None,
            server_name=str(self._server_name) if self._server_name else None,
            sent=self._counted[0] - before[0],
            received=self._counted[1] - before[1],
            duration=round(time.monotonic() - self._started, 6),
            error=error,
        )

    async def _dial(self) -> Upstream:
        try:
            self._upstream = await self._claim.dialer.dial(self.to, self._rules)
        except OSError as error:
            if not isinstance(error, ConnectionRefusedError):  # That one the program reports as it is.
                self._note_unreachable(error)
            raise
        if self._upstream.address:  # A rule may have been revoked meanwhile.
            self._rules.address(self.to, self._upstream.address)
        return self._upstream

    def _note_unreachable(self, error: OSError) -> None:
        advice = (
            "Check the name and the host's own network. Behind a proxy, start Jupyter with HTTPS_PROXY set."
        )
        if isinstance(error, ssl.SSLCertVerificationError):
            advice = "If a private authority signed it, start Jupyter with its certificate in SSL_CERT_FILE."
        self._journal.note(f"{self.to} is allowed, but the host cannot reach it: {describe(error)}. {advice}")

    async def _carry(self, upstream: Upstream) -> None:
        web_port = self.to.port in WEB_PORTS
        inspected = bool(self._secrets) or self._rules.narrows(self.to, upstream.address)
        only_http = inspected or upstream.forwarding is not None
        if self._rules.inspects(self.to):
            inspected, only_http = True, only_http or web_port

        if await together(self.guest.peek(), upstream.stream.peek(), first=True):
            if not await upstream.stream.peek():
                await self.guest.end()
                if only_http or inspected:
                    return
            elif only_http:
                raise Denied(
                    "the server does not speak HTTP, and only HTTP can be checked here", advice=UNCHECKED
                )
            # The server speaks first, so this is neither HTTP nor TLS, whatever the guest then sends.
            await together(copy(upstream.stream, self.guest), self._send_late(upstream.stream, inspected))
            return

        kind = await self._classify()
        if kind is Kind.TLS and upstream.forwarding is None:
            await self._check_server_name()
            if inspected:
                await self._inspect(upstream)
            else:
                await together(copy(self.guest, upstream.stream), copy(upstream.stream, self.guest))
        elif kind is Kind.HTTP or only_http or (kind is Kind.HTTP2 and web_port):
            await self._read(
                Route(self.to, self.guest, upstream.stream, upstream.address, upstream.forwarding)
            )
        else:
            await together(self._send_opaque(upstream.stream, kind), copy(upstream.stream, self.guest))

    async def _classify(self) -> Kind:
        web_port, data = self.to.port in WEB_PORTS, await self.guest.read()
        with suppress(TimeoutError):
            async with asyncio.timeout(_UNSURE):
                while sniff.classify(data, web_port) is Kind.UNSURE and len(data) < sniff.MAX_OPENING:
                    if not (more := await self.guest.read()):
                        break
                    data += more
        self.guest.unread(data)
        return sniff.classify(data, web_port)

    async def _check_server_name(self) -> None:
        data = b""
        try:
            async with asyncio.timeout(OPENING):
                while (hello := sniff.client_hello(data)) is None:
                    if not (more := await self.guest.read()):
                        raise ValueError("it is cut short")
                    data += more
            self._server_name = sniff.server_name(hello)
        except (ValueError, TimeoutError) as error:
            raise Denied(f"its TLS handshake cannot be checked ({describe(error)})") from None
        self.guest.unread(data)
        if self._server_name:
            self._rules.name(self.to, self._server_name)

    async def _send_late(self, sink: Stream, inspected: bool) -> None:
        kind = await self._classify()
        if kind is Kind.TLS:
            if inspected:
                raise Denied(
                    "its server spoke before the TLS handshake, which then cannot be inspected",
                    advice=UNCHECKED,
                )
            await self._check_server_name()
        await self._send_opaque(sink, kind)

    async def _send_opaque(self, sink: Stream, kind: Kind) -> None:
        first_line, first_records = sniff.FirstLine(), sniff.FirstRecords()
        while data := await self.guest.read():
            if kind not in (Kind.TLS, Kind.HTTP2) and first_line.is_http(data):
                raise Denied("it sends HTTP in a way that cannot be checked")
            if kind is not Kind.TLS and first_records.is_tls(data):
                raise Denied("it starts TLS in a way that cannot be checked")
            await sink.write(data)
        await sink.end()

    async def _inspect(self, upstream: Upstream) -> None:
        named = self._server_name or self.to.host
        ours = same_server(self.to.host, named)  # Else the guest dialled an address and asked it for a name.
        pip = self._rules.pip
        origin = pip.serves(*self.to) if pip and ours else None
        verify = origin is None or origin.verified
        bundle = pip.settings.get("cert", "") if pip and origin else ""
        identity = pip.settings.get("client-cert", "") if pip and origin and origin.configured else ""
        try:
            name = self.to.host if ours else named
            server = await self._claim.trust.connect(upstream.stream, name, verify, bundle, identity)
        except OSError as error:
            self._note_unreachable(error)
            raise
        guest = TlsStream(self.guest, self._claim.authority.context_for(named))
        try:
            await guest.handshake()
        except OSError:
            self._journal.note(
                f"TLS to {self.to} is inspected, and a program broke off the handshake."
                " It must speak HTTP/1.1 and trust the certificates in $SSL_CERT_FILE. Otherwise allow"
                " that host with no preset, method or path, and give it no secret."
            )
            raise
        await self._read(Route(self.to, guest, server, upstream.address, tls=ours, verified=ours and verify))

    async def _read(self, route: Route) -> None:
        while True:
            self._exchange = Exchange(self._number, route, self._rules, self._secrets, self._journal)
            if not await self._exchange.run():
                break
            # Between requests a server has only one thing to say: that it is closing.
            if await together(route.guest.peek(), route.server.peek(), first=True):
                break
        await route.guest.end()
