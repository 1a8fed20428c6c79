"""`submit`, `run` and `schema`."""

import json
import os
import signal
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
from raykorn.cluster.cli.logs import LogPrinter
from raykorn.cluster.cli.output import AsJson, note, plain, print_json, warn
from raykorn.cluster.client.api import MAX_WAIT, Api, Json, Receipt, current_folder
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable
from raykorn.protocol.jobs import SUCCEEDED
from raykorn.protocol.options import COMMAND
from raykorn.protocol.views import DryRun, TaskView

# The status of `run` when Raykorn itself fails, as in `docker run`. Our usual statuses could be
# mistaken for the task's own.
RUN_FAILED = 125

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
    job = _describe_job(command, file, flags)
    api = Api.find()
    if dry_run:
        _print_dry_run(api, job, as_json)
        return
    receipt = _submit_job(api, api.with_folders(job))
    if as_json:
        print_json(receipt)
    else:
        print(receipt["id"])


@with_job_flags
def run(
    command: CommandArgument = None,
    file: FileFlag = None,
    *,
    dry_run: DryRunFlag = False,
    as_json: AsJson = False,
    **flags: FlagValue,
) -> None:
    """Queue a job and stream its output. Exits with its status; Ctrl-C cancels it."""
    try:
        job = _describe_job(command, file, flags)
        api = Api.find()
        if dry_run:
            _print_dry_run(api, job, as_json)
            return
        status = _run_job(api, api.with_folders(job), as_json)
    except RaykornError as error:
        error.exit_status = RUN_FAILED
        raise
    raise typer.Exit(status)


def schema() -> None:
    """Print the JSON Schema of job files, for editors and other tools."""
    from raykorn.protocol.jobfile import json_schema

    print_json(json_schema())


def _describe_job(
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


def _submit_job(api: Api, job: Json) -> Receipt:
    with _errors_in_terms_of_flags(job):
        receipt = api.submit(job, current_folder())
    for warning in receipt["warnings"]:
        warn(warning)
    return receipt


def _print_dry_run(api: Api, job: Json, as_json: bool) -> None:
    with _errors_in_terms_of_flags(job):
        reply = api.dry_run(job)
    result = msgspec.convert(reply, DryRun)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(reply)
    else:
        print(f"It would go to {plain(result.queue)}. {render.estimate(result.estimate)}")


@contextmanager
def _errors_in_terms_of_flags(job: Json) -> Iterator[None]:
    try:
        json.dumps(job, ensure_ascii=False).encode()  # fails for bytes that were not UTF-8
        yield
    except UnicodeError:
        raise BadInput("an argument or a variable is not UTF-8 text") from None
    except BadInput as error:
        raise BadInput(in_terms_of_flags(str(error))) from None


def _run_job(api: Api, job: Json, as_json: bool) -> int:
    """Submit the job and follow it to its end. Returns the status to exit with."""
    interrupts = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # it is ignored under nohup
        interrupts.add(signal.SIGHUP)
    # Block these signals until the job's id is known, as the job could not be cancelled before.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
    for number in interrupts:
        signal.signal(number, _raise_keyboard_interrupt)
    id = _submit_job(api, job)["id"]
    printer = LogPrinter(api, id)

    def follow_to_end() -> None:
        if as_json:
            _wait_for_end(api, id)
        else:
            printer.follow()

    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        follow_to_end()
    except OSError as error:  # our output is closed or full, so nobody would see the job's
        api.cancel(id)
        if isinstance(error, BrokenPipeError):
            os._exit(128 + signal.SIGPIPE)
        raise RaykornError(
            f"cannot write the output, so {id} is cancelled: {error.strerror}"
        ) from None
    except Unavailable as error:
        raise Unavailable(f"{error}; {id} goes on, and `raykorn logs -f {id}` follows it") from None
    except KeyboardInterrupt as interrupt:
        api.cancel(id)
        note(f"cancelling {id}; interrupt again to exit without waiting")
        follow_to_end()
        return 128 + int(interrupt.args[0])
    if as_json:
        print_json(api.paged_job(id))
    return _exit_status(api.paged_job(id))


def _raise_keyboard_interrupt(signal_number: int, _frame: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _wait_for_end(api: Api, id: str) -> None:
    while api.job_view(id, limit=0, wait=MAX_WAIT).finished is None:
        pass


def _exit_status(job: Json) -> int:
    """Zero, or the exit code of the first task that ended the way the job did."""
    if job["state"] == SUCCEEDED:
        return 0
    note(f"{job['id']} {job['state']}: {job['reason']}")
    for task in (msgspec.convert(task, TaskView) for task in job["tasks"]):
        if task.state == job["state"] and task.exit_code:
            return task.exit_code
    return RUN_FAILED
