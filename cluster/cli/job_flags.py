"""The flags of `submit` and `run`, derived from the definitions in `protocol/options.py`.

Values stay text here. The API parses and validates them, as it does for every other client.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from raykorn.cluster.client.api import Json
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.option_types import ListOf, MapOf, Switch
from raykorn.protocol.options import OPTIONS

FlagValue = str | bool | list[str] | None

Command = TypeVar("Command", bound=Callable[..., None])


def flag_of(name: str) -> str:
    return OPTIONS[name].flag or f"--{name.replace('_', '-')}"


def with_job_flags(command: Command) -> Command:
    """Give a command a flag for each option. It receives their values as its `**flags`.

    Typer reads a command's flags from its signature, so this replaces the signature. `--help`
    lists the new flags before the command's own keyword-only parameters.
    """
    own = inspect.signature(command).parameters.values()
    parameters = [
        *(parameter for parameter in own if parameter.kind is parameter.POSITIONAL_OR_KEYWORD),
        *(_parameter(name) for name in OPTIONS),
        *(parameter for parameter in own if parameter.kind is parameter.KEYWORD_ONLY),
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _parameter(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    negation = f"/--no-{name}" if option.type == Switch(can_be_negated=True) else ""
    flag = typer.Option(
        flag_of(name) + negation,
        help=option.help,
        metavar=option.metavar,
        rich_help_panel=option.panel,
        show_default=False,
    )
    annotation: Any
    match option.type:
        case Switch():
            annotation = Annotated[bool | None, flag]
        case ListOf() | MapOf():
            annotation = Annotated[list[str] | None, flag]
        case _:
            annotation = Annotated[str | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def given_options(flags: Mapping[str, FlagValue]) -> Json:
    """The options whose flags were given, as keys and values of a job file."""
    options: Json = {}
    for name, value in flags.items():
        if value is None or value == []:
            continue
        if isinstance(value, list) and isinstance(OPTIONS[name].type, MapOf):
            pairs = _with_own_variables(value) if name == "env" else value
            options[name] = _parse_pairs(flag_of(name), pairs)
        else:
            options[name] = value
    return options


def _with_own_variables(pairs: list[str]) -> list[str]:
    """`--env NAME`, with no value, stands for the submitter's own value."""
    return [
        f"{pair}={os.environ[pair]}" if "=" not in pair and pair in os.environ else pair
        for pair in pairs
    ]


def _parse_pairs(flag: str, pairs: list[str]) -> dict[str, str]:
    mapping = {}
    for pair in pairs:
        name, equals_sign, value = pair.partition("=")
        if not equals_sign:
            raise BadInput(f"{flag}: {quote(pair)} is not NAME=VALUE")
        mapping[name] = value
    return mapping


def in_terms_of_flags(message: str) -> str:
    """Reword the API's errors, so that `job.time_limit: ...` reads `--time-limit: ...`."""

    def flag(field: re.Match[str]) -> str:
        return f"{flag_of(field[1]) if field[1] in OPTIONS else field[1]}:"

    return re.sub(r"(?m)^job\.(\w+)\S*:", flag, message.removeprefix("job: "))
