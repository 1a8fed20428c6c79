"""`chaos`."""

import random
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.output import AsJson, note, plain, print_json
from raykorn.cluster.client.api import Json
from raykorn.protocol.views import StatusView


def chaos(
    seed: Annotated[int | None, typer.Option(help="Chooses the kills and the workload.")] = None,
    kills: Annotated[
        int | None, typer.Option(min=0, help="How many kills (8, or 1 with --actor or --at).")
    ] = None,
    actor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="shim, core, dispatcher or placeholder-manager; repeat it to kill several at "
            "once. Or agent, runner, node, supervisor or everything. Or short-partition or "
            "long-partition, which cut a node off.",
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="STEP", help="A start step such as links, or load, stop or fork."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a workload on a cluster of its own while killing parts of it, then check the result."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from raykorn.cluster.tools.chaos.plan import Kill, plan
    from raykorn.cluster.tools.chaos.run import Chaos

    seed = random.randrange(10**6) if seed is None else seed
    if kills is None:
        kills = 1 if actor or at else 8
    planned = plan(seed, kills, actor or [], at)
    folder = Path(tempfile.mkdtemp(prefix="raykorn-chaos-"))
    note(f"Seed {seed}: {len(planned)} kills on a cluster in {folder}")
    with Live(console=Console(stderr=True), transient=True) as live:

        def show_progress(step: str, status: Json | None) -> None:
            actors = render.actors(msgspec.convert(status, StatusView)) if status else ""
            live.update(Text.from_ansi(f"\n{actors}\n{step}..."))

        def show_recovery(kill: Kill, pause: float) -> None:
            live.console.out(f"{kill.done}; work ran again after {pause:.1f}s", highlight=False)

        outcome = Chaos(folder, seed, show_progress).run(planned, show_recovery)

    if as_json:
        done = [{**kill._asdict(), "resumed_after": pause} for kill, pause in outcome.kills]
        print_json({**vars(outcome), "kills": done, "seed": seed, "passed": not outcome.faults})
    elif outcome.faults:
        print("FAILED", *map(plain, outcome.faults), sep="\n  ")
    else:
        print(f"PASSED: {len(planned)} kills, {outcome.jobs} jobs, {outcome.attempts} attempts.")
        print("Every job finished, no attempt started twice; quotas, order and time limits held.")
        print("The audit is clean, and no process is left.")
    if outcome.faults:
        note(f"The journal, the logs and the tasks' own records are kept in {folder}")
        raise typer.Exit(1)
    shutil.rmtree(folder)
