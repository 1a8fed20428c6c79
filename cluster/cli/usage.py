"""`usage`."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated
from urllib.parse import urlencode

import msgspec
import typer

from raykorn.cluster.cli.output import AsJson, note, print_json, show_hours, table
from raykorn.cluster.client.api import Api
from raykorn.protocol.compat import StrEnum
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.resources import CPU, GPU, MEMORY, show_name
from raykorn.protocol.units import parse_duration
from raykorn.protocol.views import UsageView


class GroupBy(StrEnum):
    QUEUE = "queue"
    USER = "user"


def usage(
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="The start: a date, or a time ago such as 7d.")
    ] = "30d",
    until: Annotated[
        str, typer.Option(metavar="WHEN", help="The end: a date, or a time ago.")
    ] = "now",
    by: Annotated[
        GroupBy | None, typer.Option(help="Total by queue only, or by user only.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the resource-hours of each queue and user over a period: granted, and used."""
    now = time.time()
    query: dict[str, float | str] = {
        "since": parse_time("--since", since, now),
        "until": parse_time("--until", until, now),
    }
    if by:
        query["by"] = by
    reply = Api.find().call("GET", f"/usage?{urlencode(query)}")
    if as_json:
        print_json(reply)
    elif reply:
        typer.echo(_table(msgspec.convert(reply, list[UsageView])))
    else:
        note("nothing ran in that period")


def _table(views: list[UsageView]) -> str:
    used = {name for view in views for name in view.hours}
    standard = [name for name in (CPU, GPU, MEMORY) if name in used]
    resources = standard + sorted(used.difference(standard))
    header = ["QUEUE", "USER"]
    rows: list[list[object]] = [[view.queue, view.user] for view in views]
    for name in resources:
        header += [f"{'GiB' if name == MEMORY else show_name(name)}-HOURS"]
        header += ["PEAK" if name == MEMORY else "USED"]
        for row, view in zip(rows, views, strict=True):
            row.append(show_hours(view.hours.get(name, 0)))
            row.append(show_hours(view.used[name]) if name in view.used else "")
    return table(header, rows)


def parse_time(option: str, text: str, now: float) -> float:
    """Read `now`, a date or a time ago as Unix seconds."""
    if text == "now":
        return now
    with suppress(ValueError, OverflowError):
        date = text.strip().replace("Z", "+00:00")  # Python 3.10 does not read the Z
        return max(datetime.fromisoformat(date).timestamp(), 0)
    with suppress(BadInput):
        if not text.strip().isdecimal():  # a bare number could be a year or seconds
            return max(now - parse_duration(text), 0)
    raise BadInput(f"{option}: {quote(text)} is not like 7d, 2026-03-01 or 2026-03-01T09:30")
