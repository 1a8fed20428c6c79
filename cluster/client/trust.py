"""Which certificates a client accepts, and what it says of one that it does not."""

import http.client
import os
import ssl

from raykorn.protocol.errors import BadInput
from raykorn.protocol.tls import in_words, pinned_to

CA_FILE = "RAYKORN_CA_FILE"
_WRONG_NAME = (62, 64)  # OpenSSL's codes, for a host name and for an address


def context_for(pinned: str) -> ssl.SSLContext:
    if pinned:
        return pinned_to(pinned)
    path = os.path.expanduser(os.environ.get(CA_FILE, ""))
    try:
        return ssl.create_default_context(cafile=path or None)
    except ssl.SSLError:
        raise BadInput(f"{CA_FILE}: {path} holds no PEM certificate") from None
    except OSError as error:
        raise BadInput(f"{CA_FILE}: cannot read {path}: {error.strerror}") from None


def cause_of(error: Exception, url: str, pinned: str) -> str:
    """Why a request got no answer."""
    if isinstance(error, ssl.SSLCertVerificationError):
        advice = f"for a private CA, set {CA_FILE} to its certificate"
        if pinned or "expired" in error.verify_message:
            advice = "renew it, and restart the scheduler"
        elif error.verify_code in _WRONG_NAME:
            advice = "put one of its names in the URL"
        return f"its certificate is refused ({error.verify_message.rstrip('.')}); {advice}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({in_words(error)}); if it serves no TLS, use http://"
    cause = str(getattr(error, "strerror", None) or error)
    if isinstance(error, ConnectionResetError | http.client.BadStatusLine):
        return cause + "; if it serves TLS, use https://" * (not url.startswith("https:"))
    return cause
