"""Traces as text."""

from collections import defaultdict

import typer

from raykorn.cluster.cli.output import plain, screen_width
from raykorn.cluster.client.api import Json
from raykorn.protocol.units import show_duration

BAR = 32
LABELS = 43  # the width of a span's name and service
_DETAILS = {"waited_for": "waited:", "exit_code": "exit code"}
_SERVICE_COLOURS = {
    "shim": "green",
    "core": "magenta",
    "dispatcher": "blue",
    "placeholder-manager": "yellow",
}


def waterfalls(spans: list[Json], jaeger: str | None = None) -> str:
    traces = defaultdict(list)
    for span in spans:
        traces[span["trace_id"]].append(span)
    links = {id: plain(f"{jaeger}/trace/{id}") if jaeger else f"trace {id}" for id in traces}
    return "\n\n".join(_waterfall(spans, links[id]) for id, spans in traces.items())


def _waterfall(spans: list[Json], link: str) -> str:
    begin, end = min(s["start"] for s in spans), max(s["end"] for s in spans)
    length = max(min(BAR, screen_width() - LABELS - 10), 4)
    scale = length / max(end - begin, 1e-6)
    about = spans[0]["attributes"]
    subject = (
        about.get("raykorn.task") or f"{about['raykorn.actor']}, epoch {about['raykorn.epoch']}"
    )
    lines = [f"{subject}  {link}  {show_duration(end - begin)}"]
    for span in spans:
        service = span["service"].removeprefix("raykorn-")
        left = min(int((span["start"] - begin) * scale), length - 1)
        width = min(max(round((span["end"] - span["start"]) * scale), 1), length - left)
        bar = typer.style(
            "█" * width, fg="red" if span["error"] else _SERVICE_COLOURS.get(service, "white")
        )
        name = ("  " if span["parent_id"] else "") + span["name"]
        took, details = show_duration(span["end"] - span["start"]), _details(span)
        picture = f"{' ' * left}{bar}{' ' * (length - left - width)}"
        gap = "  " if LABELS + length + 11 + len(details) <= screen_width() else "\n      "
        lines.append(f"{name:22} {service:19} {picture} {took:>8}{gap}{details}".rstrip())
    return "\n".join(lines)


def _details(span: Json) -> str:
    known = {name.removeprefix("raykorn."): value for name, value in span["attributes"].items()}
    shown = (
        ["queue"]
        if span["parent_id"] is None
        else ["node", "gpus", "waited_for", "by", "victims", "exit_code"]
    )
    shown += ["attempt"] * (known.get("attempt", 1) > 1)
    details = [f"{_DETAILS.get(name, name)} {known[name]}" for name in shown if name in known]
    return plain(
        ", ".join([*["so far"] * ("open" in known), *details, *filter(None, [span["error"]])])
    )
