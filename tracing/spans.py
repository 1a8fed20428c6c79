"""Span names, and ids that any actor can work out alone.

Ids derive from the cluster, task, attempt and span name. So a trace continues across restarts, and
an attempt's key is all the context that a message has to carry.
"""

import re
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from raykorn.protocol.jobs import attempt_of

SUBMIT = "submit"  # the root, and the parent of all the rest
DEPENDENCY = "dependency"
BACK_OFF = "back-off"
HELD = "held"  # by a hold, or by the job's limit on running tasks
CHANGE = "change"  # someone has held, released, updated, requeued or cancelled the job
WAIT = "wait"
DISPATCH = "dispatch"
ALLOCATE = "allocate"
RESERVE = "reserve"
PLACEHOLDER = "placeholder"
START = "start"
RUN = "run"
PREEMPTED = "preempted"  # in the victim's trace
PREEMPTING = "preempt"  # in the preemptor's trace
RELEASE = "release"

Attributes = dict[str, str | bool | int | float]


class SpanRecord(Struct, array_like=True, omit_defaults=True, gc=False):
    """A finished part of an attempt, as a state machine reports it and as it is stored.

    It is stored by position, so a new field goes last, and needs a default.
    """

    key: str  # the attempt's
    name: str
    start: float
    end: float | None = None  # None means the time at which it is recorded
    attributes: Attributes | None = None  # empty strings are left out of the span
    error: str = ""
    links: tuple[str, ...] = ()  # other attempts' keys, or W3C `traceparent` values
    may_repeat: bool = False  # an attempt can have several of this name, told apart by their starts


class Step(NamedTuple):
    """A finished part of an actor's start or stop."""

    name: str
    start: float
    end: float
    error: str = ""


class Span(Struct, gc=False):
    """A span with its ids, as it is exported and served by the API."""

    service: str
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    start: float
    end: float
    attributes: Attributes
    error: str
    links: list[tuple[str, str]] = []  # each has a trace id and a span id


def service_name(actor: str) -> str:
    return f"raykorn-{actor}"


def task_of(key: str) -> str:
    return key.rpartition(".")[0]


def trace_id(cluster: str, task: str) -> str:
    return blake2b(f"{cluster}/{task}".encode(), digest_size=16).hexdigest()


def lifecycle_key(actor: str, epoch: int, event: str) -> str:
    """The start or the stop of one epoch of an actor is traced like an attempt with this key."""
    return f"{actor}/{epoch}/{event}.1"


def parse_traceparent(text: str) -> tuple[str, str] | None:
    """The trace id and the span id of a W3C `traceparent` header, or None if it is invalid."""
    found = re.fullmatch(
        r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}", text.strip()
    )
    return (found[1], found[2]) if found and int(found[1], 16) and int(found[2], 16) else None


def span_id(cluster: str, key: str, name: str) -> str:
    owner = task_of(key) if name == SUBMIT else key  # all of a task's attempts share one root
    return blake2b(f"{cluster}/{owner}/{name}".encode(), digest_size=8).hexdigest()


def span_of(cluster: str, actor: str, record: SpanRecord, now: float) -> Span:
    task, _, attempt = attempt_of(record.key).rpartition(".")
    is_root = record.name == SUBMIT
    attributes = {"job": task.partition(".")[0], "task": task, **(record.attributes or {})}
    if not is_root:
        attributes["attempt"] = int(attempt)
    links = [
        parse_traceparent(to) or (trace_id(cluster, task_of(to)), span_id(cluster, to, SUBMIT))
        for to in record.links
    ]
    if links:  # some exporters drop links
        attributes["linked_traces"] = ",".join(trace for trace, _ in links)
    end = now if record.end is None else record.end
    unique_name = f"{record.name}@{record.start}" if record.may_repeat else record.name
    return Span(
        service=service_name(actor),
        name=record.name,
        trace_id=trace_id(cluster, task),
        span_id=span_id(cluster, record.key, unique_name),
        parent_id=None if is_root else span_id(cluster, record.key, SUBMIT),
        start=record.start,
        end=max(record.start, end),  # the two may come from different nodes' clocks
        attributes={f"raykorn.{name}": value for name, value in attributes.items() if value != ""},
        error=record.error,
        links=links,
    )
