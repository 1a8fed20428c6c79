"""A listener's certificate: checking it early, and trusting exactly it."""

import re
import ssl
from contextlib import suppress
from pathlib import Path

from raykorn.protocol.errors import BadInput

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


def own_certificate(path: Path) -> str:
    """The file's first, without its chain or a key that shares the file."""
    found = _CERTIFICATE.search(path.read_text("ascii", errors="replace"))
    if not found:
        raise BadInput(f"{path} holds no PEM certificate")
    return f"{found[0]}\n"


def pinned_to(certificate: str) -> ssl.SSLContext:
    """For a client that knows the very certificate, and so needs neither its CA nor its names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context


def fault(cert: Path, key: Path) -> tuple[str, str] | None:
    """Which of `cert` and `key` cannot be served, and why."""
    for name, path in (("cert", cert), ("key", key)):
        try:
            path.open("rb").close()
        except OSError as error:
            return name, f"cannot read {path}: {error.strerror}"
    try:
        client = pinned_to(own_certificate(cert))
    except (BadInput, ssl.SSLError):
        return "cert", f"{cert} holds no PEM certificate"
    if b"ENCRYPTED" in key.read_bytes():
        return "key", f"{key} has a passphrase; give a key without one"
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        server.load_cert_chain(cert, key, password="")
        _shake_hands(client, server)
    except ssl.SSLCertVerificationError as error:
        return "cert", f"clients would refuse {cert}: {error.verify_message}"
    except ssl.SSLError as error:
        if b"PRIVATE KEY" not in key.read_bytes():
            return "key", f"{key} holds no PEM private key"
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            return "key", f"{key} is not the key of {cert}"
        return "cert", f"cannot serve {cert} with {key}: {in_words(error)}"
    return None


def in_words(error: ssl.SSLError) -> str:
    return (error.reason or "it is damaged").lower().replace("_", " ")


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    """In memory. It finds what loading does not, such as a certificate that has expired."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(back, there), server.wrap_bio(there, back, server_side=True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
