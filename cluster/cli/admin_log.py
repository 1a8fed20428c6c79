"""`admin-log`."""

import time
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli.output import AsJson, note, print_json, table
from raykorn.cluster.cli.usage import parse_time
from raykorn.cluster.client.api import Api
from raykorn.protocol.views import AdminEntryView


def admin_log(
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="From a date, or a time ago such as 7d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed the config, tokens, drains and others' jobs."""
    start = 0 if since is None else parse_time("--since", since, time.time())
    entries = Api.find().admin_log(start)
    if as_json:
        print_json(entries)
    elif views := msgspec.convert(list(entries), list[AdminEntryView]):
        typer.echo(table(("TIME", "USER", "ACTION", "SUBJECT", "DETAILS"), map(_row, views)))
    else:
        note("the admin log is empty" if since is None else "no entry is that recent")


def _row(entry: AdminEntryView) -> tuple[str, ...]:
    at = time.strftime("%F %T", time.localtime(entry.at))
    return at, entry.user, entry.action, entry.subject, entry.text
