"""`simulate`, and `export`, which writes a cluster's history as input for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from raykorn.cluster.cli.output import AsJson, note, plain, print_json, table, warn
from raykorn.cluster.client.api import Api
from raykorn.protocol.errors import BadInput
from raykorn.protocol.resources import total
from raykorn.protocol.views import JobView, NodeView

if TYPE_CHECKING:
    from raykorn.cluster.tools.whatif.run import Result
    from raykorn.cluster.tools.whatif.workload import Workload
    from raykorn.protocol.queues.config import PartitionConfig

CAUSES_SHOWN = 5


def simulate(
    trace: Annotated[
        Path,
        typer.Argument(
            metavar="TRACE", help="Standard Workload Format, or from `export`. It may be gzipped."
        ),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="fifo, easy, smallest-first or learned. Repeat it to compare."
        ),
    ] = None,
    queues: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A queues.yaml. Repeat it to compare.")
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option("--report", "--html", metavar="FILE", help="Write a page with plots."),
    ] = None,
    processors: Annotated[
        int,
        typer.Option(
            min=0,
            max=10**9,
            metavar="N",
            help="The machine's size for an SWF trace, in place of its header's.",
            show_default=False,
        ),
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Run a workload through the real core on a virtual clock, and compare configurations."""
    from raykorn.cluster.tools.whatif import summary
    from raykorn.cluster.tools.whatif.configs import load_configs
    from raykorn.cluster.tools.whatif.report import html_report

    if report and (report.is_dir() or not report.parent.is_dir()):
        raise BadInput(f"--report: cannot write a file at {report}")
    if report and report.resolve() in map(Path.resolve, [trace, *(queues or ())]):
        raise BadInput(f"--report: {report} is one of the inputs")
    configs, warnings = load_configs(queues or [], policy or [])
    for warning in warnings:
        warn(warning)
    workload = _read_workload(trace, processors, use_queues=bool(queues))
    results = {name: _simulate_config(name, workload, config) for name, config in configs.items()}
    capacity = total(node.capacity for node in workload.nodes)
    summaries = [summary.summarize(name, result, capacity) for name, result in results.items()]
    if as_json:
        print_json(msgspec.to_builtins(summaries if len(summaries) > 1 else summaries[0]))
    else:
        typer.echo(table(("CONFIG", "QUEUE", *summary.COLUMNS), summary.rows(summaries)))
    if report:
        page = html_report(plain(trace.name), results, summaries, capacity)
        report.write_text(page, encoding="utf-8", errors="replace")
        note(f"wrote {report}")


def _read_workload(trace: Path, processors: int, use_queues: bool) -> Workload:
    from raykorn.cluster.tools.whatif import history, swf
    from raykorn.cluster.tools.whatif.workload import read_lines

    rest = read_lines(trace)
    first = next(rest, None)
    if first is None:
        raise BadInput(f"{trace}: it is empty")
    lines = chain([first], rest)
    if first.text.startswith("["):
        raise BadInput(f"{first.place}: this is a JSON list; a history comes from `raykorn export`")
    if not first.text.startswith("{"):
        workload = swf.read(lines, str(trace), processors, use_queues)
    elif processors:
        raise BadInput("--processors: a history has its own nodes, on its first line")
    else:
        workload = history.read(lines)
    _warn_of_skipped(str(trace), workload.skipped)
    if not workload.jobs:
        raise BadInput(f"{trace}: it has no job to run")
    return workload


def _simulate_config(name: str, workload: Workload, config: PartitionConfig) -> Result:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    from raykorn.cluster.tools.whatif.run import Simulation

    console = Console(stderr=True)
    if not console.is_terminal:
        note(f"{name}: {len(workload.jobs):,} jobs...")
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(plain(name)), total=len(workload.jobs))
        result = Simulation(workload, config).run(lambda done: bar.update(task, completed=done))
    _warn_of_skipped(name, result.skipped)
    if not result.finished:
        raise BadInput(f"{name}: no job could run")
    result.skipped.update(workload.skipped)
    return result


def _warn_of_skipped(source: str, skipped: Counter[str]) -> None:
    causes = skipped.most_common()
    if rest := sum(count for _, count in causes[CAUSES_SHOWN:]):
        causes[CAUSES_SHOWN:] = [("other causes", rest)]
    for cause, count in causes:
        warn(f"{source}: skipped {count:,} {'job' if count == 1 else 'jobs'} with {cause}")


def export() -> None:
    """Print the nodes and the finished jobs, for `simulate`. Only an admin sees everyone's."""
    from raykorn.cluster.tools.whatif import history

    api = Api.find()
    nodes = msgspec.convert(api.nodes(), list[NodeView])
    for line in history.write(nodes, _finished_jobs(api)):
        print(line)


def _finished_jobs(api: Api) -> Iterator[JobView]:
    """Each with all its tasks."""
    for reply in api.jobs(finished=True, with_tasks=True):
        job = msgspec.convert(reply, JobView)
        if job.finished:
            has_more_tasks = 0 < len(job.tasks) < job.count
            yield api.whole_job_view(job.id) if has_more_tasks else job
