"""Reading bodies and writing replies."""

from typing import TypeVar

import msgspec
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import Response

from raykorn.protocol.errors import BadInput
from raykorn.protocol.schema import Model, dotted, problems

M = TypeVar("M", bound=Model)


async def read(request: Request, model: type[M]) -> M:
    """Reads JSON whatever the Content-Type is, because `curl -d` sends the wrong one."""
    try:
        return model.model_validate_json(await request.body())
    except ValidationError as error:
        lines = (f"{dotted(at) or 'body'}: {cause}" for at, cause in problems(error, model)[:20])
        raise BadInput("\n".join(lines)) from None


def reply(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def page(request: Request, items: object, total: int, **next_query: int) -> Response:
    response = reply(items)
    response.headers["Total-Count"] = str(total)
    if next_query:
        following = request.url.include_query_params(**next_query)
        response.headers["Link"] = f'<?{following.query}>; rel="next"'
    return response


def failure(path: str, status: int, text: str) -> Response:
    text = text.encode(errors="replace").decode()
    if path.startswith(("/ws/", "/debug/")):
        return reply({"status_code": status, "message": text, "description": text}, status)
    return reply({"error": text}, status)
