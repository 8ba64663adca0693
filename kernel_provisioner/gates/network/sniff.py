"""What a connection carries, judged from the guest's first bytes, and the host name in them. No I/O."""

import re
from enum import Enum, auto

from ...policy.hosts import Host, normalise

MAX_OPENING = 1 << 16  # A ClientHello with post-quantum keys is under 4 KiB.

_METHODS = (b"GET ", b"HEAD ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"OPTIONS ")
_HTTP2 = b"PRI * HTTP/2.0\r\n"
# The second form is HTTP/0.9, in which some servers still take a host.
_REQUEST_LINE = re.compile(rb"\sHTTP/|\AGET\s+(/|https?://)", re.IGNORECASE)
_BINARY = re.compile(rb"\s*+[^\s\0]*+\0")  # No server takes this for a method.
_RECORD = re.compile(rb"[\x14-\x17][\x00-\x0f].[\x00-\x48].", re.DOTALL)  # Of TLS, read leniently.
_MIN_HELLO = 41
_KEPT = 16  # Bytes from each end of a first line, which are enough to match it.
_AUTHORITY = re.compile(rb"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]{0,5})?")


class Kind(Enum):
    TLS = auto()
    HTTP = auto()
    HTTP2 = auto()
    OPAQUE = auto()
    UNSURE = auto()  # It begins like HTTP, and more may be on its way.


def classify(data: bytes, web_port: bool) -> Kind:
    # Some TLS servers skip other records before the ClientHello. Off the web's ports that much caution
    # would catch binary protocols that open with a length.
    if re.match(rb"[\x14-\x17]" if web_port else rb"\x16(\Z|\x03(\Z|[\x00-\x04]))", data):
        return Kind.TLS
    if data.startswith(_HTTP2):
        return Kind.HTTP2
    line, newline, _ = data.lstrip().partition(b"\n")
    if _REQUEST_LINE.search(line) and not _BINARY.match(line):
        return Kind.HTTP
    if data and not newline and any(each.startswith(data[: len(each)]) for each in _METHODS):
        return Kind.UNSURE
    return Kind.OPAQUE


class FirstLine:
    """Notices HTTP that was dribbled, or oddly spelled, to be taken for something else."""

    def __init__(self) -> None:
        self._seen = b""
        self._over = False

    def is_http(self, data: bytes) -> bool:
        if self._over:
            return False
        line, newline, _ = (self._seen + data).lstrip().partition(b"\n")
        if _BINARY.match(line):  # A database's first line may run on into a query that mentions HTTP.
            self._over = True
            return False
        self._seen, self._over = re.sub(rb"\s+", b" ", line), bool(newline)
        if len(self._seen) > 2 * _KEPT:
            self._seen = self._seen[:_KEPT] + b" ..." + self._seen[-_KEPT:]
        return bool(_REQUEST_LINE.search(line))


class FirstRecords:
    """Notices a ClientHello that was given an odd version, or put behind other records, to the same end."""

    def __init__(self) -> None:
        self._rest = self._message = b""
        self._read = 0
        self._over = False

    def is_tls(self, data: bytes) -> bool:
        if self._over:
            return False
        data, at = self._rest + data, 0
        while len(data) >= at + 5:
            if not _RECORD.match(data, at):
                self._over = True
                return False
            if len(data) < (end := at + 5 + int.from_bytes(data[at + 3 : at + 5])):
                break
            if data[at] == 0x16:
                self._message += data[at + 5 : end]
            at, length = end, int.from_bytes(self._message[1:4])
            whole = self._message[:1] == b"\1" and _MIN_HELLO <= length <= len(self._message) - 4
            if whole or self._read + at > MAX_OPENING:
                return True
        self._rest, self._read = data[at:], self._read + at
        return False


def authority_host(authority: bytes) -> Host:
    """The host in a Host header. Raises ValueError."""
    if not (match := _AUTHORITY.fullmatch(authority)):
        raise ValueError("it is not a host and a port")
    return normalise((match[1] or match[2] or b"").decode("ascii"))


def client_hello(data: bytes) -> bytes | None:
    """The ClientHello that ``data`` opens with, or None if it is not all there. Raises ValueError."""
    message, at = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        if at > MAX_OPENING or data[at : at + 1] not in (b"", b"\x16"):
            raise ValueError("it is not a ClientHello of a usual size")
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if len(data) < end:
            return None
        message += data[at + 5 : end]
        at = end
    if message[0] != 1 or len(message) != 4 + int.from_bytes(message[1:4]):
        raise ValueError("it is not a ClientHello")
    return bytes(message[4:])


def server_name(hello: bytes) -> Host | None:
    """The name that a ClientHello asks for. Raises ValueError, also if servers might read it differently."""
    rest = hello[34:]
    for size in (1, 2, 1):  # The session id, the ciphers and the compression methods.
        _, rest = _vector(rest, size)
    extensions, rest = _vector(rest, 2) if rest else (b"", b"")
    found = []
    while extensions:
        kind = extensions[:2]
        body, extensions = _vector(extensions[2:], 2)
        if kind == b"\0\0":
            found.append(body)
    if not found and not rest:
        return None
    if rest or len(found) > 1:
        raise ValueError("its extensions are ambiguous")
    names, rest = _vector(found[0], 2)
    name, more = _vector(names[1:], 2)
    if rest or more or names[0]:
        raise ValueError("it names more than one server")
    return normalise(name.decode("ascii"))


def _vector(data: bytes, size: int) -> tuple[bytes, bytes]:
    end = size + int.from_bytes(data[:size])
    if len(data) < end:
        raise ValueError("it is cut short")
    return data[size:end], data[end:]
