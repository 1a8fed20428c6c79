"""Span names, and ids that any actor can work out alone.

Ids derive from the cluster, task, attempt and span name. So a trace continues across restarts, and
an attempt's key and the name of a parent are all the context that a message has to carry.

    submit                                    shim
      attempt                                 shim
        wait                                  shim
          dispatch ask                        dispatcher
            allocate                          core
              dispatch allocation             dispatcher
                receive allocation            shim
        dispatch placeholder                  dispatcher, for a gang
          placeholder                         placeholder manager
            dispatch hand-over                dispatcher
              receive hand-over               shim
        start                                 shim
        run                                   shim
          dispatch release                    dispatcher
            release                           core

A job, a start and a stop are each traced like an attempt, under the keys that this module gives.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from raykorn.protocol.jobs import attempt_of

# The spans of a task.
SUBMIT = "submit"  # the root
DEPENDENCY = "dependency"
CHANGE = "change"  # someone has held, released, updated, requeued or cancelled the job
ATTEMPT = "attempt"
BACK_OFF = "back-off"
HELD = "held"  # by a hold, or by the job's limit on running tasks
WAIT = "wait"
DISPATCH = "dispatch"  # followed by a topic, as is the next
RECEIVE = "receive"
ALLOCATE = "allocate"
RESERVE = "reserve"
PLACEHOLDER = "placeholder"  # also a topic
START = "start"
RUN = "run"
PREEMPTED = "preempted"  # in the victim's trace
PREEMPTING = "preempt"  # in the preemptor's trace
RELEASE = "release"  # also a topic
RESTART = "restart"  # followed by an actor's name
ASK, ALLOCATION, HAND_OVER = "ask", "allocation", "hand-over"  # the other topics

# The spans of a job, which also has `change` and `restart`.
SUBMIT_JOB = "submit job"  # the root
JOB = "job"
TASK = "task"

# A span with links has the first of each kind in one of these attributes too. See `link_kind`.
LINK_ATTRIBUTES = tuple(f"raykorn.{to}_trace" for to in ("job", "task", "stop", "start", "caller"))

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
    links: tuple[str, ...] = ()  # the keys of other traces' roots, or W3C `traceparent` values
    tag: str = ""  # tells it from the attempt's other spans of this name, if there can be any
    parent: str = ATTEMPT  # the `tagged` name of another span of the attempt; a root ignores it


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


def tagged(name: str, tag: str) -> str:
    """A name that only one span of an attempt has."""
    return f"{name}@{tag}" if tag else name


def task_of(key: str) -> str:
    return key.rpartition(".")[0]


def job_key(job: str) -> str:
    return f"{job}.1"


def lifecycle_key(actor: str, epoch: int, event: str) -> str:
    """For the start or the stop of one epoch of an actor."""
    return f"{actor}/{epoch}/{event}.1"


def trace_id(cluster: str, subject: str) -> str:
    """The subject is what `task_of` makes of a key, such as a task's id or a job's."""
    return blake2b(f"{cluster}/{subject}".encode(), digest_size=16).hexdigest()


def span_id(cluster: str, key: str, name: str) -> str:
    """Any root's id is that of the name `submit`."""
    owner = task_of(key) if name == SUBMIT else key  # all of a task's attempts share one root
    return blake2b(f"{cluster}/{owner}/{name}".encode(), digest_size=8).hexdigest()


def parse_traceparent(text: str) -> tuple[str, str] | None:
    """The trace id and the span id of a W3C `traceparent` header, or None if it is invalid."""
    found = re.fullmatch(
        r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}", text.strip()
    )
    return (found[1], found[2]) if found and int(found[1], 16) and int(found[2], 16) else None


def span_of(cluster: str, actor: str, record: SpanRecord, now: float) -> Span:
    key = attempt_of(record.key)
    subject, _, attempt = key.rpartition(".")
    job, is_task, _ = subject.partition(".")
    is_root = record.name in (SUBMIT, SUBMIT_JOB)
    attributes: Attributes = {"job": job, "task": subject if is_task else ""}
    if is_task and is_root:
        attributes["job_trace"] = trace_id(cluster, job)
    elif is_task:
        attributes["attempt"] = int(attempt)
    attributes |= record.attributes or {}
    end = now if record.end is None else record.end
    span = Span(
        service=service_name(actor),
        name=record.name,
        trace_id=trace_id(cluster, subject),
        span_id=span_id(
            cluster, record.key, SUBMIT if is_root else tagged(record.name, record.tag)
        ),
        parent_id=None if is_root else span_id(cluster, key, record.parent),
        start=record.start,
        end=max(record.start, end),  # the two may come from different nodes' clocks
        attributes={f"raykorn.{name}": value for name, value in attributes.items() if value != ""},
        error=record.error,
    )
    if record.links:
        add_links(span, cluster, record.links)
    return span


def add_links(span: Span, cluster: str, links: Sequence[str]) -> None:
    """Zipkin's format has no links, so they are attributes too."""
    for to in links:
        caller = parse_traceparent(to)
        trace, root = caller or (trace_id(cluster, task_of(to)), span_id(cluster, to, SUBMIT))
        span.links.append((trace, root))
        span.attributes.setdefault(f"raykorn.{'caller' if caller else link_kind(to)}_trace", trace)
    span.attributes["raykorn.linked_traces"] = ",".join(trace for trace, _ in span.links)


def link_kind(key: str) -> str:
    """`job`, `task`, `start` or `stop`."""
    subject = task_of(key)
    if "/" in subject:
        return subject.rpartition("/")[2]
    return TASK if "." in subject else JOB


def orphans(spans: Sequence[Span]) -> list[Span]:
    """Those whose parent is not among these."""
    known = {(span.trace_id, span.span_id) for span in spans}
    return [one for one in spans if one.parent_id and (one.trace_id, one.parent_id) not in known]


def depth_first(trace: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    """Each span with its depth, after its parent. One whose parent is missing has a depth of 1."""
    children: dict[str | None, list[Span]] = {}
    for span in sorted(trace, key=lambda span: (span.start, span.end)):
        children.setdefault(span.parent_id, []).append(span)

    def walk(spans: list[Span], depth: int) -> Iterator[tuple[int, Span]]:
        for span in spans:
            yield depth, span
            yield from walk(children.get(span.span_id, []), depth + 1)

    yield from walk(children.get(None, []), 0)
    yield from walk(orphans(trace), 1)
