"""Requests to the API server, with renewed credentials and a pause when it asks for one."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from kubernetes_asyncio import client, config

from raykorn.protocol.errors import BadInput, Unavailable, describe
from raykorn.protocol.launch import KubernetesSection

RENEW_EVERY = 60.0
LONGEST_PAUSE = 8.0
MAX_THROTTLES = 8
NOT_FOUND, CONFLICT = 404, 409

T = TypeVar("T")

log = logging.getLogger(__name__)


class Refused(BadInput):
    """The API server answered, and did nothing."""

    def __init__(self, text: str, status: int = 400) -> None:
        super().__init__(text)
        self.status = status


class Transport:
    """The library's TLS connections. Its own session seeks proxies and .netrc on each request."""

    def __init__(self, settings: Any) -> None:
        self._library: Any = client.ApiClient(settings)
        self.host, self.server_name = settings.host, settings.tls_server_name
        url = urlsplit(self.host)
        usual = None if proxy_bypass(url.hostname or "") else getproxies().get(url.scheme)
        self.proxy = settings.proxy or usual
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
        self._clients: list[
            Transport
        ] = []  # the last is in use; a watch may still be on an earlier one
        self._certificate: object = None
        self._token = ""
        self._renewed = float("-inf")
        self._renewing = asyncio.Lock()

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._clients:
            await self._clients.pop().close()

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
        await self._renew(older_than=RENEW_EVERY)
        try:
            for attempt in range(MAX_THROTTLES + 1):
                current = self._clients[-1]
                headers = {"Content-Type": kind, "User-Agent": "raykorn"}
                async with current.http.request(
                    method,
                    current.host + path,
                    params=query,
                    data=data,
                    headers=headers | ({"Authorization": self._token} if self._token else {}),
                    timeout=timeout,
                    proxy=current.proxy,
                    server_hostname=current.server_name,
                    allow_redirects=False,
                ) as response:
                    if response.status < 300:
                        yield response
                        return
                    text = _message(await response.read()) or f"status {response.status}"
                if response.status == 401 and not attempt:
                    await self._renew(older_than=1)
                elif response.status == 429 and attempt < MAX_THROTTLES:
                    asked = response.headers.get("Retry-After", "")
                    await asyncio.sleep(min(int(asked) if asked.isdecimal() else 2**attempt, 60))
                elif response.status >= 500 or response.status in (401, 429):
                    raise Unavailable(f"the API server at {current.host}: {text}")
                else:
                    raise Refused(text, response.status)
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            raise Unavailable(f"cannot reach the API server: {describe(error)}") from None

    async def _renew(self, older_than: float) -> None:
        """Reading the credentials again also rereads a token file, and reruns a plugin."""
        if time.monotonic() - self._renewed < older_than:
            return
        async with self._renewing:
            if time.monotonic() - self._renewed < older_than:
                return
            try:
                fresh = await self._load()
                certificate = fresh.cert_file and Path(fresh.cert_file).read_bytes()
                if not self._clients or certificate != self._certificate:
                    self._clients.append(Transport(fresh))
                self._token, self._certificate = fresh.api_key.get("BearerToken", ""), certificate
            except Exception as error:
                where = self._settings.kubeconfig or "the default kubeconfig"
                if not self._clients:
                    raise BadInput(f"cannot use {where}: {describe(error)}") from None
                log.warning("cannot read %s again: %s", where, describe(error))
            self._renewed = time.monotonic()

    async def _load(self) -> Any:
        fresh, settings = client.Configuration(), self._settings
        if not settings.kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(fresh)
        else:
            if settings.kubeconfig:
                os.stat(settings.kubeconfig)  # the loader would only say that it found nothing
            file, context = settings.kubeconfig or None, settings.context or None
            await config.load_kube_config(file, context, fresh, persist_config=False)
        return fresh


async def persist(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try until the API server has answered."""
    pause = 0.1
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            log.warning("%s", error)
        await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE))


def pod_url(name: str) -> str:
    namespace, _, own = name.partition("/")
    return f"/api/v1/namespaces/{namespace}/pods/{own}".removesuffix("/")


def _message(body: bytes) -> str:
    with suppress(msgspec.MsgspecError, LookupError, TypeError):
        return str(msgspec.json.decode(body)["message"])
    return body[:200].decode(errors="replace").strip()
