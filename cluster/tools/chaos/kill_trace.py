"""The trace of one kill: the signal, what was released, the new starts and the first grant.

Most of it is copied from the spans that the cluster has stored, and links to the originals. All its
spans belong to the service `raykorn-chaos`, so that they add nothing to the dependency graph.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from raykorn.actors.runtime.lifecycle import START, STOP
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Outcome
from raykorn.cluster.launch.actor_traces import incarnations
from raykorn.cluster.statedir import StateDir
from raykorn.cluster.tools.chaos.plan import PARTITIONS, Kill
from raykorn.protocol.messages import ACTORS, CORE, SHIM
from raykorn.tracing.spans import (
    ALLOCATE,
    ATTEMPT,
    SUBMIT,
    Attributes,
    Span,
    SpanRecord,
    Step,
    add_links,
    lifecycle_key,
    service_name,
    span_id,
    task_of,
    trace_id,
)
from raykorn.tracing.store import records_since

SERVICE = "chaos"


class KillTrace:
    def __init__(self, state: StateDir, number: int, kill: Kill) -> None:
        """Make it just before the kill."""
        self._state = state
        self._kill = kill
        self._key = f"{SERVICE}/{number}.1"
        self._number = number
        self.cluster, self._epochs_before = _read_journal(state)
        self.id = trace_id(self.cluster, task_of(self._key))
        self._began = time.time()
        self._restarted = 0.0  # when the last new start could first have led to a grant
        self._spans: list[Span] = []

    def add(self, step: Step, about: Attributes | None = None, links: Sequence[str] = ()) -> str:
        """A child of the root. Returns its id."""
        return self._add(step, span_id(self.cluster, self._key, SUBMIT), about or {}, links)

    def add_start(self, what: str, since: float) -> None:
        """Of a part that does not trace its own start, and is back now."""
        self._restarted = time.time()
        self.add(Step(f"{START} {what}", since, self._restarted))

    def add_stops_and_starts(self) -> None:
        """Those of the actors, once they all run again."""
        for actor, now in _read_journal(self._state)[1].items():
            before = self._epochs_before[actor]
            found = incarnations(self._state.spans, self.cluster, actor, range(before, now + 1))
            for epoch, start, stop in found:
                if start and epoch > before:
                    self._copy(start, lifecycle_key(actor, epoch, START))
                    self._restarted = max(self._restarted, start[-1].start)
                if stop:
                    self._copy(stop, lifecycle_key(actor, epoch, STOP))

    def add_first_grant(self) -> bool:
        """Returns whether the core has stored one yet."""
        since = max(self._began, self._restarted)
        for grant in self._stored(CORE, ALLOCATE, since):
            about = (grant.attributes or {}) | {"task": task_of(grant.key)}
            self.add(Step("first grant", grant.start, grant.end or 0), about, [grant.key])
            return True
        return False

    def finish(self, error: str = "") -> list[Span]:
        for attempt in self._stored(SHIM, ATTEMPT, self._began):
            about, ended = attempt.attributes or {}, attempt.end or 0
            if about.get("outcome") == Outcome.INTERRUPTED:
                release = Step(f"release {task_of(attempt.key)}", ended, ended, attempt.error)
                self.add(release, {"node": about["node"]}, [attempt.key])
        targets = " and ".join(self._kill.targets)
        name = targets if targets in PARTITIONS else f"kill {targets}"
        start = min((span.start for span in self._spans), default=self._began)
        end = time.time() if error else max(span.end for span in self._spans)
        about = {"kill": self._number, "targets": targets, "at": self._kill.at}
        self._add(Step(name, start, end, error), None, about, ())
        return self._spans

    def _stored(self, actor: str, name: str, since: float) -> Iterator[SpanRecord]:
        records = records_since(self._state.spans, self.cluster, actor, since)
        return (record for record in records if record.name == name)

    def _copy(self, trace: list[Span], key: str) -> None:
        # If the supervisor died too, a stop's time is that of the actor's last heartbeat.
        signal = self._spans[0].start if self._spans else self._began
        root, *steps = (
            Step(span.name, max(span.start, signal), max(span.end, signal), span.error)
            for span in trace
        )
        parent = self.add(root, {"epoch": trace[0].attributes["raykorn.epoch"]}, [key])
        for step in steps:
            self._add(step, parent, {}, ())

    def _add(self, step: Step, parent: str | None, about: Attributes, links: Sequence[str]) -> str:
        span = Span(
            service=service_name(SERVICE),
            name=step.name,
            trace_id=self.id,
            span_id=span_id(self.cluster, self._key, str(len(self._spans)) if parent else SUBMIT),
            parent_id=parent,
            start=step.start,
            end=step.end,
            attributes={f"raykorn.{name}": value for name, value in about.items() if value != ""},
            error=step.error,
        )
        if links:
            add_links(span, self.cluster, links)
        self._spans.append(span)
        return span.span_id


def _read_journal(state: StateDir) -> tuple[str, dict[str, int]]:
    """The cluster's id, and each actor's epoch."""
    with closing(Journal.open(state.journal, writable=False)) as journal:
        return journal.cluster(), {actor: journal.epoch(actor) for actor in ACTORS}
