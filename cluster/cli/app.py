"""The commands, as `--help` lists them."""

from collections.abc import Callable
from typing import Annotated

import typer

from raykorn.cluster.cli import (
    access,
    chaos,
    config,
    controls,
    jobs,
    journal,
    nodes,
    operate,
    run,
    submit,
    usage,
    whatif,
)
from raykorn.cluster.cli.admin_log import admin_log
from raykorn.cluster.cli.completion import completion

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
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _add(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(command)


# Flags after the job's program belong to that program, even where the -- is left out.
_STOP_AT_COMMAND = {"allow_interspersed_args": False}
app.command(rich_help_panel="Jobs", context_settings=_STOP_AT_COMMAND)(submit.submit)
app.command(rich_help_panel="Jobs", context_settings=_STOP_AT_COMMAND)(run.run)
app.command("exec", rich_help_panel="Jobs")(run.exec_)
_add("Jobs", jobs.jobs, jobs.job, jobs.why, jobs.logs, jobs.wait, jobs.trace, submit.schema)
_add("Changing jobs", controls.cancel, controls.hold, controls.release, controls.requeue)
_add("Changing jobs", controls.update, controls.rerun)
_add("Cluster", operate.up, operate.down, operate.status, operate.queues, nodes.nodes)
_add("Cluster", usage.usage, nodes.idle_gpus, nodes.drain, nodes.undrain)
_add("Cluster", access.console, access.jaeger, operate.clean_up)
_add("Cluster", admin_log, completion)
app.add_typer(access.token, name="token", rich_help_panel="Cluster")
app.add_typer(config.app, name="config", rich_help_panel="Cluster")
app.add_typer(journal.app, name="journal", rich_help_panel="Cluster")
_add("Checks", operate.audit, chaos.chaos, config.replay)
_add("What if", whatif.simulate, whatif.export)
