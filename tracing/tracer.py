"""Turns an actor's span records into spans, and writes them without ever making the actor wait."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Protocol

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
    span_of,
    task_of,
    trace_id,
)
from raykorn.tracing.store import SpanStore

BUFFERED_SPANS = 50_000  # beyond this, the oldest are dropped
BATCH_DELAY = 0.05  # how long a writer waits for more spans before it writes
MAX_BATCH = 1000

log = logging.getLogger(__name__)


class Sink(Protocol):
    def write(self, spans: list[Span]) -> None: ...
    def close(self) -> None: ...


class Tracer:
    def __init__(self, cluster: str, actor: str, folder: Path) -> None:
        self._cluster = cluster
        self._actor = actor
        self._service = service_name(actor)
        self._disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        self._is_sampled = _choose_sampler(self._disabled)
        self._context = lru_cache(maxsize=4096)(self._compute_context)
        sinks: list[Sink] = [SpanStore(folder, actor)]
        if kind := chosen_exporter(os.environ):
            from raykorn.tracing.otel import Exporter

            sinks.append(Exporter(kind, self._service, cluster))
        self._writers = [_Writer(sink) for sink in sinks]

    def sampled(self, key: str) -> bool:
        return self._context(task_of(key))[1]

    def traceparent(self, key: str) -> str:
        """The W3C header that nests a task's own spans under its run."""
        trace, sampled = self._context(task_of(key))
        return f"00-{trace}-{span_id(self._cluster, key, RUN)}-{sampled:02x}"

    def record(self, records: list[SpanRecord]) -> None:
        now = time.time()
        sampled = [record for record in records if self.sampled(record.key)]
        if sampled:
            self._write([span_of(self._cluster, self._actor, record, now) for record in sampled])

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
        self._write(spans)

    def close(self, timeout: float = 1.0) -> None:
        """Flush what can be flushed in time. A collector that is down does not hold up a stop."""
        deadline = time.monotonic() + timeout
        for writer in self._writers:
            writer.finish()
        for writer in self._writers:
            writer.join(max(deadline - time.monotonic(), 0))

    def _write(self, spans: list[Span]) -> None:
        for writer in self._writers:
            writer.put(spans)

    def _compute_context(self, task: str) -> tuple[str, bool]:
        """A task's trace id, and whether it is sampled. Every actor comes to the same answer."""
        trace = trace_id(self._cluster, task)
        return trace, self._is_sampled(trace)


def _choose_sampler(disabled: bool) -> Callable[[str], bool]:
    if disabled:
        return lambda trace: False
    if "OTEL_TRACES_SAMPLER" not in os.environ:
        return lambda trace: True  # as the SDK's default sampler does
    from raykorn.tracing.otel import configured_sampler

    return configured_sampler()


class _Writer(threading.Thread):
    """Feeds one sink from a bounded buffer. It sleeps while there is nothing to write."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(name="raykorn-spans", daemon=True)
        self._sink = sink
        self._buffer: deque[Span] = deque(maxlen=BUFFERED_SPANS)
        self._wake = threading.Event()
        self._finishing = threading.Event()
        self.start()

    def put(self, spans: list[Span]) -> None:
        self._buffer.extend(spans)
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
            while count := min(len(self._buffer), MAX_BATCH):
                try:
                    self._sink.write([self._buffer.popleft() for _ in range(count)])
                except Exception as error:
                    log.warning("dropped %d spans: %s", count, error)
        self._sink.close()
