"""Throwaway certificates for 127.0.0.1. Erlang refuses those of trustme as client certificates."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def write_certificates(folder, identifiers=True):
    """The paths of an authority's certificate, and of a key with a certificate for both ends.

    Python 3.13 refuses a certificate without key `identifiers`.
    """
    authority, leaf = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signing = x509.KeyUsage(True, *[False] * 4, True, *[False] * 3)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    ca, pem = folder / "ca.pem", folder / "leaf.pem"
    ca.write_bytes(_issue("ca", authority, authority, x509.BasicConstraints(True, None), signing))
    key = leaf.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    pem.write_bytes(key + _issue("leaf", leaf, authority, address, identifiers=identifiers))
    return ca, pem


def _issue(name, key, authority, *extensions, identifiers=True):
    now, day = datetime.now(UTC), timedelta(days=1)
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
    )
    keys = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
    )
    for extension in (*extensions, *keys) if identifiers else extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
    return builder.sign(authority, hashes.SHA256()).public_bytes(Encoding.PEM)
