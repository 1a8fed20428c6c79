"""The report of `simulate --report`: one self-contained HTML page, with inline SVG plots."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from html import escape
from itertools import accumulate, cycle
from pathlib import Path

from raykorn.cluster.tools.whatif.run import Outcome, Result
from raykorn.cluster.tools.whatif.summary import COLUMNS, Summary, period, rows
from raykorn.protocol.resources import CPU, GPU, Resources, show_name
from raykorn.protocol.units import show_duration

POINTS = 120  # in each line of a plot
WIDTH, HEIGHT, LEFT, TOP = 900, 220, 50, 10  # a plot's area, and its margins
COLOURS = ("#2563eb", "#e8590c", "#099268", "#9c36b5", "#c2255c", "#5c940d", "#495057")
Interval = tuple[float, float, float]  # a start, an end, and an amount held between them


def html_report(
    source: str, results: dict[str, Result], summaries: list[Summary], capacity: Resources
) -> str:
    runs = {name: result.finished for name, result in results.items()}
    first, last = period([outcome for finished in runs.values() for outcome in finished])

    def over_time(intervals: Callable[[Outcome], Iterable[Interval]]) -> dict[str, list[float]]:
        return {
            name: _time_series(
                (one for outcome in finished for one in intervals(outcome)), first, last
            )
            for name, finished in runs.items()
        }

    def percent_in_use(resource: str) -> dict[str, list[float]]:
        return over_time(
            lambda outcome: (
                (start, end, 100 * resources.get(resource, 0) / capacity[resource])
                for start, end, resources in outcome.allocations
            )
        )

    def elapsed(part: float) -> str:
        return show_duration(part * (last - first)) if part else "0"

    longest = max(10.0, *(summary.max_wait for summary in summaries))
    waiting = over_time(lambda o: [(o.job.submitted, o.job.submitted + o.wait, 1)])
    plots = [
        _plot(
            "Jobs that started within this time, %",
            {name: _started_within(finished, longest) for name, finished in runs.items()},
            lambda part: show_duration(round(longest**part)),
            100,
        ),
        _plot("Jobs waiting", waiting, elapsed, max(map(max, waiting.values()))),
        *(
            _plot(f"{show_name(n)} in use, %", percent_in_use(n), elapsed, 100)
            for n in (CPU, GPU)
            if capacity.get(n)
        ),
    ]
    skipped = (
        f"<p>{escape(one.name)}: {count:,} skipped, with {escape(cause)}.</p>"
        for one in summaries
        for cause, count in list(one.skipped.items())[:10]
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(source)}</title><style>{Path(__file__).with_name("report.css").read_text()}</style>
<h1>{escape(source)}, simulated</h1>
{_table(summaries)}{"".join(skipped)}{"".join(plots)}</html>
"""


def _table(summaries: list[Summary]) -> str:
    body = rows(summaries)
    used = [any(column) for column in zip(*body, strict=True)]

    def row(tag: str, cells: Iterable[str]) -> str:
        kept = (cell for cell, is_used in zip(cells, used, strict=True) if is_used)
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in kept)

    head = row("th", ("CONFIG", "QUEUE", *COLUMNS))
    return f"<table>{head}{''.join(row('td', cells) for cells in body)}</table>"


def _started_within(finished: list[Outcome], longest: float) -> list[float]:
    """The percentage of jobs that waited at most each time, on a log scale up to `longest`."""
    waits = sorted(outcome.wait for outcome in finished)
    times = (longest ** (point / (POINTS - 1)) for point in range(POINTS))
    return [100 * bisect_right(waits, time) / len(waits) for time in times]


def _time_series(intervals: Iterable[Interval], first: float, last: float) -> list[float]:
    """The mean of the total amount held, in each of `POINTS` equal buckets of the period."""
    bucket_width = (last - first) / POINTS or 1
    changes = [0.0] * (POINTS + 2)  # how each bucket's mean differs from the one before
    for start, end, amount in intervals:
        for time, change in ((start, amount), (end, -amount)):
            # A change within a bucket counts there only for the part of the bucket after it.
            bucket, fraction = divmod(max(time - first, 0) / bucket_width, 1)
            changes[int(bucket)] += change * (1 - fraction)
            changes[int(bucket) + 1] += change * fraction
    return list(accumulate(changes))[:POINTS]


def _plot(
    title: str, series: dict[str, list[float]], x_label: Callable[[float], str], maximum: float
) -> str:
    """`x_label` gives the text for a fraction of the x axis."""
    # The y axis has four steps of a round size, which together cover the maximum.
    step = 10 ** math.ceil(math.log10(max(maximum, 4) / 4))
    top = 4 * next(s for s in (step / 5, step / 4, step / 2, step) if 4 * s >= max(maximum, 4))
    marks, legend = [], []
    for part in (0, 0.25, 0.5, 0.75, 1):
        x, y = LEFT + WIDTH * part, TOP + HEIGHT * (1 - part)
        anchor = "end" if part == 1 else "middle"
        marks += [
            f'<line x1="{LEFT}" x2="{LEFT + WIDTH}" y1="{y}" y2="{y}"/>',
            f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{top * part:,g}</text>',
            f'<text x="{x}" y="{TOP + HEIGHT + 18}" text-anchor="{anchor}">{x_label(part)}</text>',
        ]
    for (name, values), colour in zip(series.items(), cycle(COLOURS)):
        points = (
            f"{LEFT + WIDTH * n / (POINTS - 1):.1f},{TOP + HEIGHT * (1 - value / top):.1f}"
            for n, value in enumerate(values)
        )
        marks.append(f'<polyline stroke="{colour}" points="{" ".join(points)}"/>')
        legend.append(f'<b style="color:{colour}">{escape(name)}</b>')
    box = f"0 0 {LEFT + WIDTH + 2} {TOP + HEIGHT + 26}"
    drawing = f'<svg viewBox="{box}" role="img" aria-label="{title}">{"".join(marks)}</svg>'
    return f"<h2>{title}</h2><p>{''.join(legend)}</p>{drawing}"
