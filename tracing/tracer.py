"""Takes an actor's span records, and writes them without ever making the actor wait.

The actor's own thread only appends records to a bounded buffer. One thread samples and stores them.
If there is a collector, it hands them on to a second thread, which gives them ids and exports them.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

from raykorn.tracing.export import chosen_exporter
from raykorn.tracing.spans import (
    RUN,
    SUBMIT,
    Span,
    SpanRecord,
    Step,
    lifecycle_key,
    service_name,
    span_id,
    task_of,
    trace_id,
)
from raykorn.tracing.store import MAX_SPANS, SpanStore

BUFFERED_FOR_EXPORT = 50_000  # beyond this, the oldest are dropped
BATCH_DELAY = 0.05  # how long a writer waits for more spans before it writes
MAX_BATCH = 1000

T = TypeVar("T")

log = logging.getLogger(__name__)


class Sink(Protocol):
    def write_records(self, records: list[SpanRecord]) -> None: ...
    def write_spans(self, spans: list[Span]) -> None: ...
    def close(self) -> None: ...


class Tracer:
    def __init__(self, cluster: str, actor: str, folder: Path) -> None:
        self._cluster = cluster
        self._service = service_name(actor)
        self._disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        self._sampler = None if self._disabled else _choose_sampler(cluster)
        self._exporting = None
        if kind := chosen_exporter(os.environ):
            from raykorn.tracing.otel import Exporter

            self._exporting = _Writer(Exporter(kind, cluster, actor), BUFFERED_FOR_EXPORT)
        store = SpanStore(folder, cluster, actor)
        self._storing = _Writer(_Router(self._sampler, store, self._exporting), MAX_SPANS)

    def sampled(self, key: str) -> bool:
        return not self._disabled and (self._sampler is None or self._sampler(task_of(key)))

    def traceparent(self, key: str) -> str:
        """The W3C header that nests a task's own spans under its run."""
        trace, run = trace_id(self._cluster, task_of(key)), span_id(self._cluster, key, RUN)
        return f"00-{trace}-{run}-{'01' if self.sampled(key) else '00'}"

    def record(self, records: list[SpanRecord]) -> None:
        """The caller must not change the records, or their attributes, afterwards."""
        if records and not self._disabled:
            now, records = time.time(), records[-MAX_SPANS:]
            for record in records:
                if record.end is None:
                    record.end = now
            self._storing.put(records=records)

    def record_lifecycle(
        self, actor: str, epoch: int, event: str, steps: list[Step], whole: Step | None
    ) -> None:
        """Record steps of an actor's start or stop. These are never sampled away.

        `whole` is the root span, which is given once the start or the stop is over.
        """
        if self._disabled:
            return
        key = lifecycle_key(actor, epoch, event)
        trace, root = trace_id(self._cluster, task_of(key)), span_id(self._cluster, key, SUBMIT)

        def span_for(step: Step, id: str, parent_id: str | None) -> Span:
            return Span(
                service=self._service,
                name=step.name,
                trace_id=trace,
                span_id=id,
                parent_id=parent_id,
                start=step.start,
                end=step.end,
                attributes={"raykorn.actor": actor, "raykorn.epoch": epoch},
                error=step.error,
            )

        spans = [span_for(step, span_id(self._cluster, key, step.name), root) for step in steps]
        if whole:
            spans.append(span_for(whole, root, None))
        self._storing.put(spans=spans)

    def close(self, timeout: float = 1.0) -> None:
        """Flush what can be flushed in time. A collector that is down does not hold up a stop."""
        deadline = time.monotonic() + timeout
        self._storing.finish()
        for writer in filter(None, (self._storing, self._exporting)):
            writer.join(max(deadline - time.monotonic(), 0))


def _choose_sampler(cluster: str) -> Callable[[str], bool] | None:
    """Tells whether a task is traced, and every actor comes to the same answer.

    None means that all are, as with the SDK's default sampler.
    """
    if "OTEL_TRACES_SAMPLER" not in os.environ:
        return None
    from raykorn.tracing.otel import configured_sampler

    keeps = configured_sampler()
    return lru_cache(maxsize=16384)(lambda task: keeps(trace_id(cluster, task)))


class _Writer(threading.Thread):
    """Feeds one sink from bounded buffers. It sleeps while there is nothing to write."""

    def __init__(self, sink: Sink, capacity: int) -> None:
        super().__init__(name="raykorn-spans", daemon=True)
        self._sink = sink
        self._records: deque[SpanRecord] = deque(maxlen=capacity)
        # Starts and stops have a buffer of their own, so that a burst of tasks cannot drop them.
        self._spans: deque[Span] = deque(maxlen=capacity)
        self._wake = threading.Event()
        self._finishing = threading.Event()
        self.start()

    def put(self, records: Iterable[SpanRecord] = (), spans: Iterable[Span] = ()) -> None:
        self._records.extend(records)
        self._spans.extend(spans)
        if not self._wake.is_set():
            self._wake.set()

    def finish(self) -> None:
        self._finishing.set()
        self._wake.set()

    def run(self) -> None:
        last = False
        while not last:
            self._wake.wait()
            self._finishing.wait(BATCH_DELAY)
            self._wake.clear()
            last = self._finishing.is_set()
            # What arrives meanwhile waits for the next round, or the batches would be tiny.
            for _ in range(0, len(self._spans), MAX_BATCH):
                _write_batch(self._spans, self._sink.write_spans)
            for _ in range(0, len(self._records), MAX_BATCH):
                _write_batch(self._records, self._sink.write_records)
        self._sink.close()


def _write_batch(buffer: deque[T], write: Callable[[list[T]], None]) -> None:
    count = min(len(buffer), MAX_BATCH)
    try:
        write([buffer.popleft() for _ in range(count)])
    except Exception as error:
        log.warning("dropped %d spans: %s", count, error)


class _Router(Sink):
    """Passes what is sampled to the exporter's thread, if there is one, and to the store."""

    def __init__(
        self, sampler: Callable[[str], bool] | None, store: SpanStore, exporting: _Writer | None
    ) -> None:
        self._sampler = sampler
        self._store = store
        self._exporting = exporting

    def write_records(self, records: list[SpanRecord]) -> None:
        if self._sampler:
            records = [record for record in records if self._sampler(task_of(record.key))]
        if records:
            if self._exporting:
                self._exporting.put(records=records)
            self._store.write_records(records)

    def write_spans(self, spans: list[Span]) -> None:
        if self._exporting:
            self._exporting.put(spans=spans)
        self._store.write_spans(spans)

    def close(self) -> None:
        if self._exporting:
            self._exporting.finish()
        self._store.close()
