"""`run` and `exec`, which stay with a process until it ends and exit with its status."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import terminal
from raykorn.cluster.cli.job_flags import FlagValue, with_job_flags
from raykorn.cluster.cli.jobs import Id
from raykorn.cluster.cli.logs import LogPrinter, say_outage
from raykorn.cluster.cli.output import AsJson, note, print_json, warn
from raykorn.cluster.cli.submit import (
    CommandArgument,
    DryRunFlag,
    FileFlag,
    describe_job,
    prepare_job,
    print_dry_run,
    submit_job,
)
from raykorn.cluster.client.api import MAX_WAIT, Api, Json, is_on
from raykorn.cluster.client.input import Input
from raykorn.cluster.client.outage import despite_outage
from raykorn.cluster.client.session import (
    PipedInput,
    Session,
    kept_alive,
    wait_for_first_task,
    window_json,
)
from raykorn.protocol.errors import BadInput, RaykornError, SessionLost, Unavailable
from raykorn.protocol.jobs import SUCCEEDED
from raykorn.protocol.views import JobView, TaskView

# The status of these commands when Raykorn itself fails, as in `docker run`. Our usual statuses
# could be mistaken for the process's own.
RUN_FAILED = 125


@with_job_flags
def run(
    command: CommandArgument = None,
    file: FileFlag = None,
    *,
    dry_run: DryRunFlag = False,
    as_json: AsJson = False,
    **flags: FlagValue,
) -> None:
    """Queue a job, and stream its input and output. Exits with its status; Ctrl-C cancels it."""
    with _failing_with_our_own_status():
        job = describe_job(command, file, flags)
        api = Api.find()
        if dry_run:
            print_dry_run(api, job, as_json)
            return
        if as_json and is_on(job.get("pty")):
            raise BadInput("choose one of --pty and --json")
        status = _Run(api, job, as_json).submit_and_follow()
    raise typer.Exit(status)


def exec_(
    id: Id,
    command: CommandArgument = None,
    pty: Annotated[bool, typer.Option("--pty", help="Give it a terminal.")] = False,
) -> None:
    """Run a command beside a running task: on its node, with its environment and GPUs."""
    with _failing_with_our_own_status():
        if not command:
            raise BadInput("no command; write it after --, as in: raykorn exec job-7 -- nvidia-smi")
        try:
            "".join(command).encode()
        except UnicodeError:
            raise BadInput("an argument is not UTF-8 text") from None
        api = Api.find()
        window, term = (terminal.window(), os.environ.get("TERM", "")) if pty else (None, "")
        session = Session.start_exec(api, api.resolve(id), command, window, term)
        _handle_interrupts()
        try:
            with kept_alive(api, session.path):
                status = terminal.connect(session, pty=pty)
        except KeyboardInterrupt as interrupt:
            session.close()
            status = 128 + int(interrupt.args[0])
        except BrokenPipeError:
            session.close()
            os._exit(128 + signal.SIGPIPE)
    raise typer.Exit(status)


class _Run:
    """One job, from its submission to its end."""

    _id: str  # set by the submission
    _printer: LogPrinter

    def __init__(self, api: Api, job: Json, as_json: bool) -> None:
        self._api = api
        self._job = job
        self._as_json = as_json
        self._has_pty = is_on(job.get("pty"))
        self._terminal: Session | None = None  # once the task has started
        # A scheduler that has no defaults is of a release that takes no input.
        input = None if self._has_pty else Input.if_piped(terminal.STDIN)
        self._piped = PipedInput(api, input) if input and api.defaults() else None

    def submit_and_follow(self) -> int:
        """Returns the status to exit with."""
        api, job = self._api, self._job
        extras: Json = {"input": True} if self._piped else {}
        if self._has_pty:
            extras["window"] = window_json(terminal.window())
            if term := os.environ.get("TERM"):
                job = job | {"env": {"TERM": term} | (job.get("env") or {})}
        job = prepare_job(api, job)
        # Block these signals until the job's id is known, as the job could not be cancelled before.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _handle_interrupts())
        id = self._id = submit_job(api, job, extras)["id"]
        self._printer = LogPrinter(api, id, on_poll=self._on_poll)
        is_interactive = self._has_pty or self._piped is not None
        with kept_alive(api, f"/jobs/{id}") if is_interactive else nullcontext():
            try:
                signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
                self._follow()
            except OSError as error:  # our output is closed or full, so nobody would see the job's
                self._cancel()
                if isinstance(error, BrokenPipeError):
                    os._exit(128 + signal.SIGPIPE)
                cause = f"cannot write the output, so {id} is cancelled: {error.strerror}"
                raise RaykornError(cause) from None
            except Unavailable as error:
                goes_on = f"goes on, and `raykorn logs -f {id}` follows it"
                fate = "will be cancelled" if is_interactive else goes_on
                raise Unavailable(f"{error}; {id} {fate}") from None
            except KeyboardInterrupt as interrupt:
                self._cancel()
                note(f"cancelling {id}; interrupt again to exit without waiting")
                finish = self._wait_for_end if self._has_pty else self._follow
                finish()
                return 128 + int(interrupt.args[0])
        if self._piped:
            self._piped.finish()
        if self._as_json:
            print_json(api.paged_job(id))
        return _exit_status(api.paged_job(id))

    def _follow(self) -> None:
        if self._has_pty:
            self._terminal = wait_for_first_task(self._api, self._id, self._printer.on_poll)
            if self._terminal:
                with suppress(SessionLost):  # the job's own end says why
                    terminal.connect(self._terminal, pty=True)
            for warning in self._wait_for_end().warnings:
                warn(warning)
        elif self._as_json:
            self._wait_for_end()
        else:
            self._printer.follow()

    def _on_poll(self, job: JobView) -> None:
        if self._piped:
            self._piped.on_poll(job)

    def _wait_for_end(self) -> JobView:
        wait = 0.2 if self._piped else MAX_WAIT  # each new attempt must get the input soon
        poll = partial(self._api.job_view, self._id, limit=1, wait=wait)
        while (job := despite_outage(self._api, poll, say_outage)).finished is None:
            self._on_poll(job)
        return job

    def _cancel(self) -> None:
        self._api.find_again()
        self._api.cancel(self._id)
        if self._terminal:
            self._terminal.close()  # a shell ignores SIGTERM, and ends on a hang-up


@contextmanager
def _failing_with_our_own_status() -> Iterator[None]:
    try:
        yield
    except RaykornError as error:
        error.exit_status = RUN_FAILED
        raise


def _handle_interrupts() -> set[signal.Signals]:
    """Make the signals that end a command raise KeyboardInterrupt. Returns them."""
    interrupts = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # it is ignored under nohup
        interrupts.add(signal.SIGHUP)
    for number in interrupts:
        signal.signal(number, _raise_keyboard_interrupt)
    return interrupts


def _raise_keyboard_interrupt(signal_number: int, _frame: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _exit_status(job: Json) -> int:
    """Zero, or the exit code of the first task that ended the way the job did."""
    if job["state"] == SUCCEEDED:
        return 0
    note(f"{job['id']} {job['state']}: {job['reason']}")
    for task in (msgspec.convert(task, TaskView) for task in job["tasks"]):
        if task.state == job["state"] and task.exit_code:
            return task.exit_code
    return RUN_FAILED
