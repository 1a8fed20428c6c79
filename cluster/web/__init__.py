"""The web console: plain files in `static/`, with no build step and no outside hosts."""

from pathlib import Path

from fastapi import APIRouter, Response

from raykorn.protocol.errors import NotFound, quote

FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    # Even if a user's text did become markup, it could run nothing and load nothing.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

router = APIRouter()


@router.get("/")
async def index() -> Response:
    return await file("index.html")


@router.get("/console/{name}")
async def file(name: str) -> Response:
    if (path := FILES.get(name)) is None:
        raise NotFound(f"the console has no file {quote(name)}")
    return Response(path.read_bytes(), 200, HEADERS, MEDIA_TYPES.get(path.suffix))
