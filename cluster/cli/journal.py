"""`journal move`."""

from pathlib import Path
from typing import Annotated

import typer

from raykorn.cluster.cli.output import AsJson, plain, print_json, progress
from raykorn.cluster.statedir import StateDir

app = typer.Typer(help="Move the journal between SQLite and PostgreSQL.", no_args_is_help=True)


@app.command()
def move(
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL", help="postgresql://user@host/db, or sqlite for the state folder."
        ),
    ],
    config: Annotated[
        Path | None,
        typer.Option(
            "--config",
            "-c",
            metavar="FILE",
            help="A ray-config.yaml that names the journal, for an empty state folder.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a stopped cluster's jobs, settings, tokens and uploads, and retire the old journal."""
    from raykorn.cluster.launch import journal_move

    state = StateDir()
    with progress() as step:
        moved = journal_move.move(state, url, config, step)
    if as_json:
        print_json(moved._asdict())
        return
    is_sqlite = moved.target == str(state.journal)
    change = "take `journal` out of" if is_sqlite else f"put `journal: {moved.target}` in"
    counts = f"jobs: {moved.jobs:,}, tasks: {moved.tasks:,}"
    print(plain(f"Moved the journal to {moved.target} ({counts})."))
    print(plain(f"Now {change} ray-config.yaml, and run `raykorn up`."))
