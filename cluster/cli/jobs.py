"""Commands that inspect jobs, and wait for them."""

import os
import time
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import filters, render
from raykorn.cluster.cli.logs import LogPrinter
from raykorn.cluster.cli.output import AsJson, note, print_json
from raykorn.cluster.cli.waterfall import waterfalls
from raykorn.cluster.client.api import Api, bounded_wait, is_task
from raykorn.cluster.client.controls import job_filters
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import FINAL, SUCCEEDED
from raykorn.protocol.messages import ACTORS
from raykorn.protocol.units import parse_duration
from raykorn.protocol.views import JobView, StatusView, TaskView, WhyView
from raykorn.tracing.spans import Span

TIMED_OUT = 124  # the exit status that timeout(1) uses

Id = Annotated[str, typer.Argument(metavar="ID", help="A job, such as job-7, or a task: job-7.0.")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="Jobs or tasks.")]


def jobs(
    finished: Annotated[bool, typer.Option("--all", "-a", help="Finished jobs too.")] = False,
    mine: filters.Mine = False,
    user: filters.User = None,
    queue: filters.Queue = None,
    state: filters.State = None,
    name: filters.Name = None,
    node: filters.Node = None,
    as_json: AsJson = False,
) -> None:
    """List the unfinished jobs, with what each waits for."""
    api = Api.find()
    given = job_filters(api, mine, user=user, queue=queue, state=state, name=name, node=node)
    listed = api.encoded_jobs(finished, as_json, **given)
    if as_json:
        print_json(listed)
    elif views := [msgspec.json.decode(job, type=JobView) for job in listed]:
        typer.echo(render.jobs(views))
    else:
        filters.explain_no_match(api, given)
        what = "job matches" if given else "jobs"
        is_all = finished or state
        note(f"no {what}" if is_all else f"no unfinished {what}; --all lists the finished ones")


def job(id: Id, as_json: AsJson = False) -> None:
    """Show a job, its tasks and its history."""
    api = Api.find()
    id = api.resolve(id)
    if as_json:
        print_json(api.paged_job(id))
        return
    view = msgspec.convert(api.job(id, history=True), JobView)
    typer.echo(render.job(view))
    not_shown = view.count - len(view.tasks)
    if not_shown and not is_task(id):
        note(f"and {not_shown:,} more tasks; --json lists all")


def why(id: Id, as_json: AsJson = False) -> None:
    """Show everything that keeps a job waiting, with amounts and holders."""
    api = Api.find()
    answer = api.call("GET", f"/jobs/{api.resolve(id)}/why")
    if as_json:
        print_json(answer)
    else:
        typer.echo(render.why(msgspec.convert(answer, WhyView)))


def logs(
    id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Follow until it ends.")] = False,
    attempt: Annotated[
        int | None, typer.Option(min=1, help="An earlier attempt, rather than the latest.")
    ] = None,
) -> None:
    """Print what a job's tasks wrote: their output on stdout, their errors on stderr."""
    api = Api.find()
    printer = LogPrinter(api, api.resolve(id), attempt)
    if follow:
        printer.follow()
    else:
        printer.print_once()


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

    def poll(id: str, seconds_left: float = 0) -> JobView | TaskView:
        job = api.job_view(id, limit=0, wait=bounded_wait(seconds_left))
        return job.tasks[0] if is_task(id) else job

    # Fetch them all first, so that a mistyped id is reported before any waiting.
    awaited = {id: poll(id) for id in map(api.resolve, ids)}
    for id in awaited:
        while awaited[id].state not in FINAL:
            seconds_left = deadline - time.monotonic()
            awaited[id] = poll(id, seconds_left)
            if seconds_left <= 0:
                break
    if as_json:
        print_json(map(api.paged_job, awaited))
    unsuccessful = [view for view in awaited.values() if view.state != SUCCEEDED]
    for view in unsuccessful:
        state = view.state if view.state in FINAL else f"is still {view.state}"
        note(f"{view.id} {state}: {view.reason}".removesuffix(": "))
    if any(view.state not in FINAL for view in unsuccessful):
        raise typer.Exit(TIMED_OUT)
    raise typer.Exit(1 if unsuccessful else 0)


def trace(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="A task, a job, or an actor such as shim.")
    ],
    own: Annotated[
        bool, typer.Option("--own", help="The job's own trace, with a span for each task.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a task's path through the four actors, or an actor's latest starts and stops."""
    state, jaeger_url = StateDir(), None
    serving = os.environ.get("RAYKORN_URL") or (state.is_locked() and state.api_url.exists())
    if id in ACTORS and not serving and (state.journal.exists() or state.journal_pointer.exists()):
        # With no API, as after an `up` that failed, the state folder still has the actor's spans.
        from raykorn.cluster.launch.actor_traces import left_in

        spans = msgspec.to_builtins(left_in(state, id))
    else:
        api = Api.find()
        subject = f"/actors/{id}" if id in ACTORS else f"/jobs/{api.resolve(id)}"
        spans = api.call("GET", f"{subject}/trace{'?own=true' if own else ''}")
        jaeger_url = msgspec.convert(api.status(), StatusView).jaeger_url
    if as_json:
        print_json(spans)
    elif spans:
        typer.echo(waterfalls(msgspec.convert(spans, list[Span]), jaeger_url))
    if not spans:
        note(f"{id} has no spans: it has not begun, was not sampled, or is older than the store")
