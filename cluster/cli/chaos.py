"""`chaos`."""

from __future__ import annotations

import os
import random
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from raykorn.cluster.cli import render
from raykorn.cluster.cli.output import AsJson, note, plain, print_json
from raykorn.cluster.client.api import Json
from raykorn.protocol.views import StatusView

if TYPE_CHECKING:
    from raykorn.cluster.tools.chaos.plan import Kill
    from raykorn.cluster.tools.chaos.run import Outcome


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
    jaeger: Annotated[
        bool,
        typer.Option(
            "--jaeger", help="Send the traces to a Jaeger, and leave that open until Ctrl-C."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a workload on a cluster of its own while killing parts of it, then check the result."""
    from raykorn.cluster.launch.jaeger import running
    from raykorn.cluster.tools.chaos.plan import plan

    seed = random.randrange(10**6) if seed is None else seed
    if kills is None:
        kills = 1 if actor or at else 8
    planned = plan(seed, kills, actor or [], at)
    if not jaeger:
        raise typer.Exit(_run(seed, planned, as_json))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with running() as (server, process):
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            del os.environ[name]  # they could turn tracing off, or send it elsewhere
        os.environ.update(server.environment)
        status = _run(seed, planned, as_json)
        with suppress(KeyboardInterrupt):
            sys.stdout.flush()
            note(f"Jaeger is at http://{server.ui} until Ctrl-C.")
            process.wait()
    raise typer.Exit(status)


def _run(seed: int, planned: list[Kill], as_json: bool) -> int:
    """Returns the exit status."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from raykorn.cluster.launch.jaeger import UI_VARIABLE
    from raykorn.cluster.tools.chaos.run import Chaos

    folder = Path(tempfile.mkdtemp(prefix="raykorn-chaos-"))
    note(f"Seed {seed}: {_kills(planned)} on a cluster in {folder}")
    with Live(console=Console(stderr=True), transient=True) as live:

        def show_progress(step: str, status: Json | None) -> None:
            actors = render.actors(msgspec.convert(status, StatusView)) if status else ""
            live.update(Text.from_ansi(f"\n{actors}\n{step}..."))

        def show_recovery(kill: Kill, pause: float) -> None:
            live.console.out(f"{kill.done}; work ran again after {pause:.1f}s", highlight=False)

        try:
            outcome = Chaos(folder, seed, show_progress).run(planned, show_recovery)
        except KeyboardInterrupt:
            note(f"Interrupted. The journal and the logs are kept in {folder}")
            raise

    jaeger_url = os.environ.get(UI_VARIABLE, "").rstrip("/")
    if as_json:
        done = [{**kill._asdict(), "resumed_after": pause} for kill, pause in outcome.kills]
        verdict = {"seed": seed, "passed": not outcome.faults, "jaeger_url": jaeger_url or None}
        print_json({**vars(outcome), "kills": done, **verdict})
    else:
        _print_verdict(outcome, planned, jaeger_url)
    if outcome.faults:
        note(f"The journal, the logs and the tasks' own records are kept in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


def _kills(planned: list[Kill]) -> str:
    return "1 kill" if len(planned) == 1 else f"{len(planned)} kills"


def _print_verdict(outcome: Outcome, planned: list[Kill], jaeger_url: str) -> None:
    if outcome.faults:
        print("FAILED", *map(plain, outcome.faults), sep="\n  ")
    else:
        print(f"PASSED: {_kills(planned)}, {outcome.jobs} jobs, {outcome.attempts} attempts.")
        print("Every job finished, no attempt started twice; quotas, order and time limits held.")
        print("The audit is clean, no span lacks its parent, and no process is left.")
    if outcome.kill_traces:
        prefix = plain(f"{jaeger_url}/trace/") if jaeger_url else ""
        print("\nTraces:")
        for id, kill in zip(outcome.kill_traces, planned, strict=False):
            print(f"  {prefix}{id}  {kill.done}")
        print(f"  {prefix}{outcome.canary_trace}  A task that lived through them all")
