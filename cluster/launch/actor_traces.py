"""The traces of an actor's starts and stops. They need no running scheduler."""

from contextlib import closing
from pathlib import Path

from raykorn.actors.runtime.lifecycle import START, STOP
from raykorn.actors.store.journal import Journal
from raykorn.cluster.launch.journal_location import locate
from raykorn.cluster.statedir import StateDir
from raykorn.tracing.spans import Span, lifecycle_key, task_of
from raykorn.tracing.store import read_traces

INCARNATIONS = 3


def latest(spans: Path, cluster: str, actor: str, epoch: int) -> list[Span]:
    """Those of its last few incarnations, up to this epoch."""
    epochs = range(max(epoch - 2 * INCARNATIONS, 1), epoch + 1)  # an `up` may skip one
    names = [task_of(lifecycle_key(actor, one, event)) for one in epochs for event in (START, STOP)]
    found = [trace for trace in read_traces(spans, cluster, names) if trace]
    return [span for trace in found[-2 * INCARNATIONS + 1 :] for span in trace]


def left_in(state: StateDir, actor: str) -> list[Span]:
    """For a cluster that is not running."""
    address = locate(state) or state.journal
    with closing(Journal.open(address, writable=False)) as journal, journal.snapshot():
        return latest(state.spans, journal.cluster(), actor, journal.epoch(actor))
