"""`usage`."""

import time
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from typing import Annotated
from urllib.parse import urlencode

import typer

from raykorn.cluster.cli.output import AsJson, note, print_json, table
from raykorn.cluster.client.api import Api
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.resources import CPU, GPU, MEMORY, show_name
from raykorn.protocol.units import parse_duration


class By(StrEnum):
    QUEUE = "queue"
    USER = "user"


def usage(
    since: Annotated[str, typer.Option(metavar="WHEN", help="So long ago, or a date.")] = "30d",
    until: Annotated[str, typer.Option(metavar="WHEN", help="Likewise.")] = "now",
    by: Annotated[By | None, typer.Option(help="Sum up by this alone.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the resource-hours of each queue and user over a period."""
    now = time.time()
    query = {"since": _moment("--since", since, now), "until": _moment("--until", until, now)}
    rows = Api.find().call("GET", f"/usage?{urlencode(query | ({'by': by} if by else {}))}")
    if as_json:
        print_json(rows)
        return
    if not rows:
        note("nothing ran in that period")
        return
    present = {name for row in rows for name in row["hours"]}
    names = [
        name for name in dict.fromkeys([CPU, GPU, MEMORY, *sorted(present)]) if name in present
    ]
    titles = ["GiB" if name == MEMORY else show_name(name) for name in names]
    cells = ([r["queue"], r["user"], *(_hours(r["hours"].get(n, 0)) for n in names)] for r in rows)
    typer.echo(table(["QUEUE", "USER", *(f"{title}-HOURS" for title in titles)], cells))


def _moment(option: str, text: str, now: float) -> float:
    if text == "now":
        return now
    with suppress(ValueError, OverflowError):
        return max(datetime.fromisoformat(text.strip()).timestamp(), 0)
    with suppress(BadInput):
        if not text.strip().isdecimal():  # a year, or seconds?
            return max(now - parse_duration(text), 0)
    raise BadInput(f"{option}: {quote(text)} is not like 7d, 2026-03-01 or 2026-03-01T09:30")


def _hours(hours: float) -> str:
    return f"{hours:,.1f}" if hours >= 10 else f"{hours:.4f}".rstrip("0").rstrip(".")
