"""Commands that show nodes and drain them, and `idle-gpus`."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.output import AsJson, note, plain, print_json, progress
from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.client.controls import set_drained, wait_until_drained
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.units import parse_duration
from raykorn.protocol.views import IdleGpus, NodeView

NodeNames = Annotated[list[str], typer.Argument(metavar="NODE...")]


def nodes(as_json: AsJson = False) -> None:
    """Show each node's usage against its capacity."""
    listed = Api.find().nodes()
    if as_json:
        print_json(listed)
    else:
        typer.echo(render.nodes(msgspec.convert(listed, list[NodeView])))


def drain(
    names: NodeNames,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="For `nodes` and `why`.")] = "",
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="From 18:00, 2026-03-01T09:30, or 2h from now. Until then, only tasks that will"
            " have ended by that time start there.",
        ),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return once no task is left.")] = False,
    as_json: AsJson = False,
) -> None:
    """Place no new tasks on these nodes. Running tasks continue."""
    start, api = None if at is None else parse_start(at, datetime.now()), Api.find()
    _for_each(names, lambda name: set_drained(api, name, True, reason, start), as_json)
    if wait:
        with progress() as step:
            wait_until_drained(api, names, lambda busy: step(_waiting_for(busy)))


def undrain(names: NodeNames, as_json: AsJson = False) -> None:
    """Place tasks on these nodes again."""
    api = Api.find()
    _for_each(names, lambda name: set_drained(api, name, False), as_json)


def _for_each(names: list[str], change: Callable[[str], Json], as_json: bool) -> None:
    """One mistyped name stops none of the others, and those are shown before the error."""
    results, errors = [], []
    for name in names:
        try:
            results.append(change(name))
        except BadInput as error:
            errors.append(str(error))
    if results:
        _print(results, as_json)
    if errors:
        raise BadInput("\n".join(dict.fromkeys(errors)))


def _print(results: list[Json], as_json: bool) -> None:
    if as_json:
        print_json(results)
    for node in [] if as_json else results:
        takes = "no new tasks" if node["drained"] else "tasks again"
        if at := node.get("at"):
            takes = f"only tasks that will have ended by {render.local_time(at)}"
        print(plain(f"node {node['name']} takes {takes}"))
    typer.echo(nl=False)  # flush, as with --wait the command does not exit yet


def _waiting_for(busy: list[NodeView]) -> str:
    tasks = sum(node.tasks for node in busy)
    return f"Waiting for {tasks:,} running" if tasks else "Waiting for the drain to begin"


def parse_start(text: str, now: datetime) -> float:
    """Read a time of day, a date or a time from now as Unix seconds. `now` is local."""
    given = text.strip()
    with suppress(ValueError, OverflowError, BadInput):
        if clock := re.fullmatch(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?", given):
            hour, minute, second = map(int, clock.groups("0"))
            today = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return (today if today > now else today + timedelta(days=1)).timestamp()
        if re.match(r"[0-9]{4}-[0-9]{2}", given):  # Python 3.10 does not read the Z
            return datetime.fromisoformat(given.replace("Z", "+00:00")).timestamp()
        if re.fullmatch(r"[0-9]{10}(\.[0-9]*)?", given):
            return float(given)
        if given[-1:].isalpha():  # a bare number could be an hour, or any unit
            return now.timestamp() + (given != "now" and parse_duration(given.removeprefix("+")))
    raise BadInput(f"--at: {quote(text)} is not like 18:00, 2026-03-01T09:30 or 2h")


def idle_gpus(
    at_least: Annotated[
        str, typer.Option("--for", metavar="TIME", help="Only those idle so long, such as 30m.")
    ] = "0",
    as_json: AsJson = False,
) -> None:
    """List who holds GPUs that do no work."""
    try:
        seconds = parse_duration(at_least)
    except BadInput as error:
        raise BadInput(f"--for: {error}") from None
    listed = Api.find().call("GET", f"/idle-gpus?seconds={seconds:f}")
    if as_json:
        print_json(listed)
    elif listed:
        typer.echo(render.idle_gpus(msgspec.convert(listed, list[IdleGpus])))
    else:
        note("no task's GPUs are known to be idle; only nodes with NVML can tell")
