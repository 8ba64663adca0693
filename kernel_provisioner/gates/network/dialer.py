"""Reaches an allowed destination: directly, or through the proxy that the user's variables name."""

import asyncio
import base64
import errno
import os
import re
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from itertools import zip_longest
from urllib.parse import unquote, urlsplit

from ...policy.hosts import HOST_LOOPBACK, Address, Host, normalise, reserved_kind
from .rules import DEFAULT, Denied, Destination, Rules
from .streams import SocketStream, Stream
from .trust import Trust

DIAL = 30  # Seconds to resolve, connect, and hear from a proxy.
_STAGGER = 0.25  # Seconds before the next address is tried beside a silent one (RFC 8305).
_MAX_ADDRESSES = 6
_MAX_PROXY_REPLY = 1 << 14
_LOOPBACK = [ip_address("127.0.0.1"), ip_address("::1")]


@dataclass
class Upstream:
    socket: SocketStream
    stream: Stream
    address: Address | None = None  # None where a proxy picks it.
    proxy: str | None = None
    forwarding: list[tuple[bytes, bytes]] | None = (
        None  # Headers for a proxy that takes requests, not a tunnel.
    )


def describe(error: BaseException) -> str:
    """Why upstream failed, in words that hold nothing it sent."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate cannot be verified: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    return str(error) or "the connection was closed"


def is_listening(port: int) -> bool:
    """Whether the host's loopback is known to have a server on ``port``, found without disturbing it."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def bypasses_proxy(to: Destination, no_proxy: str) -> bool:
    """Reads NO_PROXY as curl does: domains with all beneath them, addresses, ranges, ports and ``*``."""
    for entry in no_proxy.replace(",", " ").split():
        if with_port := re.fullmatch(r"([^:]*|\[.*\]):([0-9]{1,5})", entry):
            if int(with_port[2]) != to.port:
                continue
            entry = with_port[1]
        if entry == "*":
            return True
        with suppress(ValueError):
            if isinstance(to.host, str):
                if f".{to.host}".endswith(f".{normalise(entry.lstrip('*.'))}"):
                    return True
            elif to.host in ip_network(entry.strip("[]"), strict=False):
                return True
    return False


class Dialer:
    def __init__(self, environ: Mapping[str, str], trust: Trust) -> None:
        self._environ, self._trust = environ, trust

    async def dial(self, to: Destination, rules: Rules) -> Upstream:
        """Raises Denied for an address that may not be reached, and OSError for one that cannot."""
        origin = rules.pip.serves(*to) if rules.pip else None
        plain_http = not origin.tls if origin else to.port == 80
        proxy = rules.pip.settings.get("proxy") if origin and rules.pip else None
        if not proxy and not bypasses_proxy(to, self._variable("no_proxy")):
            proxy = self._variable("http_proxy" if plain_http else "https_proxy") or self._variable(
                "all_proxy"
            )
        async with asyncio.timeout(DIAL):
            if proxy and reserved_kind(to.host) != "loopback":
                return await self._through(proxy, to, plain_http, rules)
            addresses = _permitted(await _resolve(to.host), lambda each: rules.address(to, each))
            stream, address = await _connect(addresses, to.port)
            return Upstream(stream, stream, address)

    def _variable(self, name: str) -> str:
        return self._environ.get(name) or self._environ.get(name.upper(), "")

    async def _through(self, proxy: str, to: Destination, plain_http: bool, rules: Rules) -> Upstream:
        try:
            url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
            at = Destination(
                normalise(url.hostname or ""), url.port or {"http": 80, "https": 443}[url.scheme]
            )
            if url.scheme not in ("http", "https"):
                raise ValueError
        except (ValueError, KeyError):
            raise ConnectionError("the host's proxy setting is not an http:// or https:// address") from None
        login = base64.b64encode(f"{unquote(url.username or '')}:{unquote(url.password or '')}".encode())
        headers = [(b"Proxy-Authorization", b"Basic " + login)] if url.username else []
        raw = None
        if not isinstance(to.host, str):
            rules.grant(to, to.host)
        try:
            addresses = _permitted(await _resolve(at.host), lambda each: rules.grant(at, each, True))
            raw, _ = await _connect(addresses, at.port)
            stream = await self._trust.connect(raw, at.host) if url.scheme == "https" else raw
            if not plain_http:
                await _tunnel(stream, to, headers)
        except BaseException as error:
            if raw:
                raw.close()
            if isinstance(error, OSError | EOFError | ValueError):
                raise ConnectionError(f"the proxy {at}: {describe(error)}") from None
            raise
        raw.sent = raw.received = 0
        address = None if isinstance(to.host, str) else to.host
        return Upstream(raw, stream, address, str(at), headers if plain_http else None)


async def _tunnel(stream: Stream, to: Destination, headers: list[tuple[bytes, bytes]]) -> None:
    lines = [f"CONNECT {to} HTTP/1.1".encode(), f"Host: {to}".encode(), *map(b": ".join, headers)]
    await stream.write(b"\r\n".join(lines) + b"\r\n\r\n")
    status = re.match(rb"HTTP/1\.[01] ([0-9]{3})", await stream.read_until(b"\r\n\r\n", _MAX_PROXY_REPLY))
    if not status or not status[1].startswith(b"2"):
        code = status[1].decode() if status else "something other than HTTP"
        raise ConnectionError(f"it answered {code} (a host in NO_PROXY is dialled directly)")


async def _resolve(host: Host) -> list[Address]:
    """The addresses of ``host``, with the two families taking turns."""
    if not isinstance(host, str):
        return [host]
    if host == HOST_LOOPBACK:
        return _LOOPBACK
    found = await asyncio.get_running_loop().getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    families: dict[int, list[Address]] = {}
    for family, _, _, _, where in found:
        address = ip_address(str(where[0]).partition("%")[0])
        families.setdefault(family, []).append(getattr(address, "ipv4_mapped", None) or address)
    return list(dict.fromkeys(each for turn in zip_longest(*families.values()) for each in turn if each))


def _permitted(addresses: list[Address], judge: Callable[[Address], None]) -> list[Address]:
    permitted, denials = [], []
    for address in addresses:
        try:
            judge(address)
            permitted.append(address)
        except Denied as denial:
            # Denying one address of a server must not leave it reachable at another.
            if denial.rule != DEFAULT:
                raise
            denials.append(denial)
    if not permitted:
        raise denials[0]
    return permitted[:_MAX_ADDRESSES]


async def _connect(addresses: list[Address], port: int) -> tuple[SocketStream, Address]:
    waiting = list(addresses)
    attempts: dict[asyncio.Task[socket.socket], Address] = {}
    errors: list[BaseException] = []
    try:
        while waiting or attempts:
            if waiting:
                address = waiting.pop(0)
                attempts[asyncio.create_task(_attempt(address, port))] = address
            pause = _STAGGER if waiting else None
            done, _ = await asyncio.wait(attempts, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                address = attempts.pop(task)
                if (error := task.exception()) is None:
                    return SocketStream(task.result()), address
                errors.append(error)
        raise errors[0]
    finally:
        for task in attempts:
            if not task.cancel() and not task.exception():
                task.result().close()


async def _attempt(address: Address, port: int) -> socket.socket:
    connection = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
    except BaseException:
        connection.close()
        raise
    return connection
