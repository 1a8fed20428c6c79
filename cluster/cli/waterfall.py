"""Traces as text: a line for each span, with a bar that shows when it ran."""

from collections import defaultdict

import typer

from raykorn.cluster.cli.output import plain, screen_width
from raykorn.protocol.units import show_duration
from raykorn.tracing.spans import ATTEMPT, TASK, Span, depth_first

MAX_BAR_WIDTH = 32
SERVICE_WIDTH = 19

_ROOT_ATTRIBUTES = ("queue",)
_CHILD_ATTRIBUTES = (
    "change",
    "cause",
    "epoch",
    "node",
    "gpus",
    "waited_for",
    "by",
    "victims",
    "exit_code",
)
_ATTRIBUTE_LABELS = {"change": "", "cause": "", "waited_for": "waited:", "exit_code": "exit code"}
_SERVICE_COLOURS = {
    "shim": "green",
    "core": "magenta",
    "dispatcher": "blue",
    "placeholder-manager": "yellow",
}


def waterfalls(spans: list[Span], jaeger_url: str | None = None) -> str:
    """One waterfall for each trace that the spans belong to."""
    traces = defaultdict(list)
    for span in spans:
        traces[span.trace_id].append(span)
    return "\n\n".join(
        _waterfall(trace, plain(f"{jaeger_url}/trace/{id}") if jaeger_url else f"trace {id}")
        for id, trace in traces.items()
    )


def _waterfall(spans: list[Span], link: str) -> str:
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    rows = [("  " * depth + _name(span), depth, span) for depth, span in depth_first(spans)]
    name_width = max(len(name) for name, _, _ in rows)
    labels_width = name_width + SERVICE_WIDTH + 2
    columns = max(min(MAX_BAR_WIDTH, screen_width() - labels_width - 10), 4)
    columns_per_second = columns / max(end - start, 1e-6)
    lines = [f"{_subject(spans[0])}  {link}  {show_duration(end - start)}"]
    for name, depth, span in rows:
        service = span.service.removeprefix("raykorn-")
        left = min(int((span.start - start) * columns_per_second), columns - 1)
        width = min(max(round((span.end - span.start) * columns_per_second), 1), columns - left)
        colour = "red" if span.error else _SERVICE_COLOURS.get(service, "white")
        bar = " " * left + typer.style("█" * width, fg=colour) + " " * (columns - left - width)
        duration, details = show_duration(span.end - span.start), _details(span, depth)
        fits_on_line = labels_width + columns + 11 + len(details) <= screen_width()
        gap = "  " if fits_on_line else "\n      "
        labels = f"{name:{name_width}} {service:{SERVICE_WIDTH}}"
        lines.append(f"{labels} {bar} {duration:>8}{gap}{details}".rstrip())
    return "\n".join(lines)


def _name(span: Span) -> str:
    if span.name in (ATTEMPT, TASK):
        return f"{span.name} {span.attributes[f'raykorn.{span.name}']}"
    return span.name


def _subject(span: Span) -> str:
    """The task, the job or the incarnation of an actor that a trace is about."""
    if subject := span.attributes.get("raykorn.task") or span.attributes.get("raykorn.job"):
        return str(subject)
    return f"{span.attributes['raykorn.actor']}, epoch {span.attributes['raykorn.epoch']}"


def _details(span: Span, depth: int) -> str:
    attributes = {name.removeprefix("raykorn."): value for name, value in span.attributes.items()}
    details = ["so far"] if "open" in attributes else []
    if "job" not in attributes:  # the heading has a start's or a stop's epoch
        del attributes["epoch"]
    for name in _ROOT_ATTRIBUTES if span.parent_id is None else _CHILD_ATTRIBUTES:
        if name in attributes:
            details.append(f"{_ATTRIBUTE_LABELS.get(name, name)} {attributes[name]}".lstrip())
    # An earlier release's spans have no attempt above them to say this.
    if span.name != ATTEMPT and depth == 1 and int(attributes.get("attempt", 1)) > 1:
        details.append(f"attempt {attributes['attempt']}")
    if span.error:
        details.append(span.error)
    return plain(", ".join(details))
