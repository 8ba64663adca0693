"""Host rules: the entries of ``allow_hosts``, ``deny_hosts``, ``inspect_hosts`` and a secret's hosts.

    [METHODS ]HOST[:PORTS][/PATH]

HOST is a name, ``*.name``, an address, a range of addresses or a preset. A rule with methods or a path is
*narrowed*. A *reserved* range is one that is not the public internet; a rule reaches into it only by
lying inside it, so ``0.0.0.0/0`` opens no private address and ``169.254.0.0/16`` no metadata service.

Rules and the guest's requests both go through `normalise`, and only its result is matched, logged or dialled.
"""

import re
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import unquote

from ..errors import SandboxError

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
Host = str | Address

HOST_LOOPBACK = "host.internal"
PIP = "@pip"
PRESETS = (PIP, "@huggingface", "@github", "@conda", "@npm")
EVERY_HOST = "*"
WEB_PORTS = (80, 443)
METADATA = "a metadata service"

_MAX_NAME = 253  # DNS's own limit.
_MAX_TEXT = 2048  # Bounds the work of IDNA and of the patterns below.
_ALL_PORTS = range(1, 65536)
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_SCHEME_PORTS = {
    "amqp": 5672, "amqps": 5671, "git": 9418, "mongodb": 27017, "mysql": 3306, "postgres": 5432,
    "postgresql": 5432, "redis": 6379, "rediss": 6379, "ssh": 22,
}  # fmt: skip
_RESERVED = {
    METADATA: "169.254.169.254 169.254.170.2 169.254.170.23 100.100.100.200 168.63.129.16"
    " 192.0.0.192 fd00:ec2::254 fd00:ec2::23 fd20:ce::254",
    "loopback": "127.0.0.0/8 0.0.0.0/8 ::1 ::/96",
    "link-local": "169.254.0.0/16 fe80::/10",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 fec0::/10",
    # The IPv6 ranges here, but for multicast, carry an IPv4 address that may be any of the above.
    "reserved": "192.0.0.0/24 198.18.0.0/15 224.0.0.0/4 240.0.0.0/4 ff00::/8 ::ffff:0:0/96 ::ffff:0:0:0/96"
    " 64:ff9b::/96 64:ff9b:1::/48 2001::/32 2002::/16",
}

_LABEL = r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?"
_NUMBER = r"[0-9]+|0x[0-9a-f]*"
_PORTS = r"(?::(?P<ports>[^/:]*))?"
_PREFIX = r"(?:/(?P<prefix>[0-9]{1,3})(?=$|[:/\]]))?"
_PATH = r"(?P<path>/.*)?"
_SHAPES = (
    rf"\[(?P<host>[^\]/]*)/(?P<prefix>[0-9]{{1,3}})\]{_PORTS}{_PATH}",
    rf"\[(?P<host>[^\]/]*)\]{_PREFIX}{_PORTS}{_PATH}",
    rf"(?P<host>[0-9.]+|[^/:]*:[^/:]*:[^/]*){_PREFIX}{_PORTS}{_PATH}",
    rf"(?P<host>[^/:]*){_PORTS}{_PATH}",
)


def normalise(text: str) -> Host:
    """The one spelling of a host: an address, or a lower-case ASCII name with no final dot.

    Raises ValueError, with the reason, for anything else.
    """
    if len(text) > _MAX_TEXT:
        raise ValueError("the name is too long")
    if not text.isascii():
        import idna  # Imported on first use: its tables are slow to load, and most names are ASCII.

        try:
            labels = idna.uts46_remap(text, std3_rules=False).split(".")
            text = ".".join(each if each.isascii() else idna.alabel(each).decode() for each in labels)
        except (ValueError, IndexError) as error:
            raise ValueError("it is not a valid international name") from error
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    # The C library reads "127.1" and "0x7f000001" as addresses, so neither may pass for a name.
    if ":" in name or re.fullmatch(_NUMBER, labels[-1]):
        try:
            address = ip_address(name if "%" not in name else "")
        except ValueError:
            raise ValueError("it is not a valid IP address") from None
        return getattr(address, "ipv4_mapped", None) or address
    if len(name) > _MAX_NAME:
        raise ValueError("the name is too long")
    if not all(re.fullmatch(_LABEL, label) for label in labels):
        raise ValueError("a host name is made of letters, digits and '-', in parts joined by single dots")
    return name


def plain_path(path: str) -> str | None:
    """A request's path, decoded, or None if servers disagree on where it leads (``..``, ``%2f``, ``;``)."""
    decoded = unquote(path, errors="replace")
    steps = decoded.split("/")
    if steps[0] or len(steps) < 2 or len(steps) != path.count("/") + 1 or "" in steps[1:-1]:
        return None
    if any(step and not step.strip(". ") for step in steps):
        return None
    return None if re.search(r"[\x00-\x1f\x7f\\;#\ufffd]|%[0-9a-fA-F]{2}", decoded) else decoded


def _inside(inner: Network, outer: Network) -> bool:
    return inner.prefixlen >= outer.prefixlen and inner.network_address in outer


@cache
def _reserved_ranges() -> list[tuple[Network, str]]:
    ranges = [(ip_network(each), kind) for kind, text in _RESERVED.items() for each in text.split()]
    return sorted(ranges, key=lambda pair: -pair[0].prefixlen)


def reserved(where: Address | Network) -> tuple[Network, str] | None:
    """The smallest reserved range that holds all of ``where``, and what kind of range it is."""
    network = ip_network(where) if isinstance(where, Address) else where
    return next((pair for pair in _reserved_ranges() if _inside(network, pair[0])), None)


def reserved_kind(host: Host) -> str | None:
    """What kind of reserved range ``host`` is in: "loopback", "private" and so on. None for a name."""
    if isinstance(host, str):
        return "loopback" if host == HOST_LOOPBACK else None
    return special[1] if (special := reserved(host)) else None


@dataclass(frozen=True)
class HostRule:
    """One parsed rule. Its ``str`` is canonical and parses back to an equal rule."""

    target: str | Network  # A name, "*.name", "*", a preset, or addresses.
    ports: range | None = None  # None where the rule gives no port.
    methods: frozenset[str] | None = None
    path: str | None = None  # Exact, or a prefix if it ends in "*".

    @property
    def narrowed(self) -> bool:
        return self.methods is not None or self.path is not None

    @property
    def is_local(self) -> bool:
        """Whether it opens the host's own loopback or a reserved range."""
        if isinstance(self.target, str):
            return self.target == HOST_LOOPBACK
        return reserved(self.target) is not None

    def has_port(self, port: int) -> bool:
        return port in (self.ports or WEB_PORTS)

    def has_host(self, host: Host) -> bool:
        """Whether ``host`` lies within the rule, reserved or not. This is how a rule denies."""
        if self.target == EVERY_HOST:
            return True
        if not isinstance(self.target, str):
            return not isinstance(host, str) and host in self.target
        if self.target.startswith("*."):
            return isinstance(host, str) and host.endswith(self.target[1:])
        return host == self.target

    def opens(self, host: Host) -> bool:
        """Whether the rule names ``host`` closely enough to allow it."""
        if isinstance(self.target, str) or isinstance(host, str):
            return self.has_host(host) and (self.target == host or not reserved_kind(host))
        return self.has_host(host) and reserved(host) == reserved(self.target)

    def has_path(self, path: str) -> bool:
        """``path`` comes from `plain_path`."""
        if self.path is None:
            return True
        return path.startswith(self.path[:-1]) if self.path.endswith("*") else path == self.path

    def has_request(self, method: str, path: str | None) -> bool:
        methods = self.methods is None or method in self.methods
        return methods and (self.path is None or (path is not None and self.has_path(path)))

    def covers(self, other: "HostRule") -> bool:
        """Whether this rule allows everything that ``other`` allows."""
        if isinstance(other.target, str):
            hosts = self.opens(other.target)
        elif isinstance(self.target, str):
            hosts = self.target == EVERY_HOST and not other.is_local
        else:
            hosts = _inside(other.target, self.target) and reserved(other.target) == reserved(self.target)
        ports = other.ports or WEB_PORTS
        return (
            hosts
            and (self.has_port(ports[0]) and self.has_port(ports[-1]))
            and (self.ports is not None or len(ports) <= len(WEB_PORTS))
            and (self.methods is None or (other.methods is not None and other.methods <= self.methods))
            and (self.path is None or (other.path is not None and self.has_path(other.path)))
        )

    def __str__(self) -> str:
        if isinstance(self.target, str):
            text = self.target
        elif self.target.num_addresses > 1 or (self.path and self.path[1:2].isdigit()):
            text = str(self.target)
        else:
            text = bracketed(self.target.network_address)
        if self.ports == _ALL_PORTS:
            text += ":*"
        elif self.ports:
            text += f":{self.ports[0]}" + (f"-{self.ports[-1]}" if len(self.ports) > 1 else "")
        if not self.narrowed:
            return text
        return f"{','.join(sorted(self.methods or '*'))} {text}{self.path or ''}"


def bracketed(host: Host) -> str:
    """``host`` as it is written before a port."""
    return f"[{host}]" if isinstance(host, IPv6Address) else str(host)


def parse_rule(text: str, *, broad: bool = False) -> HostRule:
    """Parse one rule. ``broad`` admits ``*`` and ``*.com``, for lists that grant nothing by themselves."""
    try:
        if not isinstance(text, str) or len(text) > _MAX_TEXT:
            raise ValueError("a rule is a short string, such as 'example.org'")
        rule = _parse(text.strip().lstrip("\ufeff"))
        if not broad and isinstance(rule.target, str) and rule.target.startswith("*"):
            _refuse_public_suffix(rule.target[2:])
    except ValueError as error:
        shown = re.sub(r"(?<=[\w]:)[^/\s]+@", "***@", str(text)[:_MAX_TEXT])
        raise SandboxError(f"Bad host rule {shown[:200]!r}: {error}.") from None
    return rule


def parse_inspect(text: str) -> str:
    """The canonical form of an entry of ``inspect_hosts``: a host rule, or ``*`` (also ``all``)."""
    if isinstance(text, str) and text.strip().lower() == "all":
        return EVERY_HOST
    rule = parse_rule(text, broad=True)
    if rule.narrowed:
        raise SandboxError(f"Bad host rule {text!r}: methods and paths belong in allow_hosts or deny_hosts.")
    return str(rule)


def _parse(text: str) -> HostRule:
    if text.lower() in PRESETS:
        return HostRule(text.lower())
    if text.startswith("@"):
        raise ValueError(f"the presets are {', '.join(PRESETS)}, each with no port or path")
    *verbs, where = text.replace(", ", ",").split() or [""]
    if len(verbs) > 1 or "," in where:
        raise ValueError("give one host to a rule, and several rules as a list")
    methods = _parse_methods(verbs[0]) if verbs else None

    scheme = None
    if url := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*)://(?:[^/?#\\]*@)?([^/?#]*)([^?#]*).*", where):
        scheme, where = url[1].lower(), url[2]
    shape = next(filter(None, (re.fullmatch(each, where) for each in _SHAPES)), None)
    if shape is None or not shape["host"]:
        raise ValueError("write a host such as 'example.org', '*.example.org' or 'db.example.org:5432'")
    target = _parse_target(shape["host"], shape.groupdict().get("prefix"))
    ports = _parse_ports(shape["ports"], scheme)

    path = (url[3] if url else shape["path"]) or None
    if path and not verbs and "*" not in path:
        if not url and path != "/":
            host = HostRule(target, ports)
            raise ValueError(f"write '{host}' for the whole host, or '{host}{path}*' for that path alone")
        path = None  # A pasted URL stands for its host.
    if path and (plain_path(path) != path or re.search(r"[?%]|\*.", path)):
        raise ValueError("a path is exact or ends in '*', and has no '..', '//', ';', '?' or '%'")
    return HostRule(target, ports, methods, None if path == "/*" else path)


def _parse_methods(text: str) -> frozenset[str] | None:
    if text == "*":
        return None
    methods = frozenset(text.upper().split(","))
    if not methods <= _METHODS:
        known = ", ".join(sorted(_METHODS))
        raise ValueError(f"give one host to a rule; before it there can only be methods ({known})")
    return methods


def _parse_target(text: str, prefix: str | None) -> str | Network:
    if text == EVERY_HOST:
        return text
    if text.startswith("."):
        raise ValueError(f"write '*{text}' for the names beneath a domain")
    wild = text.startswith("*.")
    if "*" in text[wild:]:
        raise ValueError("'*' can only be the whole first part of a name, as in '*.example.org'")
    host = normalise(text[2:] if wild else text)
    if isinstance(host, str) and prefix is None:
        return f"*.{host}" if wild else host
    if wild or isinstance(host, str):
        raise ValueError("write a range of addresses as '203.0.113.0/24'")
    length = host.max_prefixlen if prefix is None else int(prefix)
    if length > host.max_prefixlen:
        raise ValueError(f"the number after '/' is at most {host.max_prefixlen}")
    network = ip_network(f"{host}/{length}", strict=False)
    if network.network_address != host:
        raise ValueError(f"write '{network}' for the range, or '{host}' for the one address")
    return network


def _parse_ports(text: str | None, scheme: str | None) -> range | None:
    if text is None:
        if scheme is None or (scheme := scheme.removeprefix("git+")) in ("http", "https", "ws", "wss"):
            return None
        if (port := _SCHEME_PORTS.get(scheme.partition("+")[0])) is None:
            raise ValueError("add the port, as in 'example.org:5432'")
        return range(port, port + 1)
    if text == "*":
        return _ALL_PORTS
    if match := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text):
        first, last = int(match[1]), int(match[2] or match[1])
        if first <= last and first in _ALL_PORTS and last in _ALL_PORTS:
            return range(first, last + 1)
    raise ValueError("a port is a number from 1 to 65535, a range such as 8000-8100, or '*'")


def _refuse_public_suffix(domain: str) -> None:
    """Refuse a wildcard over a domain where anyone can get a name, and so a server to send data to."""
    advice = "so the rule would allow anyone's server. Name the hosts that you need"
    if not domain:
        raise ValueError(f"'*' is every host, {advice}")
    # Imported on first use: only wildcard rules need it, and every kernel start would pay for it.
    from publicsuffixlist import PSLFILE, PublicSuffixList

    # Parsing the whole list takes tens of milliseconds; only the entries near this domain matter.
    last = domain.rpartition(".")[2]
    with open(PSLFILE, encoding="utf-8") as file:
        lines = [line for line in file.read().splitlines() if line and not line.startswith("//")]
    near = [line for line in lines if line.endswith(last) or ("xn--" in last and not line.isascii())]
    suffixes = [line for line in near if not line.isascii() or domain.endswith(line.lstrip("*!."))]
    if PublicSuffixList(suffixes).is_public(domain):
        raise ValueError(f"{domain} is a public suffix, {advice}")
    if beneath := next((line for line in near if line.endswith(f".{domain}") and line[0] != "!"), None):
        raise ValueError(f"it spans the public suffix {beneath}, {advice}")
