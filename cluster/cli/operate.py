"""Commands that start, stop and inspect the cluster."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.output import AsJson, note, plain, print_json, progress, warn
from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput

NodeNames = Annotated[list[str], typer.Argument(metavar="NODE...")]


def up(
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="A ray-config.yaml."),
    ] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay until Ctrl-C or SIGTERM, then stop.")
    ] = False,
    jaeger: Annotated[
        bool,
        typer.Option("--jaeger", help="Also start the Jaeger on PATH, and send it the traces."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start the scheduler. With no file: this machine as one node, with open queues."""
    from raykorn.cluster.launch import control

    with ExitStack() as starting:

        def ready(status: Json) -> None:
            starting.close()
            if as_json:
                print_json(status)
            else:
                print(f"Raykorn is up at {status['api_url']}; `raykorn console` opens it")
                if status["jaeger_url"]:
                    print(f"Its traces go to Jaeger at {status['jaeger_url']}")
            typer.echo(nl=False)  # flushes

        control.up(
            StateDir(), config, foreground, starting.enter_context(progress()), warn, ready, jaeger
        )


def down(
    drain: Annotated[bool, typer.Option("--drain", help="Let running tasks finish first.")] = False,
    keep_tasks: Annotated[
        bool, typer.Option("--keep-tasks", help="Stop only the scheduler; `up` adopts the tasks.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Stop the scheduler and its tasks. Unfinished jobs wait again after the next `up`."""
    from raykorn.cluster.launch.control import Mode, down, has_remains

    if drain and keep_tasks:
        raise BadInput("choose one of --drain and --keep-tasks")
    mode = Mode.DRAIN if drain else Mode.KEEP_TASKS if keep_tasks else Mode.STOP
    state, url = StateDir(), os.environ.get("RAYKORN_URL", "").rstrip("/")
    own_url = state.api_url.read_text() if state.api_url.exists() else ""
    if url and url != own_url and (own_url or not has_remains(state)):
        raise BadInput(
            f"RAYKORN_URL names another cluster, and `down` stops only that of {state.path}"
        )
    try:
        with progress() as step:
            ran = down(state, mode, step, warn)
    except KeyboardInterrupt:
        note("the stop goes on; run `raykorn down` to wait for it, or to cut a drain short")
        raise
    kept = keep_tasks and has_remains(state)
    if as_json:
        print_json({"was_running": ran, "tasks_kept": kept})
    elif kept:
        print("The scheduler is down. Ray and the tasks go on, until `up` or `down`.")
    else:
        print("Raykorn is down." if ran else "Raykorn was not running.")


def status(as_json: AsJson = False) -> None:
    """Show the four actors, and where the API and Ray listen."""
    found = Api.find().call("GET", "/status")
    if as_json:
        print_json(found)
        return
    typer.echo(render.actors(found))
    print(f"\nAPI    {found['api_url']}{' (stopping)' * found['stopping']}")
    print(f"Ray    {found['ray_address']}\nState  {plain(found['state_dir'])}")
    if found["jaeger_url"]:
        print(f"Jaeger {plain(found['jaeger_url'])}")


def queues(as_json: AsJson = False) -> None:
    """Show each queue's use against its guarantee and maximum."""
    listed = Api.find().every("/queues")
    print_json(listed) if as_json else typer.echo(render.queues(listed))


def nodes(as_json: AsJson = False) -> None:
    """Show each node's use against its capacity."""
    listed = Api.find().every("/nodes")
    print_json(listed) if as_json else typer.echo(render.nodes(listed))


def drain(context: typer.Context, names: NodeNames, as_json: AsJson = False) -> None:
    api = Api.find()
    results = [api.call("POST", f"/nodes/{quote(n, safe='')}/{context.info_name}") for n in names]
    if as_json:
        print_json(results)
        return
    for node in results:
        print(f"node {node['name']} takes {'no new tasks' if node['drained'] else 'tasks again'}")


def audit(as_json: AsJson = False) -> None:
    """Compare the core, the shim and the backend. Exits 1 on any difference or leak."""
    result = Api.find().call("GET", "/audit")
    if as_json:
        print_json(result)
    else:
        print(
            "\n".join(map(plain, result["differences"]))
            or "The core, the shim and the backend agree."
        )
    if not result["clean"]:
        note(f"{len(result['differences'])} found")
        raise typer.Exit(1)
