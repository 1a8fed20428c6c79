"""Sends a request to the scheduler or, of a leader and its standbys, to whichever leads."""

import http.client
import json
import socket
import time
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

from raykorn.cluster.client.trust import describe_connection_error, tls_context
from raykorn.protocol.errors import (
    BadInput,
    Forbidden,
    NotFound,
    RaykornError,
    StillStarting,
    Unauthorized,
    Unavailable,
    quote,
)
from raykorn.protocol.failover import ROLE_HEADER, Role

TIMEOUT = 75.0  # longer than the API waits for anything
# These apply only where there are several URLs, and so somewhere else to go.
CONNECT_TIMEOUT = 3.0
SILENCE_TIMEOUT = 10  # for a host that acknowledges nothing, in seconds
TAKEOVER_TIMEOUT = 45.0
TAKEOVER_POLL = 0.5

_ERRORS_BY_STATUS: dict[int, type[RaykornError]] = {
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
}
_ERRORS_BY_STATUS |= dict.fromkeys((400, 409, 413), BadInput)

Reply = tuple[http.client.HTTPResponse, bytes]


class Unreachable(Unavailable):
    """Nothing answered."""


class Silent(Unreachable):
    """The request timed out, as it does while a new leader starts its actors."""


class WithoutJournal(Unavailable):
    """What answered is a leader that may be about to be deposed."""


class Standby(Unavailable):
    """What answered is a standby."""


class ReadyStandby(Standby):
    """It can take over."""


def split_urls(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


class Endpoint:
    """One connection to one URL."""

    def __init__(self, url: str, pinned_certificate: str, gives_up_early: bool) -> None:
        self.url = url
        self._pinned_certificate = pinned_certificate
        self._gives_up_early = gives_up_early
        is_https = url.lower().startswith("https://")
        tls = {"context": tls_context(pinned_certificate)} if is_https else {}
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            classes = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
            self._new_connection = partial(
                classes[parts.scheme], parts.hostname or "", parts.port, timeout=TIMEOUT, **tls
            )
            self._connection = self._new_connection()
        except (KeyError, ValueError, http.client.InvalidURL):
            raise BadInput(f"RAYKORN_URL: {quote(url)} is not like http://127.0.0.1:9080") from None
        self._prefix = parts.path.rstrip("/")

    def close(self) -> None:
        self._connection.close()

    def request(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Reply:
        # Any request is safe to retry: a submission's idempotency key makes it count only once.
        for retries_left in (2, 1, 0):
            try:
                if self._gives_up_early and self._connection.sock is None:
                    self._connect_impatiently()
                self._connection.request(method, f"{self._prefix}/v1{path}", body, headers)
                # Left open, it would be closed by its finalizer, where Python drops a Ctrl-C.
                with self._connection.getresponse() as response:
                    reply: bytes = response.read()
                break
            except (OSError, http.client.HTTPException) as error:
                self._replace_connection()
                is_silent = isinstance(error, TimeoutError)
                if is_silent or not retries_left:
                    cause = describe_connection_error(error, self.url, self._pinned_certificate)
                    kind = Silent if is_silent else Unreachable
                    raise kind(f"cannot reach the scheduler at {self.url}: {cause}") from None
            except BaseException:  # after Ctrl-C the connection is in the middle of a request
                self._replace_connection()
                raise
        if response.status < 300:
            return response, reply
        try:
            message = json.loads(reply)["error"]
        except (ValueError, LookupError, TypeError):
            raise Unavailable(f"{self.url} answered {response.status} {response.reason}") from None
        if (role := response.getheader(ROLE_HEADER)) == Role.WITHOUT_JOURNAL:
            raise WithoutJournal(message)
        if role:
            raise (ReadyStandby if role == Role.STANDBY else Standby)(f"{self.url}: {message}")
        if response.getheader("Retry-After"):
            raise StillStarting(message)
        raise _ERRORS_BY_STATUS.get(response.status, Unavailable)(message)

    def _connect_impatiently(self) -> None:
        """The kernel of a scheduler that is frozen still accepts, so this asks it something."""
        with closing(self._new_connection(timeout=CONNECT_TIMEOUT)) as probe:
            probe.request("HEAD", f"{self._prefix}/healthz")
            probe.getresponse().close()
        self._connection.timeout = CONNECT_TIMEOUT
        self._connection.connect()
        connected = self._connection.sock
        connected.settimeout(TIMEOUT)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        options = {
            "TCP_KEEPIDLE": 2,
            "TCP_KEEPINTVL": 2,
            "TCP_USER_TIMEOUT": SILENCE_TIMEOUT * 1000,
        }
        for name, value in options.items():
            if hasattr(socket, name):  # a client may run on any system
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def _replace_connection(self) -> None:
        # A closed connection keeps the headers of a half-built request, and would send them next.
        self._connection.close()
        self._connection = self._new_connection()


class Transport:
    def __init__(self, urls: str, pinned_certificate: str) -> None:
        """`urls` is one, or several with commas between."""
        listed = split_urls(urls)
        self._endpoints = [Endpoint(url, pinned_certificate, len(listed) > 1) for url in listed]

    @property
    def urls(self) -> list[str]:
        """The one that answered last comes first."""
        return [endpoint.url for endpoint in self._endpoints]

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.close()

    def request(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Reply:
        """If a standby is about to take over, or may be doing so, this waits for that."""
        endpoints, deadline = self._endpoints, time.monotonic() + TAKEOVER_TIMEOUT
        if len(endpoints) == 1:
            return endpoints[0].request(method, path, body, headers)
        while True:
            errors: list[Unavailable] = []
            for _ in range(len(endpoints)):
                try:
                    return endpoints[0].request(method, path, body, headers)
                except StillStarting:
                    raise
                except Unavailable as error:
                    errors.append(error)
                    endpoints.append(endpoints.pop(0))
            kinds = set(map(type, errors))
            is_leaderless = kinds <= {ReadyStandby, Standby, Silent, Unreachable, WithoutJournal}
            may_get_leader = ReadyStandby in kinds or Silent in kinds
            if not (is_leaderless and may_get_leader) or time.monotonic() > deadline:
                of_leaders = (e for e in errors if not isinstance(e, Standby | Unreachable))
                raise next(of_leaders, Unavailable("; ".join(map(str, errors))))
            time.sleep(TAKEOVER_POLL)
