"""`submit` and `schema`, and the steps of a submission that `run` shares."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.job_flags import (
    FlagValue,
    given_options,
    in_terms_of_flags,
    with_job_flags,
)
from raykorn.cluster.cli.output import AsJson, plain, print_json, warn
from raykorn.cluster.client.api import Api, Json, Receipt, current_folder, is_on
from raykorn.cluster.client.export import upload_environment
from raykorn.cluster.client.hints import bare_time_limit, hints
from raykorn.protocol.errors import BadInput
from raykorn.protocol.options import COMMAND
from raykorn.protocol.views import DryRun

CommandArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar=COMMAND.metavar, help=COMMAND.help, show_default=False),
]
FileFlag = Annotated[
    Path | None,
    typer.Option(
        "--file",
        "-f",
        metavar="FILE",
        help="A job file. Options override it.",
        rich_help_panel="Job",
        show_default=False,
    ),
]
DryRunFlag = Annotated[
    bool,
    typer.Option(
        "--dry-run",
        help="Only say which queue it would go to, and when it would start.",
        rich_help_panel="Job",
        show_default=False,
    ),
]


@with_job_flags
def submit(
    command: CommandArgument = None,
    file: FileFlag = None,
    *,
    dry_run: DryRunFlag = False,
    as_json: AsJson = False,
    **flags: FlagValue,
) -> None:
    """Queue a job, and print its id."""
    job = describe_job(command, file, flags)
    if is_on(job.get("pty")):
        raise BadInput("--pty is for `raykorn run`, since someone must be at the terminal")
    api = Api.find()
    if dry_run:
        print_dry_run(api, job, as_json)
        return
    receipt = submit_job(api, prepare_job(api, job), {})
    if as_json:
        print_json(receipt)
    else:
        print(receipt["id"])


def schema() -> None:
    """Print the JSON Schema of job files, for editors and other tools."""
    from raykorn.protocol.jobfile import json_schema

    print_json(json_schema())


def describe_job(
    command: list[str] | None, file: Path | None, flags: Mapping[str, FlagValue]
) -> Json:
    """The job that the command line describes, with a job file's keys."""
    options = given_options(flags)
    if command:
        options["command"] = command
    if file:
        from raykorn.protocol.jobfile import read_job_file

        return read_job_file(file, options)
    if not command:
        raise BadInput("no command; write it after --, as in: raykorn submit -- python train.py")
    return options


def prepare_job(api: Api, job: Json) -> Json:
    """Warn of the usual slips, and upload the job's folder."""
    _print_hints(api, job)
    return api.with_folders(job)


def submit_job(api: Api, job: Json, extras: Json) -> Receipt:
    """`extras` are further fields of the API's body."""
    with _errors_in_terms_of_flags(job):
        environment = upload_environment(api, job)
        receipt = api.submit(job, current_folder(), environment=environment, **extras)
    for warning in receipt["warnings"]:
        warn(warning)
    return receipt


def print_dry_run(api: Api, job: Json, as_json: bool) -> None:
    _print_hints(api, job)
    with _errors_in_terms_of_flags(job):
        reply = api.dry_run(job)
    result = msgspec.convert(reply, DryRun)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(reply)
    else:
        print(f"It would go to {plain(result.queue)}. {render.estimate(result.estimate)}")


def _print_hints(api: Api, job: Json) -> None:
    for hint in (*hints(api, job), *bare_time_limit(job)):
        warn(hint)


@contextmanager
def _errors_in_terms_of_flags(job: Json) -> Iterator[None]:
    try:
        json.dumps(job, ensure_ascii=False).encode()  # fails for bytes that were not UTF-8
        yield
    except UnicodeError:
        raise BadInput("an argument or a variable is not UTF-8 text") from None
    except BadInput as error:
        raise BadInput(in_terms_of_flags(str(error))) from None
