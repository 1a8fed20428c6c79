"""The URL of a journal in PostgreSQL. No message repeats one, as it may have a password."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

EXAMPLE = "postgresql://user@host/db"
PASSWORD_VARIABLE = "PGPASSWORD"

_HOST = r"(?:\[[0-9A-Fa-f:.]+\]|[\w.%-]*)(?::[0-9]{1,5})?"
_URL = re.compile(
    rf"""(?P<scheme>postgres(?:ql)?://)
    (?:(?P<user>[^:@/?\s]*)(?::(?P<password>[^@/\s]*))?@)?
    (?P<place>{_HOST}(?:,{_HOST})*(?:/[^@?\s]*)?)
    (?:\?(?P<query>\w+=[^&\s]*(?:&\w+=[^&\s]*)*))?""",
    re.VERBOSE,
)
_SECRETS = ("password", "sslpassword")


@dataclass(frozen=True)
class PostgresAddress:
    """How one of a scheduler's processes reaches its journal. It holds no secret itself."""

    url: str  # without a password
    secrets: str  # the path of the connection's parameters, in the supervisor's memory
    term: int = 0  # of the supervisor's lease; writes are refused once another has begun

    def __str__(self) -> str:
        return self.url


def split_password(url: str) -> tuple[str, dict[str, str]]:
    """The URL without its passwords, and those as libpq's parameters. Raises ValueError."""
    if not (match := _URL.fullmatch(url.strip())):
        raise ValueError(
            f"this is not a URL like {EXAMPLE}; leave a password out, or write its"
            " @ / and spaces as %40 %2F and %20"
        )
    pairs = [pair.partition("=") for pair in (match["query"] or "").split("&") if pair]
    secrets = {name: unquote(value) for name, _, value in pairs if name in _SECRETS}
    if match["password"]:
        secrets["password"] = unquote(match["password"])
    user = f"{match['user']}@" if match["user"] else ""
    query = "&".join(f"{name}={value}" for name, _, value in pairs if name not in _SECRETS)
    return f"{match['scheme']}{user}{match['place']}?{query}".removesuffix("?"), secrets
