import io
import sys

import typer

from raykorn.cluster.cli import chaos, config, jobs, operate
from raykorn.cluster.cli.output import note
from raykorn.cluster.cli.submit import submit_or_run
from raykorn.protocol.errors import RaykornError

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

for name, help in {
    "submit": "Queue a job, and print its id.",
    "run": "Queue a job and stream its output. Exits with its status; Ctrl-C cancels it.",
}.items():
    # The command's own options are not ours, even where the -- is left out.
    settings = {"allow_interspersed_args": False}
    app.command(name, help=help, rich_help_panel="Jobs", context_settings=settings)(submit_or_run)
for command in (jobs.jobs, jobs.job, jobs.logs, jobs.wait, jobs.cancel, jobs.trace):
    app.command(rich_help_panel="Jobs")(command)

for command in (
    operate.up,
    operate.down,
    operate.status,
    operate.queues,
    operate.nodes,
    operate.token,
):
    app.command(rich_help_panel="Cluster")(command)
for name, help in {
    "drain": "Place no new tasks on these nodes. Those that run there go on.",
    "undrain": "Place tasks on these nodes again.",
}.items():
    app.command(name, help=help, rich_help_panel="Cluster")(operate.drain)
app.add_typer(config.app, name="config", rich_help_panel="Cluster")

for command in (operate.audit, chaos.chaos, config.replay):
    app.command(rich_help_panel="Checks")(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # whatever the locale, a name cannot crash a list
    try:
        app()
    except RaykornError as error:
        note(str(error), "error")
        sys.exit(error.exit_status)
