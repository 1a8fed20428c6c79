"""`token`, `console` and `jaeger`."""

import shlex
import signal
import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated
from urllib.parse import quote

import msgspec
import typer

from raykorn.cluster.cli.output import AsJson, note, print_json, table
from raykorn.cluster.client.api import Api, own_token
from raykorn.cluster.statedir import StateDir
from raykorn.protocol import errors
from raykorn.protocol.compat import StrEnum
from raykorn.protocol.errors import BadInput, RaykornError
from raykorn.protocol.units import parse_duration
from raykorn.protocol.views import TokenView

token = typer.Typer()


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    READER = "reader"


@token.callback(invoke_without_command=True)
def print_own_token(context: typer.Context, as_json: AsJson = False) -> None:
    """Print your bearer token; or create, list and revoke those of others."""
    if context.invoked_subcommand is not None:
        return
    secret = own_token(StateDir())
    if as_json:
        print_json({"token": secret})
    else:
        print(secret)


@token.command()
def create(
    user: Annotated[str | None, typer.Argument(metavar="USER", help="Whose token it is.")] = None,
    user_flag: Annotated[str | None, typer.Option("--user", metavar="USER", hidden=True)] = None,
    group: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="For ACLs and limits.")
    ] = None,
    role: Annotated[Role, typer.Option(help="A reader can change nothing.")] = Role.USER,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="After a time such as 30d, or on a date.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Create a token, and print it. It cannot be shown again."""
    expiry = {} if expires is None else _parse_expiry(expires)
    api = Api.find()
    user = user or user_flag or api.call("GET", "/whoami")["user"]
    body = {"user": user, "groups": group or [], "role": role, **expiry}
    created = api.call("POST", "/tokens", body)
    if as_json:
        print_json(created)
    else:
        print(msgspec.convert(created, TokenView).token)


def _parse_expiry(text: str) -> dict[str, float]:
    """The API's field. A duration is sent as one, so that this machine's clock does not count."""
    if not text.strip().isdecimal():  # a bare number could be days, seconds or a year
        with suppress(ValueError, OverflowError):
            date = text.strip().replace("Z", "+00:00")  # Python 3.10 does not read the Z
            return {"expires": datetime.fromisoformat(date).timestamp()}
        with suppress(BadInput):
            # `12:30` and `2026-03` would be read as durations, but are more likely meant as times.
            if text.strip()[-1:].isalpha() and (seconds := parse_duration(text)):
                return {"expires_in": seconds}
    raise BadInput(
        f"--expires: {errors.quote(text)} is not like 30d, 12h, 2027-03-01 or 2027-03-01T09:30"
    )


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    tokens = Api.find().call("GET", "/tokens")
    if as_json:
        print_json(tokens)
        return
    rows, now = [], time.time()
    for view in msgspec.convert(tokens, list[TokenView]):
        created, expires = _local_time(view.created), ""
        if view.expires is not None:
            expires = _local_time(view.expires) + (" (expired)" if view.expires <= now else "")
        rows.append((view.id, view.user, ",".join(view.groups), view.role, created, expires))
    typer.echo(table(("ID", "USER", "GROUPS", "ROLE", "MADE", "EXPIRES"), rows))


def _local_time(at: float) -> str:
    return time.strftime("%F %R", time.localtime(at))


@token.command()
def revoke(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `token list` gives it.")],
    as_json: AsJson = False,
) -> None:
    """Revoke a token at once. Its user's jobs keep running."""
    result = Api.find().call("DELETE", f"/tokens/{quote(id, safe='') or '-'}")
    if as_json:
        print_json(result)
    else:
        print(f"token {id} is revoked")


def console(as_json: AsJson = False) -> None:
    """Print a link that signs you in to the web console. It holds your token."""
    api = Api.find()
    api.call("GET", "/whoami")  # fails here, rather than in the browser, if the token is not valid
    url = f"{api.url.rstrip('/')}/#token={own_token(StateDir())}"
    if as_json:
        print_json({"url": url})
    else:
        print(url)


def jaeger() -> None:
    """Run the Jaeger on PATH until Ctrl-C, and print the variables for `up` and `chaos`."""
    from raykorn.cluster.launch.jaeger import running

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with running() as (plan, process):
        note(f"Jaeger is at http://{plan.ui}. Before `up` or `chaos`, run:")
        variables = (f"{name}={value}" for name, value in plan.environment.items())
        print("export", shlex.join(variables), flush=True)
        raise RaykornError(f"Jaeger ended with status {process.wait()}")
