"""The certificate authority of one sandbox. Only a checkpoint of that sandbox stores its key."""

from __future__ import annotations

import os
import ssl
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING

from ...policy.hosts import Host

# Most sandboxes need no authority, and cryptography's x509 takes 50 ms to load, so each function imports it.
if TYPE_CHECKING:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec

_LIFE = timedelta(days=365)
_SKEW = timedelta(days=1)  # The guest's clock may be a little off.
_CACHED = 64  # Under a wildcard the guest can ask for any number of names.


class Authority:
    def __init__(self, saved: str | None = None) -> None:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        self._server_key = ec.generate_private_key(ec.SECP256R1())
        self.context_for = lru_cache(_CACHED)(self._context_for)
        if saved:
            key = serialization.load_pem_private_key(saved.encode(), None)
            assert isinstance(key, ec.EllipticCurvePrivateKey)
            certificate = x509.load_pem_x509_certificate(saved.encode())
            self._key, self._name = key, certificate.subject
            self.certificate = certificate.public_bytes(serialization.Encoding.PEM).decode()
        else:
            self._key = ec.generate_private_key(ec.SECP256R1())
            self._name = _named(f"Jupyter sandbox {os.urandom(4).hex()}")
            self.certificate = self._issue(self._name, self._key, [(x509.BasicConstraints(True, 0), True)])

    def saved(self) -> str:
        return _pem(self._key).decode() + self.certificate

    def _context_for(self, host: Host) -> ssl.SSLContext:
        """What the gate needs to answer the guest as ``host``."""
        from cryptography import x509

        name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        extensions = [
            (x509.BasicConstraints(False, None), True),
            (x509.SubjectAlternativeName([name]), False),
            (x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH]), False),
        ]
        certificate = self._issue(_named(str(host)[-64:]), self._server_key, extensions)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("certificate"), "wb", buffering=0) as file:  # ssl loads only from a path.
            file.write(_pem(self._server_key) + certificate.encode())
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extensions: list[tuple[x509.ExtensionType, bool]],
    ) -> str:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        now, signs = datetime.now(UTC), key is self._key
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), None, None, []
        )
        builder = builder.not_valid_before(now - _SKEW).not_valid_after(now + _LIFE)
        # Python 3.13 verifies strictly, and wants all three.
        required: list[tuple[x509.ExtensionType, bool]] = [
            (x509.KeyUsage(True, False, False, False, False, signs, signs, False, False), True),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        ]
        for extension, critical in required + extensions:
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    from cryptography.hazmat.primitives import serialization

    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _named(name: str) -> x509.Name:
    from cryptography import x509

    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
