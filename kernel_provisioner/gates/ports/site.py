"""Where a forward is served, and which requests it lets in."""

import secrets
from dataclasses import dataclass, field
from hmac import compare_digest

import h11

Headers = list[tuple[bytes, bytes]]

COOKIE = b"jupyter-sandbox-token"
#: The panel fetches this from a site's name, to learn whether the browser can reach it. It needs no token.
PROBE = b"/.jupyter-sandbox/probe"

_NO_TOKEN = (
    "This address lacks its token, or is out of date. Open the port from the Sandbox panel, or use the whole "
    "address that `jupyter sandbox forward` prints."
)


class Answer(Exception):
    """The gate answers this request itself, and the guest does not see it."""

    def __init__(self, status: int, text: str = "", *headers: tuple[bytes, bytes]) -> None:
        super().__init__(text)
        self.status, self.text, self.headers = status, text, list(headers)


@dataclass(frozen=True)
class Admitted:
    """A request that may go to the guest."""

    host: bytes  # As the client named it, with the port.
    target: bytes  # Without the token.
    prefix: bytes  # What came before ``target``: the token, or nothing if a cookie held it.
    websocket: bool


def random_address() -> str:
    """One of 127.0.0.0/8, clear of those that systems give a meaning, such as 127.0.1.1."""
    return "127." + ".".join(str(2 + secrets.randbelow(252)) for _ in range(3))


def header(message: h11.Request | h11.Response | h11.InformationalResponse, name: bytes) -> bytes:
    return b", ".join(value for each, value in message.headers if each == name)


def cookies(request: h11.Request) -> list[bytes]:
    values = (value for name, value in request.headers if name == b"cookie")
    return [pair for value in values for each in value.split(b";") if (pair := each.strip())]


@dataclass(frozen=True)
class Site:
    guest_port: int
    address: str
    port: int  # On the host.
    name: str = field(default_factory=lambda: f"{secrets.token_hex(12)}.localhost")
    token: str = field(default_factory=lambda: secrets.token_hex(20), repr=False)

    @property
    def url(self) -> str:
        return f"http://{self.address}:{self.port}/{self.token}/"

    @property
    def browser_url(self) -> str:
        return f"http://{self.name}:{self.port}/{self.token}/"

    @property
    def named_host(self) -> bytes:
        return f"{self.name}:{self.port}".encode()

    @property
    def cookie(self) -> tuple[bytes, bytes]:
        """With Strict, a browser would hold it back from the very visit that Jupyter's page begins."""
        return b"Set-Cookie", b"%b=%b; Path=/; HttpOnly; SameSite=Lax" % (COOKIE, self.token.encode())

    def admit(self, request: h11.Request) -> Admitted:
        """Raises ``Answer`` for a request that must not go to the guest."""
        host, named = header(request, b"host").lower(), self.named_host
        if host not in (named, f"{self.address}:{self.port}".encode()) or request.target[:1] != b"/":
            raise Answer(403, _NO_TOKEN)
        if host == named and request.target == PROBE:
            raise Answer(204, "", (b"Cross-Origin-Resource-Policy", b"cross-origin"))
        prefix, target = self._without_token(request)
        # Browsers set these headers themselves, and no script can change them.
        origin, relation = header(request, b"origin"), header(request, b"sec-fetch-site")
        visits = request.method == b"GET" and header(request, b"sec-fetch-dest") == b"document"
        if visits and host != named:
            # Cookies ignore ports, and any local user can find the address and listen at it.
            raise Answer(303, "", (b"Location", b"http://%b/%b%b" % (named, self.token.encode(), target)))
        if visits and prefix:  # The page must not find the token in its own address.
            raise Answer(303, "", (b"Location", b"http://" + named + target), self.cookie)
        if relation and host != named:
            raise Answer(403, "A browser can use this address only to open the page in a tab of its own.")
        foreign = relation not in (b"same-origin", b"none") if relation else origin not in _own(host)
        if foreign and not visits:
            raise Answer(403, "Another site may not use this port.")
        if header(request, b"service-worker"):  # It could serve pages that lack our security policy.
            raise Answer(403, "A sandbox's page may not install a service worker.")
        websocket = request.method == b"GET" and header(request, b"upgrade").lower() == b"websocket"
        return Admitted(host, target, prefix, websocket)

    def _without_token(self, request: h11.Request) -> tuple[bytes, bytes]:
        prefix = b"/" + self.token.encode()
        head, rest = request.target[: len(prefix)], request.target[len(prefix) :]
        if compare_digest(head, prefix) and rest[:1] in (b"", b"/", b"?"):
            return prefix, b"/" + rest.lstrip(b"/")
        if any(compare_digest(each, COOKIE + b"=" + self.token.encode()) for each in cookies(request)):
            return b"", request.target
        raise Answer(403, _NO_TOKEN)


def _own(host: bytes) -> tuple[bytes, ...]:
    return b"", b"http://" + host
