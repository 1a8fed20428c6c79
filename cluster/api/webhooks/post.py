"""One request to a webhook. Its URL is a secret, so no result or error repeats it."""

import asyncio
import base64
import socket
import ssl
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cache, partial
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import AbstractHTTPHandler, OpenerDirector, ProxyHandler, Request

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.runtime.timeouts import async_timeout

DEADLINE = 10.0  # for the whole request, however slowly the reply comes


class Failure(NamedTuple):
    cause: str
    may_retry: bool = True
    retry_after: float = 0.0  # how long the receiver has asked us to wait


async def post(url: str, body: bytes) -> Failure | None:
    handler = _Handler()
    try:
        async with async_timeout(DEADLINE):
            return await in_thread(partial(_post, handler, url, body))
    except (asyncio.TimeoutError, TimeoutError):
        return Failure(f"no answer within {DEADLINE:g}s")
    except Exception as error:  # the text of most errors may quote the URL
        return Failure(_cause(error))
    finally:
        handler.abort()


class _Handler(AbstractHTTPHandler):
    """It keeps its connection, so that the deadline can end a read on another thread."""

    _connection: HTTPConnection | None = None
    http_request = https_request = AbstractHTTPHandler.do_request_

    def http_open(self, request: Request) -> HTTPResponse:
        return self.do_open(partial(self._connect, HTTPConnection), request)

    def https_open(self, request: Request) -> HTTPResponse:
        return self.do_open(partial(self._connect, HTTPSConnection), request, context=_tls())

    def abort(self) -> None:
        if self._connection and (connected := self._connection.sock):
            with suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)

    def _connect(self, kind: type[HTTPConnection], /, host: str, **options: Any) -> HTTPConnection:
        self._connection = kind(host, **options)
        return self._connection


def _post(handler: _Handler, url: str, body: bytes) -> Failure | None:
    # With only these handlers it follows no redirect, and returns a reply of any status.
    opener = OpenerDirector()
    opener.addheaders = [("User-Agent", "raykorn")]
    opener.add_handler(ProxyHandler())
    opener.add_handler(handler)
    with opener.open(_request(url, body), timeout=DEADLINE) as reply:  # its body is never read
        if 200 <= reply.status < 300:
            return None
        may_retry = reply.status >= 500 or reply.status in (408, 429)
        wait = _seconds(reply.headers.get("Retry-After", ""))
        return Failure(f"status {reply.status}", may_retry, wait)


def _request(url: str, body: bytes) -> Request:
    parts, headers = urlsplit(url), {"Content-Type": "application/json"}
    login, _, address = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    return Request(parts._replace(netloc=address).geturl(), body, headers)


def _seconds(retry_after: str) -> float:
    """The header is a number of seconds or a date."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(mktime_tz(date) - time.time(), 0.0) if date else 0.0


def _cause(error: Exception) -> str:
    inner = error.__context__ or error  # urllib wraps the system's errors
    return (inner.strerror if isinstance(inner, OSError) else "") or type(inner).__name__


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
