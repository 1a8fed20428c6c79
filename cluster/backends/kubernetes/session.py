"""Requests to the API server. Credentials are reloaded, and throttled requests are retried."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec

from raykorn.cluster.backends.kubernetes.credentials import Credentials, CredentialSource
from raykorn.protocol.errors import BadInput, Unavailable, describe
from raykorn.protocol.launch import KubernetesSection

RELOAD_INTERVAL = 60.0
MIN_RELOAD_INTERVAL = 1.0  # however many requests are refused
MAX_BACKOFF = 8.0
MAX_THROTTLED_RETRIES = 8
FORBIDDEN, NOT_FOUND, CONFLICT = 403, 404, 409

# `request` takes the name of what it does. Two of them are HTTP's PATCH, with different bodies.
_PATCHES = {
    "PATCH": "application/strategic-merge-patch+json",
    "APPLY": "application/apply-patch+yaml",
}

T = TypeVar("T")

log = logging.getLogger(__name__)


class Refused(BadInput):
    """The API server answered, and did nothing."""

    def __init__(self, text: str, status: int = 400) -> None:
        super().__init__(text)
        self.status = status


class Session:
    """Raises `Refused`, or `Unavailable` if it is unknown whether a request had its effect."""

    def __init__(self, settings: KubernetesSection, environment: Mapping[str, str]) -> None:
        self._source = CredentialSource(settings, environment)
        self._credentials: Credentials | None = None
        self._loaded_at = float("-inf")  # monotonic time at which they were last read
        self._reloading: asyncio.Task[None] | None = None  # the latest reading
        self._http: aiohttp.ClientSession | None = None

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self._reloading:
            self._reloading.cancel()
            await asyncio.gather(self._reloading, return_exceptions=True)
        if self._http:
            await self._http.close()

    async def request(
        self, method: str, path: str, body: object = None, timeout: float = 30, **query: str
    ) -> bytes:
        async with self.open(method, path, body, aiohttp.ClientTimeout(timeout), query) as response:
            return await response.read()

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object,
        timeout: aiohttp.ClientTimeout,
        query: dict[str, str],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        headers = {"Content-Type": _PATCHES.get(method, "application/json")}
        self._http = self._http or _new_http_session()
        try:
            for attempt in range(MAX_THROTTLED_RETRIES + 1):
                credentials = await self._current_credentials()
                if credentials.authorization:
                    headers["Authorization"] = credentials.authorization
                async with self._http.request(
                    "PATCH" if method in _PATCHES else method,
                    credentials.server + path,
                    params=query,
                    data=data,
                    headers=headers,
                    timeout=timeout,
                    proxy=credentials.proxy,
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name,
                    allow_redirects=False,
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    text = _error_message(await response.read()) or f"status {response.status}"
                if response.status == 401 and not attempt:
                    await asyncio.shield(self._reload(were_refused=True))
                elif response.status == 429 and attempt < MAX_THROTTLED_RETRIES:
                    retry_after = response.headers.get("Retry-After", "")
                    seconds = int(retry_after) if retry_after.isdecimal() else 2**attempt
                    await asyncio.sleep(min(seconds, 60))
                elif response.status >= 500 or response.status in (401, 429):
                    raise Unavailable(f"the API server at {credentials.server}: {text}")
                else:
                    raise Refused(text, response.status)
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise Unavailable(f"cannot reach the API server: {describe(error)}") from None

    async def _current_credentials(self) -> Credentials:
        """Old ones are used while new ones are read, so a slow plugin holds up no request."""
        while self._credentials is None:
            await asyncio.shield(self._reload())
        is_old = time.monotonic() - self._loaded_at > RELOAD_INTERVAL
        if is_old or time.time() > self._credentials.renew_at:
            self._reload()
        return self._credentials

    def _reload(self, were_refused: bool = False) -> asyncio.Task[None]:
        """All callers share one reading."""
        is_recent = time.monotonic() - self._loaded_at < MIN_RELOAD_INTERVAL
        if self._reloading is None or (self._reloading.done() and not is_recent):
            self._reloading = asyncio.create_task(self._load(were_refused))
        return self._reloading

    async def _load(self, were_refused: bool) -> None:
        try:
            fresh = await self._source.load(were_refused)
            # aiohttp could find the proxy too, but would do so again for every request.
            self._credentials = fresh._replace(proxy=fresh.proxy or _usual_proxy(fresh.server))
        except BadInput as error:
            if self._credentials is None:
                raise
            log.warning("%s", error)
        finally:
            self._loaded_at = time.monotonic()


async def retry_until_answered(attempt: Callable[[], Awaitable[T]]) -> T:
    backoff = 0.1
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            log.warning("%s", error)
        backoff = min(2 * backoff, MAX_BACKOFF)
        await asyncio.sleep(backoff)


def pod_url(path: str) -> str:
    """The URL of the pod `namespace/name` or, given only a namespace, of its pods."""
    namespace, _, name = path.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{name}".removesuffix("/")


def _new_http_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the callers' workers are the limit
        headers={"User-Agent": "raykorn"},
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=2**22,  # the server drops a watch that it cannot write to
    )


def _usual_proxy(server: str) -> str | None:
    url = urlsplit(server)
    return None if proxy_bypass(url.hostname or "") else getproxies().get(url.scheme)


def _error_message(body: bytes) -> str:
    with suppress(msgspec.MsgspecError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["message"])
    return body[:200].decode(errors="replace").strip()
