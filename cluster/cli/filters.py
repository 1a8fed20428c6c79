"""The flags that select jobs, for `jobs` and for the commands that act on many."""

from contextlib import suppress
from typing import Annotated

import typer

from raykorn.cluster.cli.output import warn
from raykorn.cluster.client.api import Api
from raykorn.protocol.compat import StrEnum
from raykorn.protocol.errors import Unavailable, quote
from raykorn.protocol.queues.config import ROOT

PANEL = "Filters"


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


def _flag(name: str, help: str, metavar: str | None = None) -> object:
    return typer.Option(name, help=help, metavar=metavar, rich_help_panel=PANEL, show_default=False)


Mine = Annotated[bool, _flag("--mine", "Only yours.")]
User = Annotated[str | None, _flag("--user", "Only this user's.", "USER")]
Queue = Annotated[str | None, _flag("--queue", "Only in this queue, or below it.", "QUEUE")]
State = Annotated[JobState | None, _flag("--state", "Only in this state.")]
Name = Annotated[str | None, _flag("--name", "Only of this name; * and ? are wildcards.", "NAME")]
Node = Annotated[str | None, _flag("--node", "Only with a task on this node.", "NODE")]
Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do not ask before acting.", rich_help_panel=PANEL)
]


def explain_no_match(api: Api, given: dict[str, str]) -> None:
    """Warn of a name that may be mistyped. A node or a dynamic queue may also have gone."""
    with suppress(Unavailable):
        if (node := given.get("node")) and all(one["name"] != node for one in api.nodes()):
            warn(f"there is no node {quote(node)}")
        queue = given.get("queue", "").lower()
        if queue and all(one["name"] not in (queue, f"{ROOT}.{queue}") for one in api.queues()):
            warn(f"there is no queue {quote(queue)}")
