"""`token`, `console` and `jaeger`."""

import shlex
import signal
import subprocess
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from raykorn.cluster.cli.output import AsJson, note, print_json, table
from raykorn.cluster.client.api import Api, own_token
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import RaykornError

token = typer.Typer()


class Role(StrEnum):
    USER = "user"
    ADMIN = "admin"
    READER = "reader"


@token.callback(invoke_without_command=True)
def own(context: typer.Context, as_json: AsJson = False) -> None:
    """Print your bearer token; or create, list and revoke those of others."""
    if context.invoked_subcommand is None:
        secret = own_token(StateDir())
        print_json({"token": secret}) if as_json else print(secret)


@token.command()
def create(
    user: Annotated[str | None, typer.Argument(metavar="USER", help="Whom it stands for.")] = None,
    named: Annotated[str | None, typer.Option("--user", metavar="USER", hidden=True)] = None,
    group: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="For ACLs and limits.")
    ] = None,
    role: Annotated[Role, typer.Option(help="A reader can change nothing.")] = Role.USER,
    as_json: AsJson = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    api = Api.find()
    user = user or named or api.call("GET", "/whoami")["user"]
    made = api.call("POST", "/tokens", {"user": user, "groups": group or [], "role": role})
    print_json(made) if as_json else print(made["token"])


@token.command("list")
def listed(as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    tokens = Api.find().call("GET", "/tokens")
    rows = (
        (
            t["id"],
            t["user"],
            ",".join(t["groups"]),
            t["role"],
            time.strftime("%F %R", time.localtime(t["created"])),
        )
        for t in tokens
    )
    print_json(tokens) if as_json else typer.echo(
        table(("ID", "USER", "GROUPS", "ROLE", "MADE"), rows)
    )


@token.command()
def revoke(
    id: Annotated[str, typer.Argument(metavar="ID", help="As `token list` gives it.")],
    as_json: AsJson = False,
) -> None:
    """Make a token worthless at once. Its user's jobs go on."""
    result = Api.find().call("DELETE", f"/tokens/{quote(id, safe='') or '-'}")
    print_json(result) if as_json else print(f"token {id} is revoked")


def console(as_json: AsJson = False) -> None:
    """Print a link that signs you in to the web console. It holds your token."""
    api = Api.find()
    api.call("GET", "/whoami")
    url = f"{api.url.rstrip('/')}/#token={own_token(StateDir())}"
    print_json({"url": url}) if as_json else print(url)


def jaeger() -> None:
    """Run the Jaeger on PATH until Ctrl-C, and print the variables for `up` and `chaos`."""
    from raykorn.cluster.launch.jaeger import plan, wait_until_ready

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        chosen = plan(Path(folder))
        with subprocess.Popen(chosen.command, stdout=output, stderr=output) as process:
            try:
                wait_until_ready(chosen, process, log)
                note(f"Jaeger is at http://{chosen.ui}. Before `up` or `chaos`, run:")
                print(
                    "export",
                    shlex.join(f"{k}={v}" for k, v in chosen.environment.items()),
                    flush=True,
                )
                raise RaykornError(f"Jaeger ended with status {process.wait()}")
            finally:
                process.kill()
                process.wait()
