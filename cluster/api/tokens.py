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

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.tables import TOKENS
from raykorn.cluster.statedir import StateDir, ensure_secret, own_name, write_private
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable, quote
from raykorn.protocol.journal_url import PostgresAddress
from raykorn.protocol.views import TokenView

ADMIN, USER, READER = "admin", "user", "reader"
FORMAT = 1
MAX_TOKENS = 10_000
EXPIRED_KEPT = 30 * 86400.0  # so that its holder is told that it has expired, and when

Role = Literal["admin", "user", "reader"]
Caller = TokenView


class TokenFile(msgspec.Struct, omit_defaults=True):
    format: int
    tokens: dict[str, TokenView] = {}  # by digest
    # These are kept apart so that a release without expiry does not see them, and refuses them.
    expiring: dict[str, TokenView] = {}


class Tokens:
    def __init__(self, state: StateDir, database: PostgresAddress | None = None) -> None:
        """With a database, that has what `tokens.json` would."""
        self._path = state.tokens
        self._journal = Journal.open(database) if database else None
        self._owner_secret = ensure_secret(state.token).encode()
        self._owner = Caller("owner", own_name(), [], ADMIN, state.token.stat().st_mtime)
        self._created = self._read()  # by digest
        self._shared_id = f"owner-{state.id}"
        self._share_owners_token()

    def for_header(self, authorization: str) -> Caller | None:
        """None if the token is unknown, revoked or expired. Open streams keep asking this."""
        found = self._find(authorization)
        return None if found is None or _has_expired(found, time.time()) else found

    def why_refused(self, authorization: str) -> str:
        """For a header for which `for_header` gave None."""
        if (found := self._find(authorization)) and found.expires is not None:
            return f"the token has expired, at {_in_utc(found.expires)}; ask an admin for a new one"
        return "the token is missing or wrong; `raykorn token` prints it"

    def listed(self) -> list[TokenView]:
        return [self._owner, *(t for t in self._created.values() if t.id != self._shared_id)]

    def create(
        self, user: str, groups: list[str], role: Role, expires: float | None = None
    ) -> TokenView:
        now = time.time()
        cutoff = now if len(self._created) >= MAX_TOKENS else now - EXPIRED_KEPT
        kept = {key: old for key, old in self._created.items() if not _has_expired(old, cutoff)}
        if len(kept) >= MAX_TOKENS:
            raise BadInput(f"there are {MAX_TOKENS:,} tokens already; revoke some")
        secret = secrets.token_hex(32)
        made = TokenView(_digest(secret)[:12], user, groups, role, now, expires=expires)
        self._write(kept | {_digest(secret): made})
        return replace(made, token=secret)

    def revoke(self, id: str) -> TokenView:
        if id in (self._owner.id, self._shared_id):
            raise BadInput("to change the owner's token, delete its file and restart")
        revoked = next((token for token in self._created.values() if token.id == id), None)
        if revoked is None:
            raise NotFound(f"no token {quote(id)}; `raykorn token list` gives their ids")
        self._write({key: token for key, token in self._created.items() if token.id != id})
        return revoked

    def _share_owners_token(self) -> None:
        """In a database it is also kept as an ordinary token, so that it works after a takeover."""
        tokens = {key: old for key, old in self._created.items() if old.id != self._shared_id}
        if self._journal:
            tokens[_digest(self._owner_secret.decode())] = replace(self._owner, id=self._shared_id)
        if tokens != self._created:
            self._write(tokens)

    def _find(self, authorization: str) -> TokenView | None:
        scheme, _, token = authorization.partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if hmac.compare_digest(token.encode(), self._owner_secret):
            return self._owner
        return self._created.get(_digest(token))

    def _read(self) -> dict[str, TokenView]:
        try:
            if self._journal:
                stored = self._journal.value(TOKENS, TokenFile) or TokenFile(FORMAT)
            else:
                stored = msgspec.json.decode(self._path.read_bytes(), type=TokenFile)
        except FileNotFoundError:
            return {}
        except msgspec.DecodeError as error:
            raise BadInput(f"{self._path} is damaged, and was left as it is: {error}") from None
        if stored.format > FORMAT:
            raise BadInput(f"{self._path} has format {stored.format}; upgrade Raykorn")
        tokens = stored.tokens | stored.expiring
        return dict(sorted(tokens.items(), key=lambda item: item[1].created))

    def _write(self, tokens: dict[str, TokenView]) -> None:
        stored = TokenFile(FORMAT)
        for digest, token in tokens.items():
            (stored.tokens if token.expires is None else stored.expiring)[digest] = token
        try:
            if self._journal:
                self._journal.set_value(TOKENS, stored)
            else:
                write_private(self._path, msgspec.json.encode(stored).decode())
        except OSError as error:
            raise Unavailable(f"cannot write {self._path}: {error.strerror}") from None
        self._created = tokens


def describe_token(token: TokenView) -> str:
    """For the admin log. It leaves out the secret."""
    groups = f" in {', '.join(token.groups)}" if token.groups else ""
    until = "" if token.expires is None else f", until {_in_utc(token.expires)}"
    return f"{token.role} {token.user}{groups}{until}"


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


def _has_expired(token: TokenView, now: float) -> bool:
    return token.expires is not None and token.expires <= now


def _in_utc(at: float) -> str:
    return time.strftime("%F %T UTC", time.gmtime(at))


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
