"""Makes and renews the webhook's certificates.

The instances share certificate authorities through a Secret, and the API server trusts them all.
Each instance signs its own server certificate, whose key stays in its memory. A new authority is
trusted for a month before it is used, so no instance is ever ahead of the API server.
"""

import ipaddress
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from raykorn.cluster.backends.kubernetes.session import NOT_FOUND, Refused, Session
from raykorn.protocol.kubernetes.objects import Metadata, Object

LIFETIME = timedelta(days=365)
ADD_SUCCESSOR = timedelta(days=90)  # before the newest authority expires
USE_SUCCESSOR = timedelta(days=60)
CLOCK_SKEW = timedelta(days=1)
PEM = serialization.Encoding.PEM


class Authority(NamedTuple):
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def expires(self) -> datetime:
        return self.certificate.not_valid_after_utc


class Secret(Object):
    data: dict[str, bytes] = {}


async def current_authorities(
    session: Session, namespace: str, name: str, now: datetime
) -> list[Authority]:
    """Those in the Secret, after any renewal. Raises Refused if another instance wrote first."""
    collection = f"/api/v1/namespaces/{namespace}/secrets"
    try:
        secret = msgspec.json.decode(
            await session.request("GET", f"{collection}/{name}"), type=Secret
        )
    except Refused as error:
        if error.status != NOT_FOUND:
            raise
        secret = Secret(Metadata(name))
    authorities = renewed(list(filter(None, map(_read_authority, secret.data.values()))), now)
    data = {f"ca-{one.certificate.serial_number:x}.pem": _pem(*one) for one in authorities}
    if data != secret.data:
        method, url = (
            ("PUT", f"{collection}/{name}") if secret.metadata.uid else ("POST", collection)
        )
        await session.request(method, url, Secret(secret.metadata, data))
    return authorities


def renewed(authorities: list[Authority], now: datetime) -> list[Authority]:
    """Without the expired ones, and with a new one if that is due. The oldest is first."""
    kept = sorted((one for one in authorities if one.expires > now), key=lambda one: one.expires)
    if not kept or kept[-1].expires < now + ADD_SUCCESSOR:
        kept.append(_new_authority(now))
    return kept


def signer(authorities: list[Authority], now: datetime) -> Authority:
    return next(one for one in authorities if one.expires > now + USE_SUCCESSOR)


def bundle(authorities: list[Authority]) -> bytes:
    """What the API server is to trust."""
    return b"".join(one.certificate.public_bytes(PEM) for one in authorities)


def server_certificate(authority: Authority, host: str, now: datetime) -> bytes:
    """With its key, in PEM. It lasts as long as the authority."""
    key = ec.generate_private_key(ec.SECP256R1())
    name: x509.GeneralName = x509.DNSName(host)
    with suppress(ValueError):
        name = x509.IPAddress(ipaddress.ip_address(host))
    certificate = (
        _begin("raykorn admission webhook", key, now, authority.expires)
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(authority.key, hashes.SHA256())
    )
    return _pem(certificate, key)


def _new_authority(now: datetime) -> Authority:
    key, name = ec.generate_private_key(ec.SECP256R1()), f"raykorn admission CA {now:%F %T}"
    certificate = (
        _begin(name, key, now, now + LIFETIME)
        .issuer_name(_name(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    return Authority(certificate, key)


def _begin(
    name: str, key: ec.EllipticCurvePrivateKey, now: datetime, expires: datetime
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        subject_name=_name(name),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=expires,
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _pem(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> bytes:
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return certificate.public_bytes(PEM) + key.private_bytes(PEM, *plain)


def _read_authority(pem: bytes) -> Authority | None:
    """None if it is damaged. Then a new one takes its place."""
    with suppress(ValueError, TypeError):
        certificate = x509.load_pem_x509_certificate(pem)
        key = serialization.load_pem_private_key(pem, password=None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return Authority(certificate, key)
    return None
