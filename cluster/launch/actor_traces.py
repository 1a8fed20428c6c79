"""The traces of an actor's starts and stops. They need no running scheduler."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from raykorn.actors.runtime.lifecycle import START, STOP
from raykorn.actors.store.journal import Journal
from raykorn.cluster.launch.journal_location import locate
from raykorn.cluster.statedir import StateDir
from raykorn.tracing.spans import Span, lifecycle_key, task_of
from raykorn.tracing.store import read_lifecycle_traces

INCARNATIONS = 3


class Incarnation(NamedTuple):
    """Each trace has its root first, if that has been recorded."""

    epoch: int
    start: list[Span]
    stop: list[Span]


def incarnations(spans: Path, cluster: str, actor: str, epochs: range) -> list[Incarnation]:
    """Those that have left a span in this folder."""
    names = [task_of(lifecycle_key(actor, one, event)) for one in epochs for event in (START, STOP)]
    traces = read_lifecycle_traces(spans, cluster, names)
    found = map(Incarnation, epochs, traces[0::2], traces[1::2])
    return [one for one in found if one.start or one.stop]


def latest(spans: Path, cluster: str, actor: str, epoch: int) -> list[Span]:
    """Those of its last few incarnations, up to this epoch."""
    epochs = range(max(epoch - 2 * INCARNATIONS, 1), epoch + 1)  # an `up` may skip one
    found = incarnations(spans, cluster, actor, epochs)
    traces = [trace for one in found for trace in (one.start, one.stop) if trace]
    return [span for trace in traces[-2 * INCARNATIONS + 1 :] for span in trace]


def left_in(state: StateDir, actor: str) -> list[Span]:
    """For a cluster that is not running."""
    address = locate(state) or state.journal
    with closing(Journal.open(address, writable=False)) as journal, journal.snapshot():
        return latest(state.spans, journal.cluster(), actor, journal.epoch(actor))
