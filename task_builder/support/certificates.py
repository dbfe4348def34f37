"""Self-signed certificates, for two parties who know each other by them."""

import datetime
import ipaddress
import time

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def loaded_key(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, None)
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded


def self_signed(host: str, days: int) -> bytes:
    """A certificate followed by its key, as nginx and Python both take them."""
    key, now = loaded_key(pem := new_key()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, host[:64])])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName([_name(host)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(_PEM) + pem


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def public_part(pem: bytes) -> bytes:
    """Its first certificate."""
    return x509.load_pem_x509_certificates(pem)[0].public_bytes(_PEM)


def days_left(pem: bytes) -> float:
    return (x509.load_pem_x509_certificates(pem)[0].not_valid_after_utc.timestamp() - time.time()) / 86400


def is_for(pem: bytes, host: str) -> bool:
    """Whether its first certificate lists the host, or a wildcard that covers it."""
    try:
        extensions = x509.load_pem_x509_certificates(pem)[0].extensions
        names = set(extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    except x509.ExtensionNotFound:
        return False
    return bool(names & {_name(host), x509.DNSName(f"*.{host.partition('.')[2]}")})
