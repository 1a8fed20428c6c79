"""Routes that show, create and revoke tokens."""

import logging
import time
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from raykorn.actors.store.journal import JournalError
from raykorn.actors.store.records import AdminEntry
from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import read, reply
from raykorn.cluster.api.routes.context import Admin
from raykorn.cluster.api.tokens import Role, describe_token
from raykorn.protocol.errors import BadInput
from raykorn.protocol.schema import Model, Seconds
from raykorn.protocol.units import LONGEST
from raykorn.protocol.views import TokenView

router = APIRouter(prefix="/v1")
log = logging.getLogger(__name__)

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:#/@$-]{0,127}$")]


class NewToken(Model):
    user: Name
    groups: list[Name] = Field([], max_length=256)
    role: Role = "user"
    expires: float | None = Field(None, description="When it expires, as a Unix time.")
    expires_in: Seconds | None = Field(None, gt=0, description="Or a duration, such as 30d.")

    def expiry(self, now: float) -> float | None:
        if self.expires is None:
            return None if self.expires_in is None else now + self.expires_in
        if self.expires_in is not None:
            raise BadInput("give either expires or expires_in")
        if self.expires <= now:
            raise BadInput("expires: that time has passed")
        if self.expires > now + LONGEST:
            raise BadInput("expires: that is more than 100 years from now")
        return self.expires


@router.get("/whoami", **documented(TokenView))
async def whoami(request: Request) -> Response:
    return reply(request.user)


@router.get("/tokens", **documented(list[TokenView]))
async def list_tokens(service: Admin) -> Response:
    return reply(service.tokens.listed())


@router.post("/tokens", **documented(TokenView, NewToken, 201))
async def create_token(request: Request, service: Admin) -> Response:
    body = await read(request, NewToken)
    made = service.tokens.create(body.user, body.groups, body.role, body.expiry(time.time()))
    try:
        await service.log_admin(_entry(request, "token create", made))
    except JournalError:
        service.tokens.revoke(made.id)  # nobody gets a token that the log does not have
        raise
    return reply(made, 201)


@router.delete("/tokens/{id}", **documented(dict[str, bool]))
async def revoke_token(request: Request, service: Admin, id: str) -> Response:
    entry = _entry(request, "token revoke", service.tokens.revoke(id))
    try:
        await service.log_admin(entry)
    except JournalError as error:  # a leaked token must be revoked whatever the journal's state
        log.warning("the admin log lacks %s: %s", entry, error)
    return reply({"revoked": True})


def _entry(request: Request, action: str, token: TokenView) -> AdminEntry:
    return AdminEntry(time.time(), request.user.user, action, token.id, describe_token(token))
