"""Which certificates a client trusts, and how it explains a connection that failed."""

import http.client
import os
import ssl

from raykorn.protocol.errors import BadInput
from raykorn.protocol.tls import describe_ssl_error, pinned_to

CA_FILE = "RAYKORN_CA_FILE"
_NAME_MISMATCH = (62, 64)  # OpenSSL's error codes, for a host name and for an IP address


def tls_context(pinned_certificate: str) -> ssl.SSLContext:
    """Trusts the pinned certificate, or else the CA in RAYKORN_CA_FILE, or else the system's."""
    if pinned_certificate:
        return pinned_to(pinned_certificate)
    path = os.path.expanduser(os.environ.get(CA_FILE, ""))
    try:
        return ssl.create_default_context(cafile=path or None)
    except ssl.SSLError:
        raise BadInput(f"{CA_FILE}: {path} holds no PEM certificate") from None
    except OSError as error:
        raise BadInput(f"{CA_FILE}: cannot read {path}: {error.strerror}") from None


def describe_connection_error(error: Exception, url: str, pinned_certificate: str) -> str:
    """Why a request got no answer, and what to try."""
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = f"for a private CA, set {CA_FILE} to its certificate"
        if pinned_certificate or "expired" in error.verify_message:
            advice = "renew it, and restart the scheduler"
        elif error.verify_code in _NAME_MISMATCH:
            advice = "put one of its names in the URL"
        return f"its certificate is refused ({error.verify_message.rstrip('.')}); {advice}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({describe_ssl_error(error)}); if it serves no TLS, use http://"
    cause = str(getattr(error, "strerror", None) or error)
    may_be_tls = isinstance(error, ConnectionResetError | http.client.BadStatusLine)
    if may_be_tls and not url.startswith("https:"):
        return f"{cause}; if it serves TLS, use https://"
    return cause
