"""`submit` and `run`."""

import json
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.logs import Printer
from raykorn.cluster.cli.output import AsJson, note, plain, print_json, warn
from raykorn.cluster.client.api import Api, Json, here
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable, quote

OUR_FAILURE = 125


def _option(help: str, metavar: str | None = None, *names: str, panel: str = "Job") -> Any:
    return typer.Option(
        *names, help=help, metavar=metavar, show_default=False, rich_help_panel=panel
    )


def _resource(help: str, metavar: str, *names: str) -> Any:
    return _option(help, metavar, *names, panel="Resources of each task")


Text = str | None
Texts = list[str] | None


def submit_or_run(
    context: typer.Context,
    command: Annotated[
        Texts,
        typer.Argument(
            metavar="-- COMMAND...",
            help="A program and its arguments; no shell is involved.",
            show_default=False,
        ),
    ] = None,
    file: Annotated[
        Path | None, _option("A job file. Options override it.", "FILE", "--file", "-f")
    ] = None,
    name: Annotated[Text, _option("A name to show in lists.", "NAME")] = None,
    queue: Annotated[
        Text, _option("Such as root.ml. Placement rules have the last word.", "QUEUE")
    ] = None,
    count: Annotated[Text, _option("How many tasks run the command (1).", "N")] = None,
    gang: Annotated[
        bool, _option("Start all the tasks together, or none.", None, "--gang")
    ] = False,
    same: Annotated[Text, _option("A gang's nodes have one value of this label.", "LABEL")] = None,
    prefer_same: Annotated[Text, _option("Likewise, but only if there is room.", "LABEL")] = None,
    priority: Annotated[Text, _option("Higher goes first (0).", "N")] = None,
    after: Annotated[Texts, _option("Wait until this job has succeeded.", "JOB")] = None,
    retries: Annotated[Text, _option("How often a failed task runs again (0).", "N")] = None,
    time_limit: Annotated[Text, _option("Stop an attempt after 90s, 1h30m...", "TIME")] = None,
    grace: Annotated[Text, _option("From SIGTERM to SIGKILL (30s).", "TIME")] = None,
    env: Annotated[Texts, _option("Set a variable; K alone passes on yours.", "K=V")] = None,
    cwd: Annotated[Text, _option("A folder on the node (this one, if it is there).", "DIR")] = None,
    working_dir: Annotated[
        Text, _option("Upload this folder, and run in a copy of it.", "DIR")
    ] = None,
    ray: Annotated[
        bool, _option("A Ray program: keep its tasks and actors to its grant.", None, "--ray")
    ] = False,
    bundles: Annotated[
        Text, _option("A Ray program gets N times the resources, on any nodes (1).", "N")
    ] = None,
    tag: Annotated[Texts, _option("For the tag placement rule.", "K=V")] = None,
    cpu: Annotated[Text, _resource("2, 0.5 or 500m (1).", "N")] = None,
    memory: Annotated[
        Text, _resource("4G, 4GB or 4GiB. A task that uses more is ended.", "SIZE")
    ] = None,
    gpu: Annotated[Text, _resource("Whole GPUs, or a fraction of one.", "N")] = None,
    resource: Annotated[
        Texts, _resource("Any other resource that nodes declare.", "NAME=N")
    ] = None,
    selector: Annotated[Texts, _resource("Only nodes with this label.", "K=V")] = None,
    dry_run: Annotated[
        bool, _option("Only say where it would go, and when it would start.", None, "--dry-run")
    ] = False,
    as_json: AsJson = False,
) -> None:
    passed = [
        pair if "=" in pair or pair not in os.environ else f"{pair}={os.environ[pair]}"
        for pair in env or ()
    ]
    given: Json = {
        "command": command, "name": name, "queue": queue, "count": count, "gang": gang,
        "priority": priority, "after": after, "retries": retries, "time_limit": time_limit,
        "grace": grace, "cpu": cpu, "memory": memory, "gpu": gpu,
        "same": same, "prefer_same": prefer_same, "cwd": cwd,
        "working_dir": working_dir, "ray": ray, "bundles": bundles,
    }  # fmt: skip
    running = context.info_name == "run"
    try:
        given |= {
            "env": _pairs("--env", passed),
            "tags": _pairs("--tag", tag),
            "resources": _pairs("--resource", resource),
            "selector": _pairs("--selector", selector),
        }
        job = _describe(file, {key: value for key, value in given.items() if value or value == ""})
        api = Api.find()
        if dry_run:
            with _in_options_terms(job):
                answer = api.call("POST", "/dry-runs", {"job": job})
            for warning in answer["warnings"]:
                warn(warning)
            text = f"It would go to {plain(answer['queue'])}. {render.estimate(answer['estimate'])}"
            print_json(answer) if as_json else print(text)
            return
        job = api.with_folders(job)
        if running:
            raise typer.Exit(_run(api, job, as_json))
        receipt = _submit(api, job)
    except RaykornError as error:
        if running:  # any other status could be the task's own
            error.exit_status = OUR_FAILURE
        raise
    print_json(receipt) if as_json else print(receipt["id"])


def _pairs(option: str, pairs: Texts) -> dict[str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise BadInput(f"{option}: {quote(pair)} is not NAME=VALUE")
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs or ())}


def _describe(file: Path | None, options: Json) -> Json:
    if file:
        from raykorn.protocol.jobfile import read_job_file

        return read_job_file(file, options)
    if "command" not in options:
        raise BadInput("no command; write it after --, as in: raykorn submit -- python train.py")
    return options


def _submit(api: Api, job: Json) -> Json:
    with _in_options_terms(job):
        receipt = api.submit(job, here())
    for warning in receipt["warnings"]:
        warn(warning)
    return receipt


@contextmanager
def _in_options_terms(job: Json) -> Iterator[None]:
    try:
        json.dumps(job, ensure_ascii=False).encode()
        yield
    except UnicodeError:
        raise BadInput("an argument or a variable is not UTF-8 text") from None
    except BadInput as error:
        raise BadInput(
            re.sub(r"(?m)^job\.(\w+)\S*:", _as_option, str(error).removeprefix("job: "))
        ) from None


def _as_option(field: re.Match[str]) -> str:
    name = {"resources": "resource", "tags": "tag"}.get(field[1], field[1])
    return "command:" if name == "command" else f"--{name.replace('_', '-')}:"


def _run(api: Api, job: Json, as_json: bool) -> int:
    # Held back while there is a job but no id to cancel it by.
    interrupts = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        interrupts.add(signal.SIGHUP)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)
    for number in interrupts:
        signal.signal(number, _interrupt)
    id = _submit(api, job)["id"]
    printer = Printer(api, id)
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _await(api, id) if as_json else printer.follow()
    except OSError as error:  # nobody can read its output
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
        note(f"cancelling {id}; interrupt again to leave without waiting")
        _await(api, id) if as_json else printer.follow()
        return 128 + int(interrupt.args[0])
    ended = api.whole_job(id)
    if as_json:
        print_json(ended)
    return _exit_status(ended)


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _await(api: Api, id: str) -> None:
    while api.job(id, limit=0, wait=30)["finished"] is None:
        pass


def _exit_status(job: Json) -> int:
    if job["state"] == "succeeded":
        return 0
    note(f"{job['id']} {job['state']}: {job['reason']}")
    culprits = (task for task in job["tasks"] if task["state"] == job["state"])
    return next((task["exit_code"] for task in culprits if task["exit_code"]), OUR_FAILURE)


def schema() -> None:
    """Print the JSON Schema of job files, for editors and other tools."""
    from raykorn.protocol.jobfile import json_schema

    print_json(json_schema())
