"""The commands, as `--help` lists them."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from raykorn.cluster.cli import access, chaos, config, jobs, operate, whatif
from raykorn.cluster.cli.submit import schema, submit_or_run
from raykorn.cluster.cli.usage import usage

app = typer.Typer(
    name="raykorn",
    help="Share one Ray cluster between teams, with queues, quotas, gangs and preemption.",
    epilog="Exit status: 0 success, 1 a job or a check failed, 2 bad input, 3 no scheduler. "
    "State is kept in $RAYKORN_STATE_DIR; elsewhere, set RAYKORN_URL and RAYKORN_TOKEN.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"raykorn {version('raykorn')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _add(panel: str, *commands: Callable[..., None], **options: Any) -> None:
    for command in commands:
        app.command(rich_help_panel=panel, **options)(command)


for name, help in {
    "submit": "Queue a job, and print its id.",
    "run": "Queue a job and stream its output. Exits with its status; Ctrl-C cancels it.",
}.items():
    # The command's own options are not ours, even where the -- is left out.
    settings = {"allow_interspersed_args": False}
    _add("Jobs", submit_or_run, name=name, help=help, context_settings=settings)
_add("Jobs", jobs.jobs, jobs.job, jobs.why, jobs.logs, jobs.wait, jobs.cancel, jobs.trace, schema)
_add("Cluster", operate.up, operate.down, operate.status, operate.queues, operate.nodes, usage)
_add("Cluster", operate.drain, help="Place no new tasks on these nodes. Running ones go on.")
_add("Cluster", operate.drain, name="undrain", help="Place tasks on these nodes again.")
_add("Cluster", access.console, access.jaeger)
app.add_typer(access.token, name="token", rich_help_panel="Cluster")
app.add_typer(config.app, name="config", rich_help_panel="Cluster")
_add("Checks", operate.audit, chaos.chaos, config.replay)
_add("What if", whatif.simulate, whatif.export)
