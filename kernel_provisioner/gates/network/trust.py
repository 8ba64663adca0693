"""Which servers the host trusts: the system's authorities, and those that the user's variables add."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ...policy.hosts import HOST_LOOPBACK, Host
from .streams import Stream, TlsStream

_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_MAX_BUNDLE = 1 << 20  # Five times Mozilla's list. The guest's copy must fit a link's message.
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")
_LOOPBACK_NAMES = {HOST_LOOPBACK, "localhost", "127.0.0.1", "0:0:0:0:0:0:0:1"}


class Trust:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._added = [environ[name] for name in _VARIABLES if environ.get(name)]
        self._contexts: dict[tuple[object, ...], ssl.SSLContext] = {}

    def added_certificates(self) -> str:
        """For the guest, which behind a company's inspecting proxy needs them as the host does."""
        found: dict[bytes, None] = {}
        for path in _distinct(self._added) - _distinct(_SYSTEM_BUNDLES):
            with suppress(OSError), open(path, "rb") as file:
                # Only certificates: such a file may hold a private key too.
                found.update(dict.fromkeys(_CERTIFICATE.findall(file.read(_MAX_BUNDLE))))
        return "".join(f"{each.decode()}\n" for each in found)

    async def connect(
        self, inner: Stream, host: Host, verify: bool = True, bundle: str = "", identity: str = ""
    ) -> TlsStream:
        """Start TLS with ``host``, also trusting ``bundle`` and presenting ``identity``. Raises OSError."""
        key = verify, host == HOST_LOOPBACK, bundle, identity
        if key not in self._contexts:
            self._contexts[key] = self._context(*key)
        stream = TlsStream(inner, self._contexts[key], str(host))
        await stream.handshake()
        if verify and host == HOST_LOOPBACK:
            names = (stream.tls.getpeercert() or {}).get("subjectAltName", ())
            if not any(entry[1] in _LOOPBACK_NAMES for entry in names):
                raise ConnectionError("its certificate is for neither localhost nor host.internal")
        return stream

    def _context(self, verify: bool, loopback: bool, bundle: str, identity: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["http/1.1"])
        context.check_hostname = verify and not loopback
        if identity:
            context.load_cert_chain(identity, password="")
        if not verify:
            context.verify_mode = ssl.CERT_NONE
            return context
        # Not load_default_certs(): it would read the variables of whoever started the supervisor.
        system = [*_SYSTEM_BUNDLES, ssl.get_default_verify_paths().openssl_cafile]
        for path in _distinct([*list(filter(os.path.isfile, system))[:1], *self._added, bundle]):
            with suppress(OSError):  # Then less is trusted, and the handshake says so.
                context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        return context


def _distinct(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths if path}
