"""`completion`, and the answers to a shell that asks what may follow."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlencode

import typer
from typer.completion import get_completion_inspect_parameters, shell_complete

from raykorn.cluster.client.api import Api
from raykorn.protocol.compat import StrEnum
from raykorn.protocol.errors import RaykornError

VARIABLE = "_RAYKORN_COMPLETE"  # the scripts set it when they run `raykorn`
TIMEOUT = 2.0  # a scheduler that hangs must not hang the shell
JOBS_OFFERED = 200  # the newest
FOR_FINISHED_JOBS = ("job", "logs", "trace", "wait", "rerun", "submit", "run")

_PLAIN_WORD = re.compile(r"[\w.:/@-]+", re.ASCII)  # zsh evaluates what it is given

Lister = Callable[[Api, str], list[str]]  # given what has been typed of the word


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


class Choice(NamedTuple):
    """What typer reads of its `CompletionItem`, which it does not export."""

    value: str
    type: str = "plain"
    help: None = None


def completion(
    context: typer.Context,
    shell: Annotated[Shell, typer.Argument(metavar="SHELL", help="bash, zsh or fish.")],
) -> None:
    """Print a script that completes commands, flags, jobs, queues and nodes in a shell."""
    _ask_typer(context.find_root().command, f"source_{shell}")


def answer(app: typer.Typer, instruction: str) -> int:
    """Print the words that may follow, and return the exit status."""
    root = typer.main.get_command(app)
    _add_choices(root, "")
    return _ask_typer(root, instruction)


def _ask_typer(root: Any, instruction: str) -> int:
    get_completion_inspect_parameters()  # this registers typer's shells
    return shell_complete(root, {}, "raykorn", VARIABLE, instruction)


def _add_choices(command: Any, name: str) -> None:
    """A parameter's metavar says what it takes, so a new command needs nothing here."""
    listers: dict[str, Lister] = {
        "ID": partial(_jobs, name in FOR_FINISHED_JOBS),
        "JOB": partial(_jobs, name in FOR_FINISHED_JOBS),
        "QUEUE": lambda api, _: [queue["name"] for queue in api.queues()],
        "NODE": lambda api, _: [node["name"] for node in api.nodes()],
    }
    if name == "token revoke":
        listers["ID"] = lambda api, _: [token["id"] for token in api.call("GET", "/tokens")[1:]]
    for parameter in command.params:
        if lister := listers.get((parameter.metavar or "").strip("[].")):
            parameter.shell_complete = partial(_from_scheduler, lister)
        else:
            parameter.shell_complete = partial(_without_paths, parameter.shell_complete)
    for child_name, child in getattr(command, "commands", {}).items():
        _add_choices(child, f"{name} {child_name}".strip())


def _without_paths(usual: Callable[[Any, str], list[Any]], context: Any, typed: str) -> list[Any]:
    """For a path, typer offers just what was typed. With no offer, the shell lists files itself."""
    return [choice for choice in usual(context, typed) if choice.type == "plain"]


def _from_scheduler(lister: Lister, context: Any, typed: str) -> list[Choice]:
    names: list[str] = []

    def fetch() -> None:
        with suppress(RaykornError, UnicodeError), Api.find() as api:
            names.extend(lister(api, typed))

    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(TIMEOUT)
    return [Choice(n) for n in names if n.startswith(typed) and _PLAIN_WORD.fullmatch(n)]


def _jobs(finished: bool, api: Api, typed: str) -> list[str]:
    query = {"all": int(finished), "search": typed, "order": "newest", "limit": JOBS_OFFERED}
    return [job["id"] for job in api.call("GET", f"/jobs?{urlencode(query)}&short=1")]
