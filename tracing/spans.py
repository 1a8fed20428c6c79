"""Span names, and ids that any actor can work out alone.

Ids derive from the cluster, task, attempt and phase, so a trace goes on across restarts and an
attempt's key is all the context that a message has to carry.
"""

from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

SUBMIT = "submit"  # the root, and the parent of all the rest
WAIT = "wait"
DISPATCH = "dispatch"
ALLOCATE = "allocate"
RESERVE = "reserve"
PLACEHOLDER = "placeholder"
START = "start"
RUN = "run"
PREEMPT = "preempt"
RELEASE = "release"

Attributes = dict[str, str | int | float]


class Phase(NamedTuple):
    """A finished part of an attempt, as a state machine reports it."""

    key: str
    name: str
    start: float
    end: float | None = None  # None: until it is recorded
    attributes: Attributes | None = None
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


def service_name(actor: str) -> str:
    return f"raykorn-{actor}"


def task_of(key: str) -> str:
    return key.rpartition(".")[0]


def trace_id(cluster: str, task: str) -> str:
    return blake2b(f"{cluster}/{task}".encode(), digest_size=16).hexdigest()


def span_id(cluster: str, key: str, name: str) -> str:
    owner = task_of(key) if name == SUBMIT else key
    return blake2b(f"{cluster}/{owner}/{name}".encode(), digest_size=8).hexdigest()
