"""Checks a listener's certificate before it is served, and pins a client to it."""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raykorn.protocol.errors import BadInput

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


def own_certificate(path: Path) -> str:
    """The first certificate in a file, without the chain or the key that may follow it."""
    found = _CERTIFICATE.search(path.read_text("ascii", errors="replace"))
    if not found:
        raise BadInput(f"{path} holds no PEM certificate")
    return f"{found[0]}\n"


@contextmanager
def memory_file(content: bytes) -> Iterator[str]:
    """A path for the `ssl` module, which reads keys only from files. Nothing reaches a disk."""
    with open(os.memfd_create("tls"), "wb", buffering=0) as file:
        file.write(content)
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def pinned_to(certificate: str) -> ssl.SSLContext:
    """A client's context that trusts this certificate, whatever its CA and its host names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=certificate)
    return context


def find_problem(cert: Path, key: Path) -> tuple[str, str] | None:
    """If the pair cannot be served: the setting at fault, "cert" or "key", and why."""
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
        _handshake(client, server)
    except ssl.SSLCertVerificationError as error:
        return "cert", f"clients would refuse {cert}: {error.verify_message}"
    except ssl.SSLError as error:
        if b"PRIVATE KEY" not in key.read_bytes():
            return "key", f"{key} holds no PEM private key"
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            return "key", f"{key} is not the key of {cert}"
        return "cert", f"cannot serve {cert} with {key}: {describe_ssl_error(error)}"
    return None


def describe_ssl_error(error: ssl.SSLError) -> str:
    return (error.reason or "it is damaged").lower().replace("_", " ")


def _handshake(client: ssl.SSLContext, server: ssl.SSLContext) -> None:
    """A handshake in memory finds what loading does not, such as an expired certificate."""
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    client_end = client.wrap_bio(incoming=to_client, outgoing=to_server)
    server_end = server.wrap_bio(incoming=to_server, outgoing=to_client, server_side=True)
    for _round_trip in range(3):
        for end in (client_end, server_end):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
