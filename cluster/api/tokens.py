"""Bearer tokens and their users. Of a token made by `token create`, only the digest is kept."""

import grp
import hashlib
import hmac
import os
import pwd
import secrets
import time
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec.structs import replace

from raykorn.cluster.statedir import StateDir, ensure_secret, own_name, write_private
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable, quote
from raykorn.protocol.views import TokenView

ADMIN, USER, READER = "admin", "user", "reader"
FORMAT = 1
MAX_TOKENS = 10_000

Role = Literal["admin", "user", "reader"]
Caller = TokenView


class TokenFile(msgspec.Struct):
    format: int
    tokens: dict[str, TokenView] = {}  # by digest


class Tokens:
    def __init__(self, state: StateDir) -> None:
        self._path = state.tokens
        self._owner_secret = ensure_secret(state.token).encode()
        self._owner = Caller("owner", own_name(), [], ADMIN, state.token.stat().st_mtime)
        self._created = self._read()  # by digest

    def for_header(self, authorization: str) -> Caller | None:
        scheme, _, token = authorization.partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if hmac.compare_digest(token.encode(), self._owner_secret):
            return self._owner
        return self._created.get(_digest(token))

    def listed(self) -> list[TokenView]:
        return [self._owner, *self._created.values()]

    def create(self, user: str, groups: list[str], role: Role) -> TokenView:
        if len(self._created) >= MAX_TOKENS:
            raise BadInput(f"there are {MAX_TOKENS:,} tokens already; revoke some")
        secret = secrets.token_hex(32)
        made = TokenView(_digest(secret)[:12], user, groups, role, time.time())
        self._write(self._created | {_digest(secret): made})
        return replace(made, token=secret)

    def revoke(self, id: str) -> None:
        if id == self._owner.id:
            raise BadInput("to change the owner's token, delete its file and restart")
        kept = {digest: token for digest, token in self._created.items() if token.id != id}
        if len(kept) == len(self._created):
            raise NotFound(f"no token {quote(id)}; `raykorn token list` gives their ids")
        self._write(kept)

    def _read(self) -> dict[str, TokenView]:
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=TokenFile)
        except FileNotFoundError:
            return {}
        except msgspec.DecodeError as error:
            raise BadInput(f"{self._path} is damaged, and was left as it is: {error}") from None
        if stored.format > FORMAT:
            raise BadInput(f"{self._path} has format {stored.format}; upgrade Raykorn")
        return stored.tokens

    def _write(self, tokens: dict[str, TokenView]) -> None:
        try:
            write_private(self._path, msgspec.json.encode(TokenFile(FORMAT, tokens)).decode())
        except OSError as error:
            raise Unavailable(f"cannot write {self._path}: {error.strerror}") from None
        self._created = tokens


def require_admin(caller: Caller) -> None:
    if caller.role != ADMIN:
        raise Forbidden(
            f"this needs an admin's token, and yours is that of {caller.role} {caller.user}"
        )


def os_groups(user: str) -> list[str]:
    names = []
    with suppress(KeyError):
        for id in os.getgrouplist(user, pwd.getpwnam(user).pw_gid):
            with suppress(KeyError):
                names.append(grp.getgrgid(id).gr_name)
    return names


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
