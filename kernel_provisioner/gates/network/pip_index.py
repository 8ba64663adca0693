"""What ``@pip`` stands for: the indexes in pip's settings, and the hosts that they keep their files on.

An *origin* is one such host and port. A *configured* origin is in the settings: it serves any GET or HEAD, at
whatever address it has. A *learned* origin is one that a configured origin linked or redirected to: it serves
distribution files, and the paths that were redirected to. Only a *page* (a project's list of files) and a
download can teach, since the guest could get other replies to name any host it likes.
"""

import base64
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from urllib.parse import SplitResult, unquote, urlsplit

from ...errors import SandboxError
from ...policy.hosts import HOST_LOOPBACK, METADATA, Host, bracketed, normalise, plain_path, reserved_kind
from .mask import spellings
from .pip_config import public_indexes

_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_MAX_ORIGINS = 64
_MAX_REDIRECTS = 256  # Remembered for each origin.
_MAX_LINK = 1 << 16  # The most of a page that is held back while a link may be incomplete.
_MIN_MASKED = 8  # A shorter password may be part of a project's name.

# What installers send. A mirror may build its links from others, such as X-Forwarded-Host.
INSTALLER_HEADERS = frozenset(
    b"accept accept-encoding authorization cache-control connection content-length cookie if-modified-since"
    b" if-none-match if-range pragma range user-agent".split()
)

_DISTRIBUTION = re.compile(r".*\.(whl|zip|tar\.(gz|bz2|xz)|tgz)(\.metadata)?")
# Attributes are skipped whole: a package's author writes some of them, such as the reason for a yank.
_HTML_LINK = re.compile(
    rb"""(?i)(<a(?>(?:\s++(?!href[\s=])[^\s"'<>=]++(?:\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s"'<>]++))?)*)"""
    rb"""\s++href\s*+=\s*+["']?)((?:https?:)?//[^\s"'<>]+)"""
)
_JSON_LINK = re.compile(rb"""([{,]\s*"url"\s*:\s*")((?:https?:)?//[^\s"]+)""")


@dataclass
class Origin:
    tls: bool
    configured: bool
    verified: bool = True  # False for pip's trusted-host.
    reach: str | None = None  # If learned: the kind of reserved range that its teacher is in.
    indexes: list[str] = field(default_factory=list)  # Paths that end in a slash.
    listings: list[str] = field(default_factory=list)  # The paths of find-links pages.
    logins: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)  # By path.
    redirects: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_REDIRECTS))

    def is_page(self, path: str) -> bool:
        projects = (path.removeprefix(index) for index in self.indexes if path.startswith(index))
        return path in self.listings or any(re.fullmatch(r"\w[\w.-]*/?", each) for each in projects)

    def is_download(self, path: str) -> bool:
        return path in self.redirects or bool(_DISTRIBUTION.fullmatch(path) and self._is_plain(path))

    def authorization(self, path: str) -> bytes | None:
        """The login goes with pip's requests, and does not open the rest of the server."""
        beneath = any(path.startswith(index) for index in self.indexes) and self._is_plain(path)
        if not self.logins or not (beneath or self.is_page(path) or self.is_download(path)):
            return None
        nearest = max(self.logins, key=lambda each: _shared(each, path))
        return b"Basic " + base64.b64encode(":".join(self.logins[nearest]).encode())

    def replacements(self) -> dict[bytes, bytes]:
        found = {}
        for user, password in self.logins.values():
            pair, word = f"{user}:{password}".encode(), (password or user).encode()
            for secret in (pair, word):
                if len(secret) >= _MIN_MASKED:
                    found.update(spellings(secret, b"x" * len(secret)))
            token = base64.b64encode(pair)
            found[token] = b"x" * len(token)
        return found

    def _is_plain(self, path: str) -> bool:
        """What the path shares with a configured one is the user's own, and may hold GitLab's ``%2F``."""
        known = max((_shared(each, path) for each in self.indexes + self.listings), default=0)
        return plain_path(path[known:]) is not None


class PipIndex:
    def __init__(self, settings: Mapping[str, str], logins: Mapping[str, tuple[str, str]]) -> None:
        self.settings = settings
        self._origins: dict[tuple[Host, int], Origin] = {}
        self._trusted = settings.get("trusted-host", "").lower().split()
        self.guest_settings: dict[str, str] = {}
        given = {"index-url": public_indexes()[0].url, **settings} if public_indexes() else settings
        no_index = settings.get("no-index", "").lower() in ("1", "true", "yes", "on")
        if not no_index and "index-url" not in given:
            raise SandboxError("@pip cannot tell pip's default index. Set index-url with `pip config set`.")
        for key in ("find-links",) if no_index else ("index-url", "extra-index-url", "find-links"):
            urls = [each for each in given.get(key, "").split() if re.match(r"(?i)https?://", each)]
            try:
                urls = [self._configure(urlsplit(each), key != "find-links", logins) for each in urls]
            except ValueError:
                raise SandboxError(f"@pip cannot use pip's {key}: it is not a valid URL.") from None
            if urls:
                self.guest_settings[key] = " ".join(urls)
        if no_index:
            self.guest_settings["no-index"] = "true"
        if trusted := [*self._trusted, *([HOST_LOOPBACK] if self.has_host(HOST_LOOPBACK) else [])]:
            self.guest_settings["trusted-host"] = " ".join(trusted)

    def _configure(self, url: SplitResult, is_index: bool, logins: Mapping[str, tuple[str, str]]) -> str:
        host, port = _place(url)
        origin = self._origins.setdefault((host, port), self._origin(url, configured=True))
        if public := next((each for each in public_indexes() if each.host == host), None):
            self._origins[public.file_host, 443] = Origin(True, True)
            return _for_guest(url)
        path = url.path.rstrip("/") + "/" if is_index else url.path or "/"
        (origin.indexes if is_index else origin.listings).append(path)
        if url.username:
            origin.logins[path] = unquote(url.username), unquote(url.password or "")
        elif url.hostname and url.hostname in logins:
            origin.logins[path] = logins[url.hostname]
        return _for_guest(url)

    def _origin(self, url: SplitResult, configured: bool) -> Origin:
        trusted = url.hostname in self._trusted or f"{url.hostname}:{_place(url)[1]}" in self._trusted
        return Origin(url.scheme == "https", configured, verified=not trusted)

    def __iter__(self) -> Iterator[tuple[Host, int]]:
        return iter(self._origins)

    def has_host(self, host: Host) -> bool:
        return any(host == each for each, _ in self._origins)

    def serves(self, host: Host, port: int) -> Origin | None:
        return self._origins.get((host, port))

    def may_reach(self, host: Host, port: int, kind: str) -> bool:
        """Whether this origin may be at an address in a reserved range of that kind."""
        origin = self.serves(host, port)
        return origin is not None and kind != METADATA and (origin.configured or origin.reach == kind)

    def allows(self, host: Host, port: int, method: str, path: str) -> bool:
        origin = self._origins[host, port]
        return method in ("GET", "HEAD") and (origin.configured or origin.is_download(path))

    def follow(self, link: bytes, teacher: Origin, reach: str | None, redirect: bool = False) -> bytes:
        """Learn from a link of ``teacher``, which is in a range of the kind ``reach``, and rewrite it."""
        try:
            url = urlsplit(link.decode("ascii"), "https" if teacher.tls else "http")
            if not url.netloc:
                if redirect and url.path.startswith("/"):
                    teacher.redirects.append(url.path)
                return link
            host, port = _place(url)
        except ValueError:
            return link
        kind = reserved_kind(host)
        if kind not in (None, reach) or not (redirect or _DISTRIBUTION.fullmatch(url.path)):
            return _for_guest(url).encode()
        if (host, port) not in self._origins and len(self._origins) < _MAX_ORIGINS:
            self._origins[host, port] = self._origin(url, configured=False)
            self._origins[host, port].reach = reach
        if redirect and (origin := self.serves(host, port)):
            origin.redirects.append(url.path)
        return _for_guest(url).encode()


class Page:
    """Passes a page on as it comes, following its links."""

    def __init__(self, index: PipIndex, origin: Origin, reach: str | None, is_json: bool) -> None:
        self._follow = lambda link: link[1] + index.follow(link[2], origin, reach)
        self._pattern, self._boundary = (_JSON_LINK, b"}") if is_json else (_HTML_LINK, b">")
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        cut = max(data.rfind(self._boundary) + 1, len(data) - _MAX_LINK)
        self._held = data[cut:]
        return self._pattern.sub(self._follow, data[:cut])

    def flush(self) -> bytes:
        return self._pattern.sub(self._follow, self._held)


def _shared(one: str, other: str) -> int:
    """The length of the folders that two paths begin with."""
    pairs = zip(one.split("/")[1:-1], other.split("/")[1:-1], strict=False)
    return sum(len(step) + 1 for step, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _place(url: SplitResult) -> tuple[Host, int]:
    if url.scheme not in ("http", "https"):
        raise ValueError("it is not a web address")
    host = normalise(url.hostname or "")
    return HOST_LOOPBACK if str(host) in _LOOPBACK else host, url.port or (
        443 if url.scheme == "https" else 80
    )


def _for_guest(url: SplitResult) -> str:
    """Without the login, and with the host's loopback under the name that the guest knows it by."""
    host, port = _place(url)
    return url._replace(netloc=bracketed(host) + (f":{port}" if url.port else "")).geturl()
