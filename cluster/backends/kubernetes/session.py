"""Requests to the API server. Credentials are reloaded, and throttled requests are retried."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from raykorn.protocol.errors import BadInput, Unavailable, describe
from raykorn.protocol.launch import KubernetesSection

RELOAD_INTERVAL = 60.0
MAX_BACKOFF = 8.0
MAX_THROTTLED_RETRIES = 8
NOT_FOUND, CONFLICT = 404, 409

T = TypeVar("T")

log = logging.getLogger(__name__)


class Refused(BadInput):
    """The API server answered, and did nothing."""

    def __init__(self, text: str, status: int = 400) -> None:
        super().__init__(text)
        self.status = status


class Transport:
    """Our own HTTP session on kubernetes-asyncio's TLS connections.

    The library's session would look up proxies and .netrc on every request.
    """

    def __init__(self, settings: client.Configuration) -> None:
        self._library = client.ApiClient(settings)
        self.host = settings.host or ""
        self.server_name = settings.tls_server_name
        url = urlsplit(self.host)
        proxy_from_env = None if proxy_bypass(url.hostname or "") else getproxies().get(url.scheme)
        self.proxy = settings.proxy or proxy_from_env
        self.http = aiohttp.ClientSession(
            connector=self._library.rest_client.pool_manager.connector,
            connector_owner=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=2**22,  # the server drops a watch that it cannot write to
        )

    async def close(self) -> None:
        await self.http.close()
        await self._library.close()


class Session:
    """Raises `Refused`, or `Unavailable` if it is unknown whether a request had its effect."""

    def __init__(self, settings: KubernetesSection) -> None:
        self._settings = settings
        # One for each client certificate. The last is in use; a watch may be on an earlier one.
        self._transports: list[Transport] = []
        self._certificate: bytes | None = None  # the last transport's
        self._token = ""  # the Authorization header
        self._loaded_at = float("-inf")  # monotonic time at which the credentials were read
        self._reloading = asyncio.Lock()

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._transports:
            await self._transports.pop().close()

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
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        await self._reload_credentials(older_than=RELOAD_INTERVAL)
        try:
            for attempt in range(MAX_THROTTLED_RETRIES + 1):
                transport = self._transports[-1]
                headers = {"Content-Type": kind, "User-Agent": "raykorn"}
                async with transport.http.request(
                    method,
                    transport.host + path,
                    params=query,
                    data=data,
                    headers=headers | ({"Authorization": self._token} if self._token else {}),
                    timeout=timeout,
                    proxy=transport.proxy,
                    server_hostname=transport.server_name,
                    allow_redirects=False,
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    text = _error_message(await response.read()) or f"status {response.status}"
                if response.status == 401 and not attempt:
                    await self._reload_credentials(older_than=1)
                elif response.status == 429 and attempt < MAX_THROTTLED_RETRIES:
                    retry_after = response.headers.get("Retry-After", "")
                    seconds = int(retry_after) if retry_after.isdecimal() else 2**attempt
                    await asyncio.sleep(min(seconds, 60))
                elif response.status >= 500 or response.status in (401, 429):
                    raise Unavailable(f"the API server at {transport.host}: {text}")
                else:
                    raise Refused(text, response.status)
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise Unavailable(f"cannot reach the API server: {describe(error)}") from None

    async def _reload_credentials(self, older_than: float) -> None:
        """Reading the credentials again also rereads a token file, and reruns a plugin."""
        if time.monotonic() - self._loaded_at < older_than:
            return
        async with self._reloading:
            if time.monotonic() - self._loaded_at < older_than:
                return
            try:
                fresh = await self._load()
                certificate = Path(fresh.cert_file).read_bytes() if fresh.cert_file else None
                if not self._transports or certificate != self._certificate:
                    self._transports.append(Transport(fresh))
                self._token, self._certificate = fresh.api_key.get("BearerToken", ""), certificate
            except Exception as error:
                where = self._settings.kubeconfig or "the default kubeconfig"
                if not self._transports:
                    raise BadInput(f"cannot use {where}: {describe(error)}") from None
                log.warning("cannot read %s again: %s", where, describe(error))
            self._loaded_at = time.monotonic()

    async def _load(self) -> client.Configuration:
        fresh, settings = client.Configuration(), self._settings
        if not settings.kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(fresh)
        else:
            if settings.kubeconfig:
                os.stat(settings.kubeconfig)  # the loader would only say that it found nothing
            file, context = settings.kubeconfig or None, settings.context or None
            await config.load_kube_config(file, context, fresh, persist_config=False)
        return fresh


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


def _error_message(body: bytes) -> str:
    with suppress(msgspec.MsgspecError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["message"])
    return body[:200].decode(errors="replace").strip()
