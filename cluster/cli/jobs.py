"""Commands that look at jobs, wait for them and cancel them."""

import os
import time
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.logs import Printer
from raykorn.cluster.cli.output import AsJson, note, print_json
from raykorn.cluster.cli.waterfall import waterfalls
from raykorn.cluster.client.api import Api, Json, is_task
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import FINAL, SUCCEEDED
from raykorn.protocol.messages import ACTORS
from raykorn.protocol.units import parse_duration

TIMED_OUT = 124

Id = Annotated[str, typer.Argument(metavar="ID", help="A job, such as job-7, or a task: job-7.0.")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Jobs or tasks.")]


def jobs(
    finished: Annotated[bool, typer.Option("--all", "-a", help="Finished jobs too.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the unfinished jobs, with what each waits for."""
    listed = list(Api.find().jobs(finished, with_tasks=as_json))
    if as_json:
        print_json(listed)
    elif listed:
        typer.echo(render.jobs(listed))
    else:
        note("no jobs" if finished else "no unfinished jobs; --all lists the finished ones")


def job(id: Id, as_json: AsJson = False) -> None:
    """Show a job and its tasks."""
    id = (api := Api.find()).resolve(id)
    if as_json:
        print_json(api.whole_job(id))
        return
    typer.echo(render.job(shown := api.job(id)))
    if not is_task(id) and (more := shown["count"] - len(shown["tasks"])):
        note(f"and {more:,} more tasks; --json lists all")


def why(id: Id, as_json: AsJson = False) -> None:
    """Show everything that keeps a job waiting, with amounts and holders."""
    api = Api.find()
    answer = api.call("GET", f"/jobs/{api.resolve(id)}/why")
    print_json(answer) if as_json else typer.echo(render.why(answer))


def logs(
    id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    attempt: Annotated[
        int | None, typer.Option(min=1, help="An earlier attempt, rather than the latest.")
    ] = None,
) -> None:
    """Print what a job's tasks wrote: their output on stdout, their errors on stderr."""
    printer = Printer(api := Api.find(), api.resolve(id), attempt)
    printer.follow() if follow else printer.print_once()


def wait(
    ids: Ids,
    timeout: Annotated[
        str | None, typer.Option(metavar="SECONDS", help="Give up after 90, 5m... and exit 124.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Wait for jobs to end. Exits 0 only if all succeeded."""
    try:
        deadline = time.monotonic() + (float("inf") if timeout is None else parse_duration(timeout))
    except BadInput as error:
        raise BadInput(f"--timeout: {error}") from None
    api = Api.find()

    def look(id: str, timeout: float = 0) -> Json:
        job = api.job(id, limit=0, wait=round(min(max(timeout, 0), 30), 3))
        return job["tasks"][0] if is_task(id) else job

    seen = {
        id: look(id) for id in map(api.resolve, ids)
    }  # a mistyped id is reported before any waiting
    for id in seen:
        while seen[id]["state"] not in FINAL:
            seen[id] = look(id, left := deadline - time.monotonic())
            if left <= 0:
                break
    if as_json:
        print_json([api.whole_job(id) for id in seen])
    for one in seen.values():
        if one["state"] != SUCCEEDED:
            state = one["state"] if one["state"] in FINAL else f"is still {one['state']}"
            note(f"{one['id']} {state}: {one['reason']}".removesuffix(": "))
    states = {one["state"] for one in seen.values()}
    raise typer.Exit(TIMED_OUT if states - set(FINAL) else 0 if states == {SUCCEEDED} else 1)


def cancel(ids: Ids, as_json: AsJson = False) -> None:
    """Cancel jobs or tasks: SIGTERM now, and SIGKILL after their grace."""
    api = Api.find()
    for id in (ids := list(map(api.resolve, ids))):  # a mistyped id cancels nothing
        api.job(id, limit=0)
    results = [{"id": id, "cancelled": api.cancel(id)} for id in ids]
    if as_json:
        print_json(results)
    for result in results:
        if not result["cancelled"]:
            note(f"{result['id']} had already ended")


def trace(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="A task, a job, or an actor such as shim.")
    ],
    as_json: AsJson = False,
) -> None:
    """Show a task's path through the four actors, or an actor's latest starts and stops."""
    state, jaeger = StateDir(), None
    serving = os.environ.get("RAYKORN_URL") or (state.is_locked() and state.api_url.exists())
    if id in ACTORS and not serving and state.journal.exists():  # as after an `up` that failed
        from raykorn.cluster.launch.actor_traces import left_in

        spans = msgspec.to_builtins(left_in(state, id))
    else:
        api = Api.find()
        spans = api.call(
            "GET", f"/actors/{id}/trace" if id in ACTORS else f"/jobs/{api.resolve(id)}/trace"
        )
        jaeger = api.call("GET", "/status")["jaeger_url"]
    if as_json:
        print_json(spans)
    elif spans:
        typer.echo(waterfalls(spans, jaeger))
    if not spans:
        note(f"{id} has no spans: it has not begun, was not sampled, or is older than the store")
