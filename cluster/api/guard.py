"""Refuses a request without the token, or with too large a body, before any route sees it."""

import hmac

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from raykorn.protocol.uploads import MAX_UPLOAD

MAX_BODY = 2 * 2**20
OPEN_PATHS = ("/healthz",)


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(
            token.strip().encode(), self._token
        )
        if not known and scope["path"] not in OPEN_PATHS:
            error = "the token is missing or wrong; `raykorn token` prints it"
            return JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})
        if "transfer-encoding" in headers:
            return JSONResponse({"error": "a body needs a Content-Length"}, 411)
        most = MAX_UPLOAD if scope["path"].startswith("/v1/uploads/") else MAX_BODY
        if int(headers.get("content-length", 0)) > most:
            return JSONResponse({"error": f"a body has at most {most // 2**20} MiB"}, 413)
        return None
