"""The flags that select jobs, for `jobs` and for the commands that act on many."""

from typing import Annotated

import typer

from raykorn.protocol.compat import StrEnum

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
