"""Span names, and ids that any actor can work out alone.

Ids derive from the cluster, task, attempt and phase, so a trace goes on across restarts and an
attempt's key is all the context that a message has to carry.
"""

import re
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from raykorn.protocol.jobs import attempt_of

SUBMIT = "submit"  # the root, and the parent of all the rest
DEPENDENCY = "dependency"
BACK_OFF = "back-off"
WAIT = "wait"
DISPATCH = "dispatch"
ALLOCATE = "allocate"
RESERVE = "reserve"
PLACEHOLDER = "placeholder"
START = "start"
RUN = "run"
PREEMPT = "preempted"
MAKE_ROOM = "preempt"
RELEASE = "release"

Attributes = dict[str, str | bool | int | float]


class SpanRecord(NamedTuple):
    """A finished part of an attempt, as a state machine reports it."""

    key: str
    name: str
    start: float
    end: float | None = None  # None: until it is recorded
    attributes: Attributes | None = None  # its span leaves out the empty ones
    error: str = ""
    links: tuple[str, ...] = ()  # other attempts' keys, or W3C `traceparent` values


class Step(NamedTuple):
    """A finished part of an actor's start or stop."""

    name: str
    start: float
    end: float
    error: str = ""


class Span(Struct, gc=False):
    service: str
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    start: float
    end: float
    attributes: Attributes
    error: str
    links: list[tuple[str, str]] = []  # each a trace's id and a span's


def service_name(actor: str) -> str:
    return f"raykorn-{actor}"


def task_of(key: str) -> str:
    return key.rpartition(".")[0]


@lru_cache(maxsize=4096)
def trace_id(cluster: str, task: str) -> str:
    return blake2b(f"{cluster}/{task}".encode(), digest_size=16).hexdigest()


def life_key(actor: str, epoch: int, event: str) -> str:
    """An incarnation's start or stop is traced like an attempt with this key."""
    return f"{actor}/{epoch}/{event}.1"


def parse_traceparent(text: str) -> tuple[str, str] | None:
    found = re.fullmatch(
        r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}", text.strip()
    )
    return (found[1], found[2]) if found and int(found[1], 16) and int(found[2], 16) else None


def span_id(cluster: str, key: str, name: str) -> str:
    owner = task_of(key) if name == SUBMIT else key
    return blake2b(f"{cluster}/{owner}/{name}".encode(), digest_size=8).hexdigest()


def span_of(cluster: str, actor: str, phase: SpanRecord, now: float) -> Span:
    task, _, attempt = attempt_of(phase.key).rpartition(".")
    root = phase.name == SUBMIT
    attributes = {"job": task.partition(".")[0], "task": task, **(phase.attributes or {})}
    if not root:
        attributes["attempt"] = int(attempt)
    links = [
        parse_traceparent(to) or (trace_id(cluster, task_of(to)), span_id(cluster, to, SUBMIT))
        for to in phase.links
    ]
    if links:  # some exporters drop links
        attributes["linked_traces"] = ",".join(trace for trace, _ in links)
    return Span(
        service_name(actor),
        phase.name,
        trace_id(cluster, task),
        span_id(cluster, phase.key, phase.name),
        None if root else span_id(cluster, phase.key, SUBMIT),
        phase.start,
        max(phase.start, now if phase.end is None else phase.end),  # nodes' clocks differ
        {f"raykorn.{name}": value for name, value in attributes.items() if value != ""},
        phase.error,
        links,
    )
