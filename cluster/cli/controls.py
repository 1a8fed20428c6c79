"""Commands that change jobs: `cancel`, `hold`, `release`, `requeue`, `update` and `rerun`."""

import sys
from collections.abc import Callable
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import filters, render
from raykorn.cluster.cli.job_flags import flag_of
from raykorn.cluster.cli.output import AsJson, note, plain, print_json, warn
from raykorn.cluster.client import controls
from raykorn.cluster.client.api import Api
from raykorn.cluster.client.hints import bare_time_limit
from raykorn.protocol.controls import Action
from raykorn.protocol.errors import BadInput, Forbidden
from raykorn.protocol.jobs import FINAL, RUNNING
from raykorn.protocol.views import ControlView, JobView

JOBS_SHOWN = 20  # before asking for a confirmation

JobId = Annotated[str, typer.Argument(metavar="ID", help="A job, such as job-7.")]

# What is said of a job that an action left as it was.
_UNCHANGED = {
    "cancel": "had already ended",
    "hold": "was held already, or has ended",
    "release": "was not held",
    "requeue": "had nothing running",
}
_DONE = {"cancel": "cancelled", "hold": "held", "release": "released", "requeue": "requeued"}


def _command(action: Action, ids_help: str, help: str) -> Callable[..., None]:
    """The four differ only in their names and their help."""

    def command(
        ids: Annotated[
            list[str] | None, typer.Argument(metavar="ID...", help=ids_help, show_default=False)
        ] = None,
        mine: filters.Mine = False,
        user: filters.User = None,
        queue: filters.Queue = None,
        state: filters.State = None,
        name: filters.Name = None,
        node: filters.Node = None,
        yes: filters.Yes = False,
        as_json: AsJson = False,
    ) -> None:
        given = {"user": user, "queue": queue, "state": state, "name": name, "node": node}
        if bool(ids) == (mine or any(value is not None for value in given.values())):
            raise BadInput(f"{action} takes either ids, or filters such as --mine")
        api = Api.find()
        if ids:
            results = _by_id(api, action, ids)
        else:
            results = _by_filter(api, action, controls.job_filters(api, mine, **given), yes)
        if as_json:
            key = "cancelled" if action == "cancel" else "changed"
            print_json([{"id": result.id, key: result.changed} for result in results])
        if errors := [result.error for result in results if result.error]:
            raise BadInput("\n".join(errors))

    command.__name__, command.__doc__ = action, help
    return command


cancel = _command(
    "cancel", "Jobs or tasks.", "Cancel jobs or tasks: SIGTERM now, and SIGKILL after their grace."
)
hold = _command("hold", "Jobs.", "Start no more of these jobs' tasks. Those that run go on.")
release = _command("release", "Jobs.", "Let held jobs start again.")
requeue = _command(
    "requeue", "Jobs or tasks.", "Stop running tasks with their grace, to wait again with no retry."
)


def _by_id(api: Api, action: Action, names: list[str]) -> list[ControlView]:
    ids = [api.resolve(name) for name in names]
    for id in ids:  # check them all first, so that one mistyped id changes nothing
        api.job(id, limit=0)
    results = []
    for id in ids:
        try:
            results.append(ControlView(id, changed := controls.control(api, action, id)))
        except BadInput as error:
            results.append(ControlView(id, False, str(error)))
            continue
        if not changed:
            note(f"{id} {_UNCHANGED[action]}")
    return results


def _by_filter(api: Api, action: Action, given: dict[str, str], yes: bool) -> list[ControlView]:
    matching = msgspec.convert(list(api.jobs(False, False, **given)), list[JobView])
    if not matching:
        filters.explain_no_match(api, given)
    user = api.call("GET", "/whoami")["user"]
    matching = [job for job in matching if _is_affected(action, job, user)]
    own = [job for job in matching if job.command]  # others' jobs are listed without theirs
    if others := len(matching) - len(own):
        if not own:
            raise Forbidden(
                f"{_count(others)} of other users matched, and none that you may change"
            )
        note(f"leaving out {_count(others)} of other users")
    if not own:
        note(f"there is no job to {action}")
        return []
    if not yes:
        _confirm(action, own)
    # Those that wait go first, so that they do not start in the place of the others.
    ids = [job.id for job in sorted(own, key=lambda job: job.state == RUNNING)]
    results = list(controls.control_many(api, action, ids, given.get("node", "")))
    note(f"{_DONE[action]} {_count(sum(result.changed for result in results))}")
    return results


def _is_affected(action: Action, job: JobView, user: str) -> bool:
    if action == "hold" and job.held_by:
        return job.held_by == job.user != user  # an admin's hold replaces the owner's
    if action == "release":
        return bool(job.held_by)
    return job.state == RUNNING if action == "requeue" else job.state not in FINAL


def _confirm(action: Action, jobs: list[JobView]) -> None:
    typer.echo(render.jobs(jobs[:JOBS_SHOWN]), err=True)
    if len(jobs) > JOBS_SHOWN:
        note(f"and {len(jobs) - JOBS_SHOWN:,} more")
    typer.echo(f"{action.capitalize()} {_count(len(jobs))}? [y/N] ", nl=False, err=True)
    if not (answer := sys.stdin.readline() if sys.stdin else ""):
        typer.echo(err=True)
        raise BadInput("there was no answer, so nothing has changed; --yes acts without asking")
    if answer.strip().lower() not in ("y", "yes"):
        note("nothing has changed")
        raise typer.Exit(1)


def _count(jobs: int) -> str:
    return "1 job" if jobs == 1 else f"{jobs:,} jobs"


def update(
    id: JobId,
    priority: Annotated[str | None, typer.Option(metavar="N", help="Higher goes first.")] = None,
    time_limit: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="For running tasks too, counted from their starts."),
    ] = None,
    queue: Annotated[
        str | None, typer.Option("--queue", metavar="QUEUE", help="Only if nothing of it runs.")
    ] = None,
    max_running: Annotated[
        str | None, typer.Option(metavar="N", help="How many tasks at once; 0 for any number.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Change a job in place."""
    values = {
        "priority": priority,
        "time_limit": time_limit,
        "queue": queue,
        "max_running": max_running,
    }
    if all(value is None for value in values.values()):
        raise BadInput(f"give at least one of {', '.join(map(flag_of, values))}")
    for hint in bare_time_limit(values):
        warn(hint)
    api = Api.find()
    try:
        changes = controls.update(api, id := api.resolve(id), **values)
    except BadInput as error:
        field, colon, cause = str(error).partition(": ")
        raise BadInput(f"{flag_of(field) if field in values else field}{colon}{cause}") from None
    if as_json:
        print_json({"id": id, "changes": changes})
    else:
        print(plain(f"{id}: {', '.join(changes)}") if changes else "Nothing changed.")


def rerun(
    id: JobId,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only the tasks that did not succeed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Submit a job again, and print the new id."""
    api = Api.find()
    receipt = controls.rerun(api, api.resolve(id), failed)
    for warning in receipt["warnings"]:
        warn(warning)
    if as_json:
        print_json(receipt)
    else:
        print(receipt["id"])
