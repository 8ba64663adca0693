"""What the head of a request, and of its response, becomes on its way through the gate."""

import re
from urllib.parse import urljoin, urlsplit

import h11

from .site import COOKIE, Admitted, Answer, Headers, Site, cookies, header

_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade", b"http2-settings"),
    *(b"proxy-authenticate", b"proxy-authorization"),
}
# These make a browser contact another host, open the page to other sites, or act beyond the page.
_DROPPED = {
    *(b"alt-svc", b"link", b"refresh", b"nel", b"report-to", b"reporting-endpoints", b"speculation-rules"),
    *(b"clear-site-data", b"strict-transport-security", b"set-cookie2", b"x-dns-prefetch-control"),
    *(b"referrer-policy", b"timing-allow-origin", b"allow-csp-from", b"origin-trial"),
}
_DROPPED_FAMILIES = (
    *(b"access-control-", b"cross-origin-opener-", b"cross-origin-resource-", b"connection-allowlist"),
    *(b"attribution-reporting-", b"sec-session-", b"secure-session-"),
)
# The guest may tighten its own page with these, but not have reports sent.
_POLICIES = (b"content-security-policy", b"cross-origin-embedder-policy")
_GUEST_NAMES = ("localhost", "127.0.0.1", "0.0.0.0", "::1", "sandbox")
_SOURCES = b"'self' data: blob: 'unsafe-inline' 'unsafe-eval'"


def protection(site: Site) -> Headers:
    """What every response carries. A browser enforces our policy beside any that the guest adds."""
    policy = b"default-src %b ws://%b; form-action 'self'; frame-ancestors 'self'" % (
        _SOURCES,
        site.named_host,
    )
    return [
        (b"Content-Security-Policy", policy),
        # Where a browser knows it, this also stops navigation and WebRTC. `_redirect` checks each redirect.
        (b"Connection-Allowlist", b"(response-origin); redirects=allow"),
        (b"Cross-Origin-Opener-Policy", b"same-origin"),
        (b"Cross-Origin-Resource-Policy", b"same-origin"),
        (b"Referrer-Policy", b"same-origin"),
        (b"X-DNS-Prefetch-Control", b"off"),
    ]


def for_server(site: Site, request: h11.Request, admitted: Admitted) -> h11.Request:
    """A page's requests keep their host, from which servers build links. Others name the guest's localhost.

    Many servers take a WebSocket or an API call from there alone, and ``Site.admit`` has checked the origin.
    """
    own, token = b"http://" + admitted.host, site.token.encode()
    local = admitted.websocket or admitted.host != site.named_host
    host = b"localhost:%d" % site.guest_port if local else admitted.host
    headers = [(b"Host", host)]
    for name, value in _end_to_end(request):
        if name.lower() == b"origin" and value == own:
            headers.append((name, b"http://" + host))
        elif name.lower() not in (b"host", b"cookie", b"expect") and token not in value:
            headers.append((name, value))
    if kept := [each for each in cookies(request) if not each.startswith(COOKIE + b"=")]:
        headers.append((b"Cookie", b"; ".join(kept)))
    headers += _UPGRADE if admitted.websocket else [(b"Connection", b"close")]
    return h11.Request(method=request.method, target=admitted.target, headers=headers)


def for_client(
    site: Site, response: h11.Response | h11.InformationalResponse, admitted: Admitted
) -> h11.Response | h11.InformationalResponse:
    """Raises ``Answer`` for a response that must not reach the client."""
    headers = []
    for name, value in _end_to_end(response):
        lower = name.lower()
        if lower == b"location" and 300 <= response.status_code < 400:
            headers.append((name, _redirect(site, value, admitted)))
        elif lower == b"set-cookie":
            headers += [(name, cookie)] if (cookie := _host_only(value)) else []
        elif lower.startswith(_POLICIES):
            headers += [] if re.search(rb"(?i)report-(uri|to)", value) else [(name, value)]
        elif lower not in _DROPPED and not lower.startswith(_DROPPED_FAMILIES):
            headers.append((name, value))
    headers += protection(site)
    if admitted.prefix:  # A client that keeps cookies can then follow the server's own links.
        headers.append(site.cookie)
    if isinstance(response, h11.InformationalResponse):
        if header(response, b"upgrade").lower() != b"websocket":
            raise Answer(502, "The server in the sandbox switched to a protocol other than WebSocket.")
        return h11.InformationalResponse(status_code=101, headers=headers + _UPGRADE, reason=response.reason)
    return h11.Response(status_code=response.status_code, headers=headers, reason=response.reason)


_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The headers that are not about one connection. Of two ways to give a body's length, one is kept."""
    dropped = _HOP_BY_HOP | ({b"content-length"} if header(message, b"transfer-encoding") else set())
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


def _host_only(cookie: bytes) -> bytes | None:
    pair, *attributes = cookie.split(b";")
    if COOKIE in pair:
        return None
    kept = (each for each in attributes if each.partition(b"=")[0].strip().lower() != b"domain")
    return b";".join([pair, *kept]).strip()


def _redirect(site: Site, location: bytes, admitted: Admitted) -> bytes:
    """The result always begins with the site's own origin, so no client can read another host into it."""
    own = f"http://{admitted.host.decode()}"
    try:
        to = urlsplit(urljoin(own + admitted.target.decode("latin-1"), location.decode("latin-1")))
        inside = to.hostname in _GUEST_NAMES and (to.port or 80) == site.guest_port
        inside = to.scheme == "http" and (inside or to.netloc.lower() == admitted.host.decode())
    except ValueError:
        inside = False
    if not inside:
        shown = ascii(location[:200].decode("latin-1"))
        raise Answer(
            502, f"The server in the sandbox redirects to {shown}. A redirect may not leave its port."
        )
    rest = to._replace(scheme="", netloc="", path="").geturl()
    path = "/" + to.path.lstrip("/")
    return own.encode() + admitted.prefix + (path + rest).rstrip().encode("latin-1")
