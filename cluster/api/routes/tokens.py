"""Routes that show, create and revoke tokens."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import read, reply
from raykorn.cluster.api.routes.context import Admin
from raykorn.cluster.api.tokens import Role
from raykorn.protocol.schema import Model
from raykorn.protocol.views import TokenView

router = APIRouter(prefix="/v1")

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:#/@$-]{0,127}$")]


class NewToken(Model):
    user: Name
    groups: list[Name] = Field([], max_length=256)
    role: Role = "user"


@router.get("/whoami", **documented(TokenView))
async def whoami(request: Request) -> Response:
    return reply(request.user)


@router.get("/tokens", **documented(list[TokenView]))
async def list_tokens(service: Admin) -> Response:
    return reply(service.tokens.listed())


@router.post("/tokens", **documented(TokenView, NewToken, 201))
async def create_token(request: Request, service: Admin) -> Response:
    body = await read(request, NewToken)
    return reply(service.tokens.create(body.user, body.groups, body.role), 201)


@router.delete("/tokens/{id}", **documented(dict[str, bool]))
async def revoke_token(service: Admin, id: str) -> Response:
    service.tokens.revoke(id)
    return reply({"revoked": True})
