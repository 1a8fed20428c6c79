"""Refuses a request without a token, or with too large a body, before any route sees it."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from raykorn.cluster.api.replies import failure
from raykorn.cluster.api.tokens import READER, Tokens
from raykorn.protocol.uploads import MAX_UPLOAD

MAX_BODY = 2 * 2**20
OPEN_PATHS = ("/", "/healthz")
CONSOLE = "/console/"  # its files hold no data
UPLOADS = ("/v1/uploads/", "/api/packages/")
READ_ONLY_POSTS = ("/v1/states", "/ws/v1/validate-conf")


class Guard:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = Headers(scope=scope), scope["path"]
        authorization = headers.get("authorization", "")
        caller = scope["user"] = self._tokens.for_header(authorization)
        if caller is None and not (path in OPEN_PATHS or path.startswith(CONSOLE)):
            refusal = failure(path, 401, self._tokens.why_refused(authorization))
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        only_reads = scope.get("method", "GET") in ("GET", "HEAD") or path in READ_ONLY_POSTS
        if caller and caller.role == READER and not only_reads:
            return failure(path, 403, "this token may only read")
        if "transfer-encoding" in headers:
            return failure(path, 411, "a body needs a Content-Length")
        max_size = MAX_UPLOAD if path.startswith(UPLOADS) else MAX_BODY
        if int(headers.get("content-length", 0)) > max_size:
            return failure(path, 413, f"a body has at most {max_size // 2**20} MiB")
        return None
