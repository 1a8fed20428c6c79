"""Commands that start, stop and inspect the cluster."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.output import AsJson, note, plain, print_json, progress, warn
from raykorn.cluster.client.api import Api, Json
from raykorn.cluster.client.transport import split_urls
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput
from raykorn.protocol.views import MAX_DIFFERENCES, QueueView, StatusView


def up(
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="A ray-config.yaml."),
    ] = None,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Run until Ctrl-C or SIGTERM, then stop.")
    ] = False,
    jaeger: Annotated[
        bool,
        typer.Option("--jaeger", help="Also start the Jaeger on PATH, and send it the traces."),
    ] = False,
    standby: Annotated[
        bool,
        typer.Option(
            "--standby", help="Take over when the leader's lease lapses. Needs PostgreSQL."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start the scheduler. With no file: this machine as one node, with open queues."""
    from raykorn.cluster.launch import control

    with ExitStack() as spinner:
        show_step = spinner.enter_context(progress())

        def on_ready(status: Json) -> None:
            spinner.close()
            if as_json:
                print_json(status)
            elif status.get("standby"):
                print(f"Raykorn is standing by at {status['api_url']}")
            else:
                print(f"Raykorn is up at {status['api_url']}; `raykorn console` opens it")
                if status["jaeger_url"]:
                    print(f"Its traces go to Jaeger at {status['jaeger_url']}")
            typer.echo(nl=False)  # flush, as with --foreground the command does not exit yet

        control.up(StateDir(), config, foreground, show_step, warn, on_ready, jaeger, standby)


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
    if drain:
        mode = Mode.DRAIN
    elif keep_tasks:
        mode = Mode.KEEP_TASKS
    else:
        mode = Mode.STOP
    state, named = StateDir(), os.environ.get("RAYKORN_URL", "")
    urls = [url.rstrip("/") for url in split_urls(named)]
    own_url = state.api_url.read_text() if state.api_url.exists() else ""
    if named and own_url not in urls and (own_url or not has_remains(state)):
        raise BadInput(
            f"RAYKORN_URL names another cluster, and `down` stops only that of {state.path}"
        )
    try:
        with progress() as step:
            was_running = down(state, mode, step, warn)
    except KeyboardInterrupt:
        note("the stop goes on; run `raykorn down` to wait for it, or to cut a drain short")
        raise
    tasks_kept = keep_tasks and has_remains(state)
    if as_json:
        print_json({"was_running": was_running, "tasks_kept": tasks_kept})
    elif tasks_kept:
        print("The scheduler is down. Ray and the tasks go on, until `up` or `down`.")
    else:
        print("Raykorn is down." if was_running else "Raykorn was not running.")


def clean_up(
    cluster: Annotated[str, typer.Argument(metavar="CLUSTER_ID", help="As `up` names it.")],
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="A ray-config.yaml with its address."),
    ] = None,
) -> None:
    """Remove a lost scheduler's tasks, placement groups and agents from a joined Ray cluster."""
    from raykorn.cluster.launch import abandoned
    from raykorn.protocol.launch import read_launch_config

    address = read_launch_config(config)[0].ray.address if config else ""
    print(abandoned.clean_up(StateDir(), address, cluster))


def status(as_json: AsJson = False) -> None:
    """Show the four actors, and where the API and Ray listen."""
    reply = Api.find().status()
    if as_json:
        print_json(reply)
        return
    view = msgspec.convert(reply, StatusView)
    typer.echo(render.actors(view))
    print()
    restarts = f" (restarts: {view.api_restarts})" if view.api_restarts else ""
    print(f"API     {view.api_url}{restarts}{' (stopping)' if view.stopping else ''}")
    print(f"Ray     {view.ray_address}")
    print(f"State   {plain(view.state_dir)}")
    if view.journal.startswith("postgres"):
        print(f"Journal {plain(view.journal_error or view.journal)}")
    if view.config_error:
        print(f"Config  {plain(view.config_error)}")
    if view.admission_url:
        print(f"Webhook {plain(view.admission_error or view.admission_url)}")
    for standby in view.standbys:
        print(f"Standby {plain(standby)}")
    if view.jaeger_url:
        print(f"Jaeger  {plain(view.jaeger_url)}")


def queues(as_json: AsJson = False) -> None:
    """Show each queue's usage against its guarantee and maximum, and its budgets."""
    listed = Api.find().queues()
    if as_json:
        print_json(listed)
    else:
        typer.echo(render.queues(msgspec.convert(listed, list[QueueView])))


def audit(as_json: AsJson = False) -> None:
    """Compare the core, the shim and the backend. Exits 1 on any difference or leak."""
    result = Api.find().call("GET", "/audit")
    if as_json:
        print_json(result)
    elif result["differences"]:
        print("\n".join(map(plain, result["differences"])))
    else:
        print("The core, the shim and the backend agree.")
    if not result["clean"]:
        found = len(result["differences"])  # a longer list ends with how many it leaves out
        note(f"{found} found" if found <= MAX_DIFFERENCES else f"over {MAX_DIFFERENCES:,} found")
        raise typer.Exit(1)
