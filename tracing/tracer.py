"""Turns an actor's phases into spans, and writes them without ever making the actor wait."""

import logging
import os
import threading
import time
from collections import deque
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from raykorn.tracing.export import Exporter, chosen_exporter
from raykorn.tracing.spans import (
    RUN,
    SUBMIT,
    Attributes,
    Span,
    SpanRecord,
    Step,
    life_key,
    service_name,
    span_id,
    span_of,
    task_of,
    trace_id,
)
from raykorn.tracing.store import SpanStore

BUFFERED_SPANS = 50_000  # beyond this, the oldest are dropped
LINGER = 0.05
CHUNK = 1000

log = logging.getLogger(__name__)


class Sink(Protocol):
    def write(self, spans: list[Span]) -> None: ...
    def close(self) -> None: ...


class Tracer:
    def __init__(self, cluster: str, actor: str, folder: Path) -> None:
        self._cluster = cluster
        self._actor = actor
        self._service = service_name(actor)
        self._disabled = disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
        self._sampler = ALWAYS_OFF if disabled else TracerProvider(shutdown_on_exit=False).sampler
        self._context = lru_cache(maxsize=4096)(self._work_out_context)
        sinks: list[Sink] = [SpanStore(folder, actor)]
        if kind := chosen_exporter(os.environ):
            sinks.append(Exporter(kind, self._service, cluster))
        self._writers = [_Writer(sink) for sink in sinks]

    def sampled(self, key: str) -> bool:
        return self._context(task_of(key))[1]

    def traceparent(self, key: str) -> str:
        """The W3C header that nests a task's own spans under its run."""
        trace, sampled = self._context(task_of(key))
        return f"00-{trace}-{span_id(self._cluster, key, RUN)}-{sampled:02x}"

    def record(self, phases: list[SpanRecord]) -> None:
        now = time.time()
        if spans := [
            span_of(self._cluster, self._actor, p, now) for p in phases if self.sampled(p.key)
        ]:
            for writer in self._writers:
                writer.put(spans)

    def record_life(
        self, actor: str, epoch: int, event: str, steps: list[Step], whole: Step | None
    ) -> None:
        """Parts of a start or a stop and, once it is over, its root. Samplers do not thin these."""
        key = life_key(actor, epoch, event)
        trace, root = trace_id(self._cluster, task_of(key)), span_id(self._cluster, key, SUBMIT)
        about: Attributes = {"raykorn.actor": actor, "raykorn.epoch": epoch}
        ids = [(span_id(self._cluster, key, step.name), root, step) for step in steps]
        spans = [
            Span(
                self._service, step.name, trace, id, parent, step.start, step.end, about, step.error
            )
            for id, parent, step in [*ids, *([(root, None, whole)] if whole else [])]
        ]
        for writer in [] if self._disabled else self._writers:
            writer.put(spans)

    def close(self, timeout: float = 1.0) -> None:
        """Flush what can be flushed in time. A collector that is down does not hold up a stop."""
        deadline = time.monotonic() + timeout
        for writer in self._writers:
            writer.finish()
        for writer in self._writers:
            writer.join(max(deadline - time.monotonic(), 0))

    def _work_out_context(self, task: str) -> tuple[str, bool]:
        trace = trace_id(self._cluster, task)
        decision = self._sampler.should_sample(None, int(trace, 16), SUBMIT).decision
        return trace, bool(decision.is_sampled())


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
            self._finishing.wait(LINGER)
            self._wake.clear()
            last = self._finishing.is_set()
            while count := min(len(self._buffer), CHUNK):
                try:
                    self._sink.write([self._buffer.popleft() for _ in range(count)])
                except Exception as error:
                    log.warning("dropped %d spans: %s", count, error)
        self._sink.close()
